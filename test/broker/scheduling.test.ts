import { expect, onTestFinished, test, vi } from 'vitest';
import { getStateKey, listShards } from '../../lib/broker/scheduling/keys.ts';
import { sumBy } from '../../lib/common/collections.ts';
import { encodeMessage } from '../../lib/common/message/wire.ts';
import { DAY, HOUR, MINUTE, SECOND } from '../../lib/common/time.ts';
import { type BrokerFixture, createLargeTexts, describeEachBackend, getTexts, toTopicName } from './broker-fixture.ts';

async function schedule(fixture: BrokerFixture, texts: string[], delayMs: number) {
  const topic = await fixture.broker.topics.get(toTopicName('orders'));
  const dueAtMs = fixture.clock.now() + delayMs;
  const attributes = { BackspoolDeliverAt: new Date(dueAtMs).toISOString() };
  const messages = texts.map((text) => encodeMessage({ data: Buffer.from(text), attributes }));
  const ids = await fixture.broker.scheduled.publish(topic, {
    messages,
    orderingKey: '',
    dueTimesMs: texts.map(() => dueAtMs),
  });
  return { topic, ids, find: (index: number) => fixture.broker.scheduled.find(topic.uid, ids[index]) };
}

const listObjects = async ({ runtime }: BrokerFixture) => (await runtime.blobs.list('scheduled/')).items;

