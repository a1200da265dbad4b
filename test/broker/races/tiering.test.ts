import { expect } from 'vitest';
import { HOUR, MINUTE, SECOND } from '../../../lib/common/time.ts';
import { EVENTS_TOPIC } from '../../simulation/plan.ts';
import { forEachCallIndex, SNAPSHOT, SUBSCRIPTION, testRace } from './race-context.ts';
import { runWithStall } from './stalls.ts';

const listEntries = (simulator) => simulator.table.listItems().filter(({ pk }) => pk.startsWith('entries#'));
const listObjects = (simulator, prefix) =>
  [...simulator.bucket.objects.keys()].filter((name) => name.startsWith(prefix));

/** Stalls a writer before its put, until another entry has taken its key and has been tiered and pruned. */
async function stallThroughTiering({ simulator, createWorker }) {
  const [stalledWorker, concurrentWriter] = [createWorker(), createWorker()];
  await concurrentWriter.subscribe();
  await concurrentWriter.publish('first');
  const stall = stalledWorker.stallAt('before', 'put', 'entries#');
  const publishing = stalledWorker.publish('stalled');
  await stall.reached;
  for (const text of ['second', 'third']) await concurrentWriter.publish(text);
  await simulator.sleep(2 * HOUR);
  expect(listEntries(simulator)).toHaveLength(1);
  return { stalledWorker, stall, publishing };
}

testRace(
  'a stalled put that succeeds at a pruned key is detected, and its batch is appended at the tail',
  {},
  async (context) => {
    const { stall, publishing } = await stallThroughTiering(context);
    stall.resume();
    await publishing;

    expect(context.simulator.coverage.get('log.stale-slot')).toBe(1);
    expect(await context.createWorker().drain()).toEqual(['first', 'second', 'third', 'stalled']);
  },
);

testRace(
  'readers ignore the item that a stalled writer puts at a pruned key before it crashes',
  {},
  async (context) => {
    const { stalledWorker, stall } = await stallThroughTiering(context);
    const crashed = context.simulator.injectFaultOnce(stalledWorker.matchCalls('get', 'marks#'), {
      kind: 'crash',
      when: 'before',
    });
    stall.resume();
    await crashed;

    expect(listEntries(context.simulator)).toHaveLength(2);
    expect(await context.createWorker().drain()).toEqual(['first', 'second', 'third']);
  },
);

testRace(
  'a reader that stalls during tiering and pruning skips none of the pruned entries',
  {},
  async ({ simulator, createWorker }) => {
    const reader = createWorker();
    await reader.subscribe();
    for (const text of ['first', 'second', 'third']) await createWorker().publish(text);
    const stall = reader.stallAt('before', 'query', 'entries#');
    const reading = reader.browseTexts();
    await stall.reached;
    await simulator.sleep(2 * HOUR);
    expect(listEntries(simulator)).toHaveLength(1);

    stall.resume();
    expect(await reading).toEqual(['first', 'second', 'third']);
  },
);

testRace(
  'a stalled writer uploads its batch object again if expiry has deleted it as an orphan',
  { retentionMs: HOUR, config: { inlineBatchBytes: 20 } },
  async ({ simulator, createWorker }) => {
    const [stalledWorker, concurrentWriter] = [createWorker(), createWorker()];
    const large = 'large'.repeat(10);
    const stall = stalledWorker.stallAt('after', 'blob.put', 'batches/');
    const publishing = stalledWorker.publish(large);
    await stall.reached;
    await concurrentWriter.publish('early');
    await simulator.sleep(2 * HOUR);
    expect(listObjects(simulator, 'batches/')).toHaveLength(1);
    await concurrentWriter.publish('late');
    await simulator.sleep(3 * HOUR);
    expect(listObjects(simulator, 'batches/')).toEqual([]);

    stall.resume();
    await publishing;
    expect(await createWorker().browseTexts()).toEqual([large]);
  },
);

/** Stalls an expiry after it has read the pins and found none for the message `old`, before it advances the log start. */
async function stallExpiryBeforeCommit({ simulator, jobWorker }) {
  const stall = jobWorker.stallAt('before', 'put', 'marks#', () =>
    simulator.table
      .listItems()
      .some(({ pk, value }) => pk.startsWith('marks#') && Buffer.from(value).includes('"expiring":true')),
  );
  await stall.reached;
  return stall;
}

testRace(
  'a pending expiry does not delete messages that a concurrent backward seek pins',
  { retentionMs: 30 * MINUTE },
  async (context) => {
    const operator = context.createWorker();
    await operator.subscribe();
    await operator.publish('old');
    await operator.drain();
    const stall = await stallExpiryBeforeCommit(context);
    const { oldestRetainedTimeUs } = await operator.broker.seek(SUBSCRIPTION, { target: { timeUs: 0 } });
    stall.resume();
    await context.simulator.sleep(HOUR);

    expect(oldestRetainedTimeUs).toBeUndefined();
    expect(await context.createWorker().drain()).toEqual(['old']);
  },
);

