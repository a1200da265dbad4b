// The write units and CPU time of a cursor call, by how much the cursor holds. Storage is in memory, with AWS's limits.
//
// Brokers run in one process. Units are computed from the sizes of the items that they read, write and delete. Each ack
// call carries one message.
import { createHash } from 'node:crypto';
import type { Broker } from '../../lib/broker/broker.ts';
import { awsConfig } from '../../lib/common/config.ts';
import { encodeMessage } from '../../lib/common/message/wire.ts';
import type { Runtime } from '../../lib/common/runtime.ts';
import { createSystemClock, createSystemRandom } from '../../lib/common/system.ts';
import { HOUR, MINUTE } from '../../lib/common/time.ts';
import { InMemoryBucket, InMemoryTable } from '../../test/simulation/simulator/storage.ts';
import { buildSubscription, buildTopic } from '../../test/simulation/workload/resources.ts';
import { createTestBroker } from '../../test/support/broker.ts';
import { createMeasurement, expectAtMost, expectEqual, type Measurement, median, scaleCount } from '../measurement.ts';
import { Meter, type Ports } from '../support/meter.ts';

const TOPIC = 'projects/bench/topics/events';
const SUBSCRIPTION = 'projects/bench/subscriptions/reader';
const BATCH_SIZE = 1000;
const MEASURED_ACKS = 2000;
const CPU_ROUNDS = 15;
const CALLS_PER_ROUND = 100;

function createMemoryPorts(): Ports {
  const table = new InMemoryTable(Date.now, () => 0);
  const bucket = new InMemoryBucket();
  return {
    items: {
      maxValueBytes: 400_000,
      get: async (key) => table.get(key),
      query: async (query) => table.query(query),
      put: async (item, expected) => table.put({ ...item, value: new Uint8Array(item.value) }, expected),
      async putAll(batch) {
        for (const item of batch) table.replace(item, item);
      },
      delete: async (key, expected) => table.delete(key, expected),
      async deleteAll(keys) {
        for (const key of keys) table.replace(key, undefined);
      },
      listDue: async (untilMs, after) => table.listDue(untilMs, after, BATCH_SIZE),
    },
    blobs: {
      put: async (name, bytes) => void bucket.objects.set(name, new Uint8Array(bytes)),
      get: async (name, range) => bucket.get(name, range),
      list: async (prefix, after) => bucket.list(prefix, after, BATCH_SIZE),
      async deleteAll(names) {
        for (const name of names) bucket.objects.delete(name);
      },
    },
    jobs: { async schedule() {} },
  };
}

