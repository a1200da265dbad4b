// Compares Backspool with NATS JetStream and Google's emulator. One server at a time is loaded, by the same Go driver.
import { setTimeout } from 'node:timers/promises';
import {
  createMeasurement,
  expectAtLeast,
  expectAtMost,
  expectBelow,
  type Measurement,
  median,
  scaleCount,
} from '../measurement.ts';
import {
  buildPeers,
  type DriverFlags,
  measureDiskFlushMs,
  readProcessUsage,
  runDriver,
  SERVER_STARTERS,
  type ServerProcess,
  stopServer,
} from '../support/peers.ts';
import { LocalServer } from '../support/server.ts';
import { createTopicAndSubscription, runConcurrently } from '../support/workload.ts';

type ServerName = keyof typeof SERVER_STARTERS;

interface Load {
  readonly label: string;
  readonly flags: DriverFlags & { readonly batch: number };
  /** By peer, the multiple of its rate that Backspool must reach. */
  readonly targets: Partial<Record<ServerName, number>>;
}

const LOADS: Load[] = [
  { label: 'Batches of 1,000', flags: { batch: 1000, 'in-flight': 4 }, targets: { JetStream: 2 } },
  { label: 'Batches of 100', flags: { batch: 100, 'in-flight': 8 }, targets: { JetStream: 1.6 } },
  {
    label: "Each vendor's Go client",
    flags: { batch: 100, 'max-pending': 20_000 },
    targets: { JetStream: 1.5, "Google's emulator": 30 },
  },
  {
    label: "Google's Go client, 10,000 ordering keys",
    flags: { batch: 100, 'max-pending': 4000, keys: 10_000 },
    targets: { "Google's emulator": 12 },
  },
  {
    label: 'One message a call',
    flags: { batch: 1, 'in-flight': 64 },
    targets: { 'JetStream, flushing': 1.4, "Google's emulator": 2.5 },
  },
];

const ROUND_COUNT = 3;
const RUN_MS = scaleCount(2000);
const WARM_UP_MS = scaleCount(6000);
const WARM_UP_RUN_MS = scaleCount(500);
/** The timers that fell due while a server was suspended run during this time. */
const RESUME_DELAY_MS = scaleCount(1000);
/** The rate that sizes a server's first run, in messages per second. */
const INITIAL_RATE = 3000;
/** Covers the log maintenance that follows the creation of the subscriptions. */
const IDLE_WARM_UP_MS = scaleCount(3000);
const IDLE_STREAM_COUNT = scaleCount(2000, 20);

let runCount = 0;
const createRunName = (): string => `run-${runCount++}`;

/** Returns the driver's consumer modes for a server. */
function getKinds(name: ServerName, flags: DriverFlags): [string, ...string[]] {
  if (name.startsWith('JetStream')) return ['jetstream'];
  return flags['max-pending'] ? ['client'] : ['stream', 'pull'];
}

interface Run {
  readonly kind: string;
  readonly rate: number;
  readonly serverCpuUs: number;
  readonly driverCpuUs: number;
  readonly memoryMb: number;
}

/** Publishes and consumes as many messages as take `durationMs` at the rate of the `previous` run. */
async function measureRun(
  server: ServerProcess,
  { flags }: Load,
  previous: Pick<Run, 'kind' | 'rate'>,
  durationMs: number,
): Promise<Run> {
  const { kind, rate } = previous;
  const count = Math.ceil((rate * durationMs) / 1000 / flags.batch) * flags.batch;
  const before = readProcessUsage(server);
  const result = await runDriver(server, { ...flags, kind, count, name: createRunName() });
  const { cpuSeconds, memoryMb } = readProcessUsage(server);
  return {
    kind,
    rate: count / result.seconds,
    serverCpuUs: (1e6 * (cpuSeconds - before.cpuSeconds)) / count,
    driverCpuUs: (1e6 * result.cpuSeconds) / count,
    memoryMb,
  };
}

/** Returns the last warm-up run of the server's fastest consumer mode. */
async function warmUp(name: ServerName, server: ServerProcess, load: Load): Promise<Run> {
  const kinds = getKinds(name, load.flags);
  const runsByKind = new Map<string, Run>();
  for (const startMs = performance.now(); performance.now() - startMs < WARM_UP_MS;) {
    for (const kind of kinds) {
      const previous = runsByKind.get(kind) ?? { kind, rate: INITIAL_RATE };
      runsByKind.set(kind, await measureRun(server, load, previous, WARM_UP_RUN_MS));
    }
  }
  return runsByKind.values().reduce((fastest, run) => (run.rate > fastest.rate ? run : fastest));
}

/** Suspends `server` after `work`, because what it does in the background would slow down another server's run. */
async function runAlone<Result>({ child }: ServerProcess, work: () => Promise<Result>): Promise<Result> {
  child.kill('SIGCONT');
  await setTimeout(RESUME_DELAY_MS);
  const result = await work();
  child.kill('SIGSTOP');
  return result;
}

/**
 * Starts each server and runs `prepare` on it, then returns each server's results of `measure`. The servers alternate, so
 * that a temporary slowdown of the machine affects all of them.
 */
