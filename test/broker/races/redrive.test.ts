// Redrives, seeks and forwards whose worker stalls at each storage call in turn while a conflicting operation completes.
import { create } from '@bufbuild/protobuf';
import { durationFromMs } from '@bufbuild/protobuf/wkt';
import { expect } from 'vitest';
import { DAY, HOUR, MINUTE, SECOND } from '../../../lib/common/time.ts';
import { SubscriptionSettingsSchema } from '../../../lib/gen/backspool/v1/settings_pb.ts';
import { DeadLetterPolicySchema } from '../../../lib/gen/google/pubsub/v1/pubsub_pb.ts';
import { DEAD_LETTER_TOPIC, PROJECT } from '../../simulation/plan.ts';
import { buildTopic } from '../../simulation/workload/resources.ts';
import { forEachCallIndex, getAckIds, type RaceContext, SNAPSHOT, SUBSCRIPTION, testRace } from './race-context.ts';
import {
  completeRedrive,
  createSnapshotOfCopies,
  DEAD_LETTERS,
  publishDeadLetters,
  runRedriveOnWorker,
  subscribeToDeadLetters,
  sumTaskCounts,
} from './redrive-support.ts';
import {
  createDueJobAction,
  createSubscriptionWithDeadLetterTopic,
  runWithStall,
  updateSubscription,
} from './stalls.ts';

const ARCHIVE = `${DEAD_LETTERS}-archive`;

async function createPipeline(context: RaceContext) {
  await createSubscriptionWithDeadLetterTopic(context);
  await subscribeToDeadLetters(context);
}

/** Returns a seek target that restores only the messages published after this call. */
async function createSeekTarget({ simulator, jobWorker }: RaceContext) {
  await simulator.sleep(SECOND);
  const timeUs = Math.floor(jobWorker.broker.runtime.clock.now()) * 1000;
  await simulator.sleep(SECOND);
  return { timeUs };
}

/** A job may fail with UNAVAILABLE after a long stall. The scheduler then enqueues another job for its task. */
const runRedriveJob = (worker) => runRedriveOnWorker(worker).catch((error) => expect(error.status).toBe('UNAVAILABLE'));

// With a retention of 10 minutes, a stall of an hour also outlasts the copies and the position that the worker read.
for (const stallMs of [0, HOUR]) {
  const options = { retentionMs: 10 * MINUTE };
  const duration = stallMs > 0 ? 'for an hour' : 'briefly';

  testRace(
    `redrives of two subscriptions move a dead letter once when one stalls ${duration}`,
    options,
    async (context) => {
      const { jobWorker, simulator } = context;
      await createPipeline(context);
      await subscribeToDeadLetters(context, ARCHIVE);
      await forEachCallIndex(async (index) => {
        await publishDeadLetters(context, 'a');
        const delivered: string[] = [];
        simulator.background.isJobQueueEnabled = false;
        const wasStalled = await runWithStall(context, index, runRedriveJob, async () => {
          await completeRedrive(context, ARCHIVE);
          delivered.push(...(await jobWorker.drain()));
          await simulator.sleep(stallMs);
        });
        await simulator.sleep(3 * MINUTE);
        expect([...delivered, ...(await jobWorker.drain())], `call ${index}`).toEqual(['a']);
        for (const field of ['movedCount', 'alreadyReturnedCount'])
          expect(await sumTaskCounts(context, field, [DEAD_LETTERS, ARCHIVE]), `${field}, call ${index}`).toBe(
            index + 1,
          );
        expect([...(await jobWorker.drain(DEAD_LETTERS)), ...(await jobWorker.drain(ARCHIVE))]).toEqual(['a']);
        return wasStalled;
      });
    },
  );

  testRace(
    `a redrive that stalls ${duration} adds no copy after a seek of the destination has replayed the original`,
    options,
    async (context) => {
      const { jobWorker, simulator } = context;
      await createPipeline(context);
      await forEachCallIndex(async (index) => {
        const target = await createSeekTarget(context);
        await publishDeadLetters(context, 'a');
        simulator.background.isJobQueueEnabled = false;
        const wasStalled = await runWithStall(context, index, runRedriveJob, async () => {
          await jobWorker.broker.seek(SUBSCRIPTION, { target });
          expect(await jobWorker.drain(), `call ${index}`).toEqual(['a']);
          await simulator.sleep(stallMs);
        });
        await simulator.sleep(3 * MINUTE);
        expect(await jobWorker.drain(), `call ${index}`).toEqual([]);
        await jobWorker.drain(DEAD_LETTERS);
        return wasStalled;
      });
    },
  );
}