testRace(
  'a seek whose target expires while it stalls reports the oldest retained time',
  { retentionMs: 30 * MINUTE },
  async ({ simulator, createWorker }) => {
    const operator = createWorker();
    await operator.subscribe();
    await operator.publish('old');
    await operator.drain();
    const stall = operator.stallAt('before', 'put', 'subscriptions#');
    const seeking = operator.broker.seek(SUBSCRIPTION, { target: { timeUs: 0 } });
    await stall.reached;
    await simulator.sleep(2 * HOUR);
    await createWorker().publish('new');
    stall.resume();

    expect((await seeking).oldestRetainedTimeUs).toBeDefined();
    expect(await createWorker().drain()).toEqual(['new']);
  },
);

testRace(
  'a seek that stalls at any call across an expiry either replays the message or reports the gap',
  { retentionMs: 10 * MINUTE },
  async (context) => {
    const { simulator, jobWorker } = context;
    await jobWorker.subscribe();
    await forEachCallIndex(async (index) => {
      const timeUs = Math.floor(jobWorker.broker.runtime.clock.now()) * 1000;
      await jobWorker.publish('old');
      await jobWorker.drain();
      let result;
      const seek = async ({ broker }) => (result = await broker.seek(SUBSCRIPTION, { target: { timeUs } }));
      const wasStalled = await runWithStall(context, index, seek, () => simulator.sleep(2 * HOUR));
      const expectedTexts = result.oldestRetainedTimeUs === undefined ? ['old'] : [];
      expect(await jobWorker.drain(), `call ${index}`).toEqual(expectedTexts);
      return wasStalled;
    });
  },
);

testRace(
  'a pending expiry does not delete messages that a concurrent snapshot pins',
  { retentionMs: 30 * MINUTE },
  async (context) => {
    const [operator, consumer] = [context.createWorker(), context.createWorker()];
    await operator.subscribe();
    await operator.publish('old');
    const snapshotting = operator.stallAt('before', 'put', 'snapshots#');
    const created = operator.broker.snapshots.create({ name: SNAPSHOT, subscription: SUBSCRIPTION });
    await snapshotting.reached;
    await consumer.drain();
    const expiring = await stallExpiryBeforeCommit(context);
    snapshotting.resume();
    await created;
    expiring.resume();
    await context.simulator.sleep(HOUR);

    await consumer.broker.seek(SUBSCRIPTION, { target: { snapshot: SNAPSHOT } });
    expect(await consumer.drain()).toEqual(['old']);
    await consumer.broker.snapshots.delete(SNAPSHOT);
    await context.simulator.sleep(2 * HOUR);
    expect((await consumer.broker.readTopicStats(EVENTS_TOPIC)).kept).toBe(0n);
    expect(listObjects(context.simulator, '')).toEqual([]);
  },
);

testRace(
  'pruning the item of a stalled writer does not delete the batch object that its retry commits',
  { config: { inlineBatchBytes: 20, gracePeriodMs: 10 * SECOND, tierAfterMs: SECOND, tierAllAfterMs: SECOND } },
  async ({ simulator, createWorker }) => {
    const [stalledWorker, concurrentWriter] = [createWorker(), createWorker()];
    const large = 'large'.repeat(10);
    await concurrentWriter.publish('first');
    const beforePut = stalledWorker.stallAt('before', 'put', 'entries#');
    const publishing = stalledWorker.publish(large);
    await beforePut.reached;
    for (const text of ['second', 'third']) await concurrentWriter.publish(text);
    await simulator.sleep(4 * MINUTE);
    const afterPut = stalledWorker.stallAt('before', 'get', 'marks#');
    beforePut.resume();
    await afterPut.reached;
    expect(listEntries(simulator)).toHaveLength(2);
    await concurrentWriter.publish('fourth');
    await simulator.sleep(4 * MINUTE);
    expect(listEntries(simulator)).toHaveLength(1);

    afterPut.resume();
    await publishing;
    expect(await createWorker().browseTexts()).toEqual(['first', 'second', 'third', 'fourth', large]);
  },
);

testRace(
  'a tiering job that resumes in a partially purged log reports no damage',
  {},
  async ({ jobWorker, simulator, createWorker }) => {
    const { uid } = await jobWorker.broker.topics.get(EVENTS_TOPIC);
    await jobWorker.publish('old');
    const stalledWorker = createWorker();
    const tiering = stalledWorker.stallAt('after', 'get', 'marks#');
    const job = stalledWorker.broker.runJob({
      kind: 'tier',
      log: uid,
      partition: 0,
      untilUs: (simulator.now + HOUR) * 1000,
    });
    await tiering.reached;
    await simulator.sleep(2 * HOUR);
    const purging = jobWorker.stallAt('before', 'deleteAll', 'entries#');
    await createWorker().broker.topics.delete(EVENTS_TOPIC);
    await purging.reached;
    tiering.resume();
    await expect(job).resolves.toBeUndefined();
    purging.resume();
    await simulator.sleep(HOUR);

    expect(listObjects(simulator, '')).toEqual([]);
  },
);
