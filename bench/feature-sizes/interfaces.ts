// Runs a feature's action through each interface, and measures its time and memory.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Browser } from 'playwright-core';
import type { Client } from '../../lib/client/client.ts';
import { getResourceId } from '../../lib/common/errors.ts';
import { measureTime } from '../measurement.ts';
import { runCommand } from '../support/command.ts';
import type { LambdaStack } from '../support/lambda-stack.ts';
import { createRestClient } from '../support/rest-client.ts';
import type { LocalServer } from '../support/server.ts';
import { PROJECT } from '../support/workload.ts';
import type { Actions, Deployment } from './feature.ts';

export interface Usage {
  readonly ms: number;
  readonly cpuMs: number;
  readonly memoryMb: number;
}

export interface Interface {
  readonly name: string;
  readonly action: keyof Actions;
  readonly deployment: Deployment;
  /** `actions` has the member that `action` names. */
  measure(actions: Required<Actions>): Promise<Usage>;
}

const POLL_INTERVAL_MS = 20;
const PROJECT_ID = getResourceId(PROJECT);

/** Measures this process. `memoryMb` is the peak increase of its heap and buffers. */
export async function measureInProcess(work: () => Promise<unknown>): Promise<Usage> {
  const readMemoryMb = (): number => {
    const { heapUsed, external } = process.memoryUsage();
    return (heapUsed + external) / 1e6;
  };
  const startMb = readMemoryMb();
  let peakMb = startMb;
  using _timer = setInterval(() => (peakMb = Math.max(peakMb, readMemoryMb())), POLL_INTERVAL_MS);
  const cpuBefore = process.cpuUsage();
  const { ms } = await measureTime(work);
  const { user, system } = process.cpuUsage(cpuBefore);
  return { ms, cpuMs: (user + system) / 1000, memoryMb: Math.max(peakMb, readMemoryMb()) - startMb };
}

async function measureServer<T>(server: LocalServer, work: () => Promise<T>): Promise<Usage & { result: T }> {
  const before = await server.measureUsage(async () => undefined);
  const { result, cpuSeconds, heapMb, buffersMb } = await server.measureUsage(() => measureTime(work));
  return { ...result, cpuMs: 1000 * cpuSeconds, memoryMb: heapMb + buffersMb - before.heapMb - before.buffersMb };
}

export function createLocalInterfaces(server: LocalServer, browser: Browser): Interface[] {
  const { url, driver } = server;
  const advanceJobs = () => sleep(POLL_INTERVAL_MS);
  const deployment = { client: driver.client, concurrency: 16, exportBucket: 'lake', advanceJobs };
  const createApiInterface = (name: string, client: Client): Interface => ({
    name,
    action: 'callApi',
    deployment,
    measure: ({ callApi }) => measureServer(server, () => callApi(client)),
  });

  async function measureCommand({ command: { args, expectedOutput } }: Required<Actions>): Promise<Usage> {
    const { ms, cpuMs, result } = await measureServer(server, () =>
      runCommand([...args, '--endpoint', url, '--project', PROJECT_ID]),
    );
    const output = result.stdout + result.stderr;
    if (!expectedOutput.test(output))
      throw new Error(`The output of ${args[0]} does not match ${expectedOutput}: ${output.slice(-500)}`);
    return { ms, cpuMs: cpuMs + result.cpuMs, memoryMb: result.peakMb };
  }

  async function measureConsole({ console: { path, operate } }: Required<Actions>): Promise<Usage> {
    await using page = await browser.newPage();
    const session = await page.context().newCDPSession(page);
    await session.send('Performance.enable', { timeDomain: 'threadTicks' });
    const { ms, cpuMs } = await measureServer(server, async () => {
      await page.goto(`${url}/console#/${PROJECT_ID}/${path}`, { waitUntil: 'commit' });
      await operate(page);
    });
    const { metrics } = await session.send('Performance.getMetrics');
    const getMetric = (name: string): number => Number(metrics.find((metric) => metric.name === name)?.value);
    return { ms, cpuMs: cpuMs + 1000 * getMetric('TaskDuration'), memoryMb: getMetric('JSHeapUsedSize') / 1e6 };
  }

  return [
    createApiInterface('gRPC', driver.client),
    createApiInterface('REST', createRestClient(url)),
    { name: 'Command line', action: 'command', deployment, measure: measureCommand },
    { name: 'Console', action: 'console', deployment, measure: measureConsole },
  ];
}

export function createLambdaInterface(stack: LambdaStack): Interface {
  const { client, bucket } = stack;
  return {
    name: 'Lambda handlers',
    action: 'callApi',
    deployment: { client, concurrency: 1, exportBucket: bucket, advanceJobs: (kind) => stack.runNewestJob(kind) },
    async measure({ callApi }) {
      // The preparation ran in this process too, and collecting its garbage would count as the handlers' CPU time.
      globalThis.gc?.();
      const { billedMs, cpuMs } = stack;
      const { memoryMb } = await measureInProcess(() => callApi(client));
      return { ms: stack.billedMs - billedMs, cpuMs: stack.cpuMs - cpuMs, memoryMb };
    },
  };
}
