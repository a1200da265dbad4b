// Readers that stall while their subscription or topic is deleted, or their subscription is detached.
import { expect } from 'vitest';
import { HOUR, MINUTE } from '../../../lib/common/time.ts';
import { DEAD_LETTER_TOPIC, EVENTS_TOPIC } from '../../simulation/plan.ts';
import { buildTopic } from '../../simulation/workload/resources.ts';
import {
  createLatch,
  createMessage,
  forEachCallIndex,
  getAckIds,
  getText,
  type RaceContext,
  SNAPSHOT,
  SUBSCRIPTION,
  testRace,
} from './race-context.ts';
import { runWithStall } from './stalls.ts';

/** Every key in backoff is paged, and every message is in a batch object. */
const OPTIONS = { config: { spillKeys: 0, inlineBatchBytes: 0 } };

/** Creates SUBSCRIPTION with an acknowledged message, and with `paged` in a key page. Returns the id of the latter. */
async function createPagedCursor({ jobWorker, simulator }: RaceContext) {
  await jobWorker.subscribe({ ordered: true });
  await jobWorker.publish('acknowledged');
  await jobWorker.drain();
  const [messageId] = await jobWorker.publish('paged', 'key');
  await jobWorker.broker.nack(SUBSCRIPTION, getAckIds(await jobWorker.pull()), { delayMs: 5 * MINUTE });
  expect(simulator.table.listItems().some(({ pk }) => pk.startsWith('pages#'))).toBe(true);
  return messageId;
}

async function browseBacklog({ broker }, name = SUBSCRIPTION) {
  return (await broker.browseBacklog(name, { pageSize: 10, maxBytes: 1e6 })).messages.map(getText);
}

/** Each returns whether its result is correct for the backlog of `createPagedCursor`. */
const READERS = {
  stats: async ({ broker }) =>
    (await broker.readSubscriptionStats(await broker.subscriptions.getOrThrow(SUBSCRIPTION))).backlog <= 1n,
  browsing: async (worker) => (await browseBacklog(worker)).join() === 'paged',
  'a lookup': async ({ broker }, messageId) =>
    (await broker.lookUpMessage(EVENTS_TOPIC, { messageId })).states.every(
      ({ failedAttempts }) => failedAttempts === 1,
    ),
  'a discard': async ({ broker }, messageId) =>
    (await broker.discard(SUBSCRIPTION, [messageId], { dryRun: true })) === 1,
  'a snapshot': async ({ broker }, _messageId, verifier) => {
    await broker.snapshots.create({ name: SNAPSHOT, subscription: SUBSCRIPTION });
    const name = `${SUBSCRIPTION}-replacement`;
    await verifier.subscribe({ name });
    await verifier.broker.seek(name, { target: { snapshot: SNAPSHOT } });
    const texts = await browseBacklog(verifier, name);
    await verifier.broker.subscriptions.delete(name);
    await verifier.broker.snapshots.delete(SNAPSHOT);
    return texts.join() === 'paged';
  },
};

/** Starts to delete or detach SUBSCRIPTION, and stalls after its pages are deleted. Returns the function that finishes it. */
async function removePages({ createWorker }: RaceContext, method) {
  const remover = createWorker();
  const stall = remover.stallAt('before', 'deleteAll', 'cursor#', ({ target }) => target.endsWith('#0'));
  const finished = remover.broker.subscriptions[method](SUBSCRIPTION);
  await stall.reached;
  return () => {
    stall.resume();
    return finished;
  };
}

for (const [readerName, read] of Object.entries(READERS)) {
  for (const [method, status, isCursorDeleted] of [
    ['delete', 'NOT_FOUND', true],
    ['detach', 'FAILED_PRECONDITION', false],
  ] as const) {
    const missingData = isCursorDeleted ? 'cursor' : 'pages';
    testRace(
      `${readerName} is correct or fails with ${status} if a ${method} removes the ${missingData}`,
      OPTIONS,
      async (context) => {
        await forEachCallIndex(async (index) => {
          const messageId = await createPagedCursor(context);
          let outcome: unknown;
          let finishRemoval = async () => {};
          const action = async (worker) => {
            outcome = await read(worker, messageId, context.jobWorker).catch((error) => error.status ?? error);
          };
          const wasStalled = await runWithStall(context, index, action, async () => {
            finishRemoval = await removePages(context, method);
            if (isCursorDeleted) await finishRemoval();
          });
          await finishRemoval();
          if (method === 'detach') await context.jobWorker.broker.subscriptions.delete(SUBSCRIPTION);
          expect([true, status], `call ${index}`).toContain(outcome);
          return wasStalled;
        }, 2);
      },
    );
  }
}

testRace(
  'stalled browsing reports no damage when its subscription and topic have been purged',
  OPTIONS,
  async (context) => {
    const { jobWorker, simulator, createWorker } = context;
    await createPagedCursor(context);
    const reader = createWorker();
    const objectRead = reader.stallAt('before', 'blob.get', 'batches/');
    const outcome = browseBacklog(reader).catch((error) => error);
    await objectRead.reached;
    await jobWorker.broker.subscriptions.delete(SUBSCRIPTION);
    await jobWorker.broker.topics.delete(EVENTS_TOPIC);
    await simulator.sleep(3 * HOUR);
    objectRead.resume();
    expect(await outcome).toMatchObject({ status: 'NOT_FOUND' });
  },
);

testRace("a redrive's dry run reports no damage if a delete removes the pages", OPTIONS, async (context) => {
  const { jobWorker, createWorker } = context;
  await jobWorker.broker.topics.create(buildTopic(DEAD_LETTER_TOPIC));
  await createPagedCursor(context);
  const reader = createWorker();
  const pageRead = reader.stallAt('before', 'get', 'pages#');
  const outcome = reader.broker.redrives
    .preview(SUBSCRIPTION, { destinationTopic: DEAD_LETTER_TOPIC }, {})
    .catch((error) => error);
  await pageRead.reached;
  const finishRemoval = await removePages(context, 'delete');
  pageRead.resume();
  expect(await outcome).toMatchObject({ status: 'NOT_FOUND' });
  await finishRemoval();
});

testRace('a release that stalls while its topic is purged reports no lost message', OPTIONS, async (context) => {
  const { simulator, jobWorker } = context;
  const { broker } = jobWorker;
  const batch = {
    messages: [createMessage('due')],
    orderingKey: '',
    dueTimesMs: [broker.runtime.clock.now() + MINUTE],
  };
  await broker.scheduled.publish(await broker.topics.getCached(EVENTS_TOPIC), batch);
  const { wait: delay, open: resume } = createLatch();
  await simulator.injectFaultOnce(jobWorker.matchCalls('blob.get', 'scheduled/'), {
    kind: 'callStall',
    when: 'before',
    delay,
  });
  await broker.topics.delete(EVENTS_TOPIC);
  await simulator.sleep(10 * MINUTE);
  expect((await broker.runtime.blobs.list('scheduled/')).items).toEqual([]);
  resume();
  await simulator.sleep(MINUTE);
  expect(simulator.errors).toEqual([]);
});