testRace('a stalled seek drops the copy that a redrive added before it committed', {}, async (context) => {
  const { jobWorker, simulator } = context;
  await createPipeline(context);
  await forEachCallIndex(async (index) => {
    const target = await createSeekTarget(context);
    const seek = ({ broker }) => broker.seek(SUBSCRIPTION, { target });
    await publishDeadLetters(context, 'a');
    const wasStalled = await runWithStall(context, index, seek, () => completeRedrive(context));
    await simulator.sleep(3 * MINUTE);
    expect(await jobWorker.drain(), `call ${index}`).toEqual(['a']);
    await jobWorker.drain(DEAD_LETTERS);
    return wasStalled;
  });
});

testRace("two workers that reconcile one seek import a snapshot's copies once", {}, async (context) => {
  const { jobWorker } = context;
  const name = `${SUBSCRIPTION}-replacement`;
  await createPipeline(context);
  await createSnapshotOfCopies(context, ['a', 'b']);
  await forEachCallIndex(async (index) => {
    await jobWorker.subscribe({ name });
    const delivered: string[] = [];
    const seek = ({ broker }) => broker.seek(name, { target: { snapshot: SNAPSHOT } });
    const wasStalled = await runWithStall(context, index, seek, async () =>
      delivered.push(...(await jobWorker.drain(name))),
    );
    expect([...delivered, ...(await jobWorker.drain(name))], `call ${index}`).toEqual(['a', 'b']);
    await jobWorker.broker.subscriptions.delete(name);
    return wasStalled;
  });
});

testRace('no dead letter reaches a dead-letter topic after the update that replaced it', {}, async (context) => {
  const { jobWorker, simulator } = context;
  const REPLACEMENT = `${DEAD_LETTER_TOPIC}-replacement`;
  const setDeadLetterTopic = (deadLetterTopic) =>
    updateSubscription(context, {
      deadLetterPolicy: create(DeadLetterPolicySchema, { deadLetterTopic, maxDeliveryAttempts: 5 }),
    });
  await createPipeline(context);
  await jobWorker.broker.topics.create(buildTopic(REPLACEMENT));
  await subscribeToDeadLetters(context, ARCHIVE, { topic: REPLACEMENT });
  await forEachCallIndex(async (index) => {
    await setDeadLetterTopic(DEAD_LETTER_TOPIC);
    await jobWorker.publish('a');
    const ackIds = getAckIds(await jobWorker.pull());
    const nack = ({ broker }) => broker.nack(SUBSCRIPTION, ackIds, { deadLetter: true });
    let forwardedBefore: string[] = [];
    const wasStalled = await runWithStall(context, index, nack, async () => {
      await setDeadLetterTopic(REPLACEMENT);
      forwardedBefore = await jobWorker.drain(DEAD_LETTERS);
    });
    await simulator.sleep(3 * MINUTE);
    expect(await jobWorker.drain(DEAD_LETTERS), `call ${index}`).toEqual([]);
    expect([...forwardedBefore, ...(await jobWorker.drain(ARCHIVE))], `call ${index}`).toEqual(['a']);
    return wasStalled;
  });
});

testRace('a scheduled redrive moves nothing after the update that removed its setting', {}, async (context) => {
  const { jobWorker, simulator } = context;
  const setSchedule = (autoRedrive?) =>
    jobWorker.broker.subscriptions.update(DEAD_LETTERS, () => ({
      settings: create(SubscriptionSettingsSchema, { autoRedrive }),
    }));
  const runSchedule = async (worker) => {
    await createDueJobAction(`subscriptions#${PROJECT}`, 'dead-letters')(worker);
    const { uid } = await worker.broker.subscriptions.get(DEAD_LETTERS);
    const [task] = (await worker.broker.redrives.list(DEAD_LETTERS, { limit: 1 })).items;
    if (task) await createDueJobAction(`redrive#${uid}`, task.name.split('/').at(-1))(worker);
  };
  await createPipeline(context);
  let returnCount = 0;
  await forEachCallIndex(async (index) => {
    await publishDeadLetters(context, 'a');
    simulator.background.isJobQueueEnabled = false;
    await setSchedule({ interval: durationFromMs(MINUTE), maxRounds: 1 });
    await simulator.sleep(MINUTE + SECOND);
    let returnedBefore: string[] = [];
    const wasStalled = await runWithStall(context, index, runSchedule, async () => {
      await setSchedule();
      returnedBefore = await jobWorker.drain();
    });
    await simulator.sleep(3 * MINUTE);
    expect(await jobWorker.drain(), `call ${index}`).toEqual([]);
    expect([...returnedBefore, ...(await jobWorker.drain(DEAD_LETTERS))], `call ${index}`).toEqual(['a']);
    returnCount += returnedBefore.length;
    return wasStalled;
  });
  expect(returnCount).toBeGreaterThan(0);
});