async function alternateServers<Result>(
  names: ServerName[],
  prepare: (name: ServerName, server: ServerProcess) => Promise<Result>,
  measure: (name: ServerName, server: ServerProcess, previous: Result) => Promise<Result>,
): Promise<Map<ServerName, Result[]>> {
  await using cleanup = new AsyncDisposableStack();
  const contenders = [];
  for (const name of names) {
    const server = cleanup.adopt(await SERVER_STARTERS[name](), stopServer);
    cleanup.defer(() => void server.child.kill('SIGCONT'));
    contenders.push({ name, server, results: [await runAlone(server, () => prepare(name, server))] });
  }
  for (let round = 0; round < ROUND_COUNT; round++) {
    for (const { name, server, results } of contenders)
      results.push(await runAlone(server, () => measure(name, server, results[round] as Result)));
  }
  return new Map(contenders.map(({ name, results }) => [name, results.slice(1)]));
}

async function compareRates(load: Load): Promise<Measurement[]> {
  const { label } = load;
  const targets = Object.entries(load.targets) as [ServerName, number][];
  const runsByServer = await alternateServers(
    ['Backspool', ...targets.map(([peer]) => peer)],
    (name, server) => warmUp(name, server, load),
    (_, server, previous) => measureRun(server, load, previous, RUN_MS),
  );
  const getMedian = (name: ServerName, field: Exclude<keyof Run, 'kind'>): number =>
    median(runsByServer.get(name)?.map((run) => run[field]) ?? []);
  return [
    ...runsByServer
      .keys()
      .flatMap((name) => [
        createMeasurement(`${label} | ${name} | Rate`, getMedian(name, 'rate'), 'messages/s'),
        createMeasurement(`${label} | ${name} | Server CPU`, getMedian(name, 'serverCpuUs'), 'µs per message'),
        createMeasurement(`${label} | ${name} | Driver CPU`, getMedian(name, 'driverCpuUs'), 'µs per message'),
        createMeasurement(`${label} | ${name} | Memory`, getMedian(name, 'memoryMb'), 'MB'),
      ]),
    ...targets.map(([peer, limit]) => {
      const ratio = getMedian('Backspool', 'rate') / getMedian(peer, 'rate');
      return expectAtLeast(`${label}, against ${peer}`, ratio, 'times the rate', limit);
    }),
  ];
}

async function compareLatencies(): Promise<Measurement[]> {
  const measureP99Ms = async (
    name: ServerName,
    server: ServerProcess,
    rate: number,
    count: number,
  ): Promise<number> => {
    const flags = { kind: getKinds(name, {})[0], batch: 1, 'in-flight': 64, rate, count: scaleCount(count) };
    return (await runDriver(server, { ...flags, name: createRunName() })).p99Ms;
  };
  const resultsByServer = await alternateServers(
    ['Backspool', 'JetStream, flushing'],
    (name, server) => measureP99Ms(name, server, 1000, 3000),
    (name, server) => measureP99Ms(name, server, 100, 400),
  );
  const [ownMs = 0, peerMs = 0] = resultsByServer.values().map(median);
  const label = 'Publish to receive at 100 per second, p99';
  return [
    createMeasurement(`${label}: Backspool`, ownMs, 'ms'),
    createMeasurement(`${label}: JetStream, flushing`, peerMs, 'ms'),
    expectAtMost(`${label}, against JetStream, flushing`, ownMs / peerMs, 'times', 2),
  ];
}

/** Opens the idle streams on a new server, and returns the function that reports its CPU usage from now on. */
async function openIdleStreams(cleanup: AsyncDisposableStack, subscriptionCount: number): Promise<() => Measurement> {
  const server = cleanup.adopt(await LocalServer.start(), stopServer);
  const { driver } = server;
  await runConcurrently(subscriptionCount, 16, async () => {
    const { subscription } = await createTopicAndSubscription(driver.client, createRunName());
    for (let index = 0; index < IDLE_STREAM_COUNT / subscriptionCount; index++)
      cleanup.defer(driver.openStream(subscription, () => {}));
  });
  await setTimeout(IDLE_WARM_UP_MS);
  const [startMs, before] = [performance.now(), readProcessUsage(server)];
  const label = `2,000 idle streams on ${subscriptionCount === 1 ? 'one subscription' : 'a subscription each'}`;
  return () => {
    const cpuMs = 1000 * (readProcessUsage(server).cpuSeconds - before.cpuSeconds);
    return expectBelow(label, (100 * cpuMs) / (performance.now() - startMs), '% of a core', 2);
  };
}

/** The idle servers run during the rate comparisons, so that their measurement spans their periodic scans. */
async function compareAllRates(): Promise<Measurement[]> {
  await using cleanup = new AsyncDisposableStack();
  const idleReporters = await Promise.all([1, IDLE_STREAM_COUNT].map((count) => openIdleStreams(cleanup, count)));
  const measurements: Measurement[] = [];
  for (const load of LOADS) measurements.push(...(await compareRates(load)));
  return [...measurements, ...idleReporters.map((report) => report())];
}

export async function run(): Promise<Measurement[]> {
  await buildPeers();
  const flushTime = createMeasurement('Disk flush', measureDiskFlushMs(), 'ms');
  return [flushTime, ...(await compareAllRates()), ...(await compareLatencies())];
}