/** One subscription on one partition, with any number of workers. */
class CursorBench {
  readonly meter = new Meter();
  readonly #runtime: Runtime = {
    ...this.meter.wrap(createMemoryPorts()),
    clock: createSystemClock(),
    random: createSystemRandom(),
    telemetry: { count() {}, gauge() {}, markCoverage() {}, error: (what, error) => console.error(what, error) },
    config: { ...awsConfig, maxSplitDepth: 0 },
  };
  readonly broker = this.createWorker();
  #keyCount = 0;

  static async create(isOrdered: boolean): Promise<CursorBench> {
    const bench = new CursorBench();
    await bench.broker.topics.create(buildTopic(TOPIC));
    const plan = { name: SUBSCRIPTION, topic: TOPIC, ordered: isOrdered, ackDeadlineMs: 10 * MINUTE };
    await bench.broker.subscriptions.create(buildSubscription(plan));
    return bench;
  }

  createWorker(): Broker {
    return createTestBroker(this.#runtime);
  }

  /** Publishes `count` messages, each with a new ordering key. */
  publishNewKeys(count: number): Promise<void> {
    return this.publish(Array.from({ length: count }, () => `customer-${this.#keyCount++}`));
  }

  /** Publishes one message for each of `keys`. */
  async publish(keys: readonly string[]): Promise<void> {
    const topic = await this.broker.topics.getCached(TOPIC);
    const encode = (orderingKey: string) => encodeMessage({ data: Buffer.from('x'), attributes: {}, orderingKey });
    await Promise.all(keys.map((key) => this.broker.publish(topic, [encode(key)], key)));
  }

  async pull(maxMessages: number, worker = this.broker): Promise<string[]> {
    const { deliveries } = await worker.pull(SUBSCRIPTION, { maxMessages, maxBytes: 1e7, waitMs: 0 });
    return deliveries.map(({ ackId }) => ackId);
  }

  /** Returns the units that `work` used on the cursor and its pages. */
  async measureUnits(work: () => Promise<unknown>): Promise<{ writes: number; reads: number }> {
    this.meter.take();
    await work();
    const calls = this.meter.take().calls.filter(({ target }) => /^(cursor|pages)#/.test(target));
    const sumUnits = (line: 'DynamoDB writes' | 'DynamoDB reads'): number =>
      calls.reduce((total, { usage }) => total + (usage[line] ?? 0), 0);
    return { writes: sumUnits('DynamoDB writes'), reads: sumUnits('DynamoDB reads') };
  }
}

/** Returns `values` in an order that is arbitrary but the same in every run. */
function shuffle<T>(values: readonly T[]): T[] {
  const ranks = values.map((_, index) => createHash('sha256').update(String(index)).digest().readUInt32BE());
  return [...values.keys()].sort((a, b) => (ranks[a] ?? 0) - (ranks[b] ?? 0)).map((index) => values[index] as T);
}

/** Leases twice `inFlightCount` messages and acknowledges half. Two workers then take turns at single acks. */
async function measureAcks(label: string, isOrdered: boolean, inFlightCount: number): Promise<Measurement[]> {
  const bench = await CursorBench.create(isOrdered);
  const leased: string[] = [];
  while (leased.length < 2 * inFlightCount) {
    await bench.publishNewKeys(BATCH_SIZE);
    leased.push(...(await bench.pull(BATCH_SIZE)));
  }
  const ackIds = shuffle(leased);
  await bench.broker.acknowledge(SUBSCRIPTION, ackIds.splice(0, inFlightCount));
  const workers = [bench.broker, bench.createWorker()];
  const measured = ackIds.slice(0, MEASURED_ACKS);
  const { writes, reads } = await bench.measureUnits(async () => {
    for (const [index, ackId] of measured.entries()) await workers[index % 2]?.acknowledge(SUBSCRIPTION, [ackId]);
  });
  return [
    expectAtMost(`An ack with ${label} in flight, deletes included`, writes / measured.length, 'write units', 2),
    createMeasurement('The same, by two workers in turn', reads / measured.length, 'read units'),
  ];
}

async function createWithKeysInBackoff(keyCount: number): Promise<CursorBench> {
  const bench = await CursorBench.create(true);
  for (let count = 0; count < keyCount; count += BATCH_SIZE) {
    await bench.publishNewKeys(BATCH_SIZE);
    await bench.broker.nack(SUBSCRIPTION, await bench.pull(BATCH_SIZE), { delayMs: HOUR });
    bench.meter.take();
  }
  return bench;
}

/** Pulls and acknowledges `CALLS_PER_ROUND` messages of healthy keys, one at a time. */
async function runHealthyRound(bench: CursorBench): Promise<{ cpuMs: number; deliveredCount: number }> {
  await bench.publishNewKeys(CALLS_PER_ROUND);
  let deliveredCount = 0;
  const start = process.threadCpuUsage();
  for (let call = 0; call < CALLS_PER_ROUND; call++) {
    const ackIds = await bench.pull(1);
    await bench.broker.acknowledge(SUBSCRIPTION, ackIds);
    deliveredCount += ackIds.length;
  }
  const { user, system } = process.threadCpuUsage(start);
  return { cpuMs: (user + system) / 1000 / CALLS_PER_ROUND, deliveredCount };
}

async function measureBackoff(): Promise<Measurement[]> {
  const few = await createWithKeysInBackoff(BATCH_SIZE);
  const many = await createWithKeysInBackoff(scaleCount(1_000_000, BATCH_SIZE));
  const rounds = [];
  for (let round = 0; round < CPU_ROUNDS; round++) {
    rounds.push({ few: await runHealthyRound(few), many: await runHealthyRound(many) });
  }
  const fewMs = median(rounds.map((round) => round.few.cpuMs));
  const manyMs = median(rounds.map((round) => round.many.cpuMs));
  const deliveredCount = rounds.reduce((total, round) => total + round.many.deliveredCount, 0);

  await many.publishNewKeys(2);
  const coldWorker = many.createWorker();
  const firstPull = await many.measureUnits(() => many.pull(1, coldWorker));
  let ackIds: string[] = [];
  const secondPull = await many.measureUnits(async () => {
    ackIds = await many.pull(1, coldWorker);
  });
  const firstAck = await many.measureUnits(() => many.createWorker().acknowledge(SUBSCRIPTION, ackIds));
  return [
    createMeasurement('CPU time of a pull and ack with 1,000 keys in backoff', fewMs, 'ms'),
    expectAtMost('The same with 1,000,000 keys in backoff', manyMs, 'ms', 2 * fewMs),
    expectEqual('Healthy keys delivered past those keys', deliveredCount, 'messages', CPU_ROUNDS * CALLS_PER_ROUND),
    createMeasurement("A new worker's first pull past those keys", firstPull.reads, 'read units'),
    createMeasurement('Its second pull', secondPull.reads, 'read units'),
    createMeasurement("A new worker's first ack", firstAck.reads, 'read units'),
    ...(await measurePagedKeyReads(many)),
  ];
}

async function measurePagedKeyReads(bench: CursorBench): Promise<Measurement[]> {
  const deferMessage = async (orderingKey: string): Promise<number> => {
    await bench.publish([orderingKey]);
    return (await bench.measureUnits(() => bench.pull(BATCH_SIZE))).reads;
  };
  const firstReads = await deferMessage('customer-1');
  const secondReads = await deferMessage('customer-2');
  const browse = await bench.measureUnits(() =>
    bench.createWorker().browseBacklog(SUBSCRIPTION, { pageSize: 100, maxBytes: 1e7 }),
  );
  return [
    createMeasurement('A pull that defers a new message of a key in backoff', firstReads, 'read units'),
    createMeasurement('The same for another key of that page', secondReads, 'read units'),
    createMeasurement("A new worker's first page of the backlog", browse.reads, 'read units'),
  ];
}

export async function run(): Promise<Measurement[]> {
  return [
    ...(await measureAcks('5,000 ordering keys', true, scaleCount(5000, BATCH_SIZE))),
    ...(await measureAcks('50,000 scattered messages', false, scaleCount(50_000, BATCH_SIZE))),
    ...(await measureBackoff()),
  ];
}