describeEachBackend((createFixture) => {
  test('a message outlives the retention, has its full retention from entry, and then leaves no data', async () => {
    const fixture = createFixture();
    const billing = await fixture.createTopicAndSubscription();
    const texts = createLargeTexts(40);
    const { topic, ids, find } = await schedule(fixture, texts, 365 * DAY);
    await fixture.broker.scheduled.cancel(topic, [ids[0]]);
    await fixture.advanceTime(364 * DAY);
    expect([await billing.pull(), (await find(1)).state]).toEqual([[], 'waiting']);
    expect(await listObjects(fixture)).toHaveLength(1);

    await fixture.advanceTime(6 * DAY);
    const delivered = await billing.drain();
    expect(getTexts(delivered)).toEqual(texts.slice(1));
    expect(delivered.map(({ attributes }) => attributes.BackspoolScheduledMessageId)).toEqual(ids.slice(1));
    expect(delivered[0].attempt).toBe(1);
    expect([await find(0), await find(39)]).toMatchObject([
      { state: 'cancelled' },
      { state: 'published', messageId: delivered[38].messageId },
    ]);
    expect(await listObjects(fixture)).toEqual([]);
    await fixture.advanceTime(45 * DAY, 5);
    expect(await find(39)).toBeUndefined();
  });

  test('a page of the list reads its objects concurrently, and none beyond its next message', async () => {
    const fixture = createFixture();
    await fixture.createTopicAndSubscription();
    const topic = await fixture.broker.topics.get(toTopicName('orders'));
    const ids = [];
    for (let hour = 1; hour <= 6; hour++) ids.push(...(await schedule(fixture, createLargeTexts(40), hour * HOUR)).ids);
    const { blobs } = fixture.runtime;
    const getObject = blobs.get.bind(blobs);
    const startedCountsAtCompletion = [];
    const spy = vi.spyOn(blobs, 'get').mockImplementation(async (...args) => {
      const bytes = await getObject(...args);
      startedCountsAtCompletion.push(spy.mock.calls.length);
      return bytes;
    });
    onTestFinished(() => spy.mockRestore());
    const query = { limit: 100, after: ids[38], maxBytes: Infinity, estimateEncodedSize: () => 0 };
    const { items, next } = await fixture.broker.scheduled.list(topic, query);
    expect([items.map(({ scheduledId }) => scheduledId), next]).toEqual([ids.slice(39, 139), ids[138]]);
    expect(startedCountsAtCompletion).toEqual([4, 4, 4, 4]);
  });

  test('a cancellation of adjacent, distant, released and unknown groups takes few storage calls', async () => {
    const fixture = createFixture();
    const billing = await fixture.createTopicAndSubscription();
    const topic = await fixture.broker.topics.get(toTopicName('orders'));
    const texts = Array.from({ length: 300 }, (_, index) => `${index}`);
    const ids = await fixture.broker.scheduled.publish(topic, {
      messages: texts.map((text) => encodeMessage({ data: Buffer.from(text) })),
      orderingKey: '',
      dueTimesMs: texts.map((_, index) => fixture.clock.now() + (index < 20 ? MINUTE : HOUR) + index * SECOND),
    });
    const cancel = (messageIds) => fixture.broker.scheduled.cancel(topic, messageIds);
    const distantIds = [ids[5], ids[25], ids[150], ids[299]];
    expect((await cancel(distantIds)).cancelledIds).toEqual(distantIds);
    await fixture.advanceTime(5 * MINUTE, 5);

    const spies = ['query', 'put', 'putAll'].map((method) => vi.spyOn(fixture.runtime.items, method));
    onTestFinished(() => spies.forEach((spy) => void spy.mockRestore()));
    const unknownId = String(BigInt(ids[40]) + 10_000n);
    expect(await cancel([...ids.slice(0, 290), unknownId])).toEqual({
      cancelledIds: ids.slice(20, 290).filter((id) => !distantIds.includes(id)),
      alreadyCancelledIds: distantIds.slice(0, 3),
    });
    expect(sumBy(spies, (spy) => spy.mock.calls.length)).toBeLessThan(15);
    await fixture.advanceTime(2 * HOUR, 3);
    expect(getTexts(await billing.drain())).toEqual([...texts.slice(0, 20).toSpliced(5, 1), ...texts.slice(290, 299)]);
  });

  test.each([
    ['inline', (prefix) => [`${prefix}0`, `${prefix}1`]],
    ['large', (prefix) => createLargeTexts(40).map((text) => prefix + text)],
  ])(
    'after a restore that loses a request but not its %s group, a publish and a cancellation hold',
    async (_, createGroup) => {
      const fixture = createFixture();
      const billing = await fixture.createTopicAndSubscription();
      const topic = await fixture.broker.topics.get(toTopicName('orders'));
      const dueAtMs = fixture.clock.now() + HOUR;
      async function scheduleAndCancel(texts, cancelledIndex) {
        const messages = texts.map((text) => encodeMessage({ data: Buffer.from(text), orderingKey: 'key' }));
        const batch = { messages, orderingKey: 'key', dueTimesMs: texts.map(() => dueAtMs) };
        const ids = await fixture.broker.scheduled.publish(topic, batch);
        await fixture.broker.scheduled.cancel(topic, [ids[cancelledIndex]]);
      }
      await scheduleAndCancel(createGroup('old'), 0);
      await fixture.runtime.items.deleteAll(listShards(topic.uid).map(getStateKey));
      fixture.restartWorker();
      const texts = createGroup('new');
      await scheduleAndCancel(texts, 1);
      await fixture.advanceTime(2 * HOUR);
      expect(await billing.drainTexts()).toEqual(texts.toSpliced(1, 1));
    },
  );

  test.each([
    ['', [99, 99, 250, 250]],
    ['key', [0, 99, 160, 250]],
  ])('with the ordering key "%s", nearby due times become %j', async (orderingKey, expectedDelaysMs) => {
    const fixture = createFixture();
    await fixture.createTopic();
    const topic = await fixture.broker.topics.get(toTopicName('orders'));
    const startMs = fixture.clock.now() + HOUR;
    const dueTimesMs = [0, 99, 160, 250].map((delayMs) => startMs + delayMs);
    const messages = dueTimesMs.map(() => encodeMessage({ data: Buffer.from('text'), orderingKey }));
    const ids = await fixture.broker.scheduled.publish(topic, { messages, orderingKey, dueTimesMs });
    const statuses = await Promise.all(ids.map((id) => fixture.broker.scheduled.find(topic.uid, id)));
    expect(statuses.map(({ dueAtMs }) => dueAtMs - startMs)).toEqual(expectedDelaysMs);
  });

  test('a damaged group is reported, and does not block the messages after it', async () => {
    const fixture = createFixture();
    const billing = await fixture.createTopicAndSubscription();
    const { topic, find } = await schedule(fixture, createLargeTexts(40), MINUTE);
    await schedule(fixture, ['intact'], 2 * MINUTE);
    await fixture.runtime.blobs.deleteAll(await listObjects(fixture));
    await fixture.advanceTime(HOUR);
    expect(await billing.drainTexts()).toEqual(['intact']);
    expect([(await find(0)).state, await fixture.broker.scheduled.countWaiting(topic.uid)]).toEqual(['lost', 0]);
    expect(String(fixture.errors.splice(0))).toContain('40 scheduled messages of projects/p/topics/orders are lost');
  });
});