testRace(
  'the copy index drops a copy once it and its dead letter have expired',
  { retentionMs: HOUR },
  async (context) => {
    const { jobWorker, simulator, createWorker } = context;
    await createSubscriptionWithDeadLetterTopic(context, HOUR);
    await subscribeToDeadLetters(context);
    for (let day = 0; day < 4; day++) {
      await publishDeadLetters(context, 'a');
      await completeRedrive(context);
      expect(await jobWorker.drain()).toEqual(['a']);
      await simulator.sleep(DAY / 2);
    }
    const subscription = await jobWorker.broker.subscriptions.get(SUBSCRIPTION);
    const { groups, end } = await createWorker().broker.copyIndexes.load(subscription, { entryKey: 0, offset: 4 });
    expect(end.offset).toBe(4);
    expect(groups.flatMap(({ runs }) => runs)).toEqual([3, 3, 3, 1]);
  },
);

/** Dead-letters the deliverable messages on a new worker, which stalls at the append. Returns the function that resumes it. */
async function stallDeadLettering({ simulator, createWorker }: RaceContext, when: 'before' | 'after') {
  // No job may take over the transfer or a redrive task during the stall.
  simulator.background.isJobQueueEnabled = false;
  const worker = createWorker();
  const ackIds = getAckIds(await worker.pull());
  const stall = worker.stallAt(when, 'put', 'entries#');
  const finished = worker.broker.nack(SUBSCRIPTION, ackIds, { deadLetter: true });
  await stall.reached;
  return () => {
    simulator.background.isJobQueueEnabled = true;
    stall.resume();
    return finished;
  };
}

testRace("a redrive returns a twice-failed message while the original's transfer is open", {}, async (context) => {
  const { jobWorker, simulator } = context;
  await createPipeline(context);
  await jobWorker.publish('a');
  const resumeTransfer = await stallDeadLettering(context, 'after');
  await runRedriveOnWorker(jobWorker);
  await jobWorker.broker.nack(SUBSCRIPTION, getAckIds(await jobWorker.pull()), { deadLetter: true });

  expect(await jobWorker.broker.redrives.preview(DEAD_LETTERS, {}, {})).toMatchObject({
    preview: { movableCount: 1n },
  });
  await runRedriveOnWorker(jobWorker);
  expect(await sumTaskCounts(context, 'movedCount')).toBe(2);
  const subscription = await jobWorker.broker.subscriptions.get(SUBSCRIPTION);
  expect((await jobWorker.broker.cursors.read({ subscription, partition: 0 })).transfer).toBeDefined();
  await resumeTransfer();
  await simulator.sleep(3 * MINUTE);
  expect(await jobWorker.drain()).toEqual(['a']);
  expect(await jobWorker.drain(DEAD_LETTERS)).toEqual([]);
});

for (const [when, movedCount] of [
  ['before', 0],
  ['after', 1],
] as const) {
  testRace(
    `a replayed message whose transfer stalls ${when} its append is ${movedCount ? 'no longer' : 'still'} pending`,
    {},
    async (context) => {
      const { jobWorker, simulator } = context;
      await createPipeline(context);
      const target = await createSeekTarget(context);
      await publishDeadLetters(context, 'a');
      const [{ messageId }] = (await jobWorker.broker.browseBacklog(DEAD_LETTERS, { pageSize: 1, maxBytes: 1e6 }))
        .messages;
      await jobWorker.broker.seek(SUBSCRIPTION, { target });
      const resumeTransfer = await stallDeadLettering(context, when);
      await runRedriveOnWorker(jobWorker, { messageIds: [messageId], includeSuperseded: true });
      expect(await sumTaskCounts(context, 'movedCount')).toBe(movedCount);
      await resumeTransfer();
      await completeRedrive(context);
      await simulator.sleep(3 * MINUTE);
      expect(await jobWorker.drain()).toEqual(['a']);
    },
  );
}
