import { once } from 'node:events';
import { availableParallelism } from 'node:os';
import { Worker } from 'node:worker_threads';
import type { RunResult } from './run.ts';

/**
 * Simulates `runCount` seeds from `firstSeed`, one thread per core. Starts no further seed once `onRun` returns false.
 */
export async function simulateSeeds(
  firstSeed: number,
  runCount: number,
  onRun: (seed: number, run: RunResult) => boolean,
): Promise<void> {
  let nextSeed = firstSeed;
  let endSeed = firstSeed + runCount;

  async function runThread(): Promise<void> {
    // Most of a run's objects live until it ends, so each minor collection during a run copies them.
    const resourceLimits = { maxYoungGenerationSizeMb: 384 };
    const thread = new Worker(new URL('thread.ts', import.meta.url), { execArgv: [], resourceLimits });
    while (nextSeed < endSeed) {
      const seed = nextSeed++;
      thread.postMessage(seed);
      const [run] = await once(thread, 'message').catch((cause) => {
        throw new Error(`Seed ${seed} crashed its worker thread.`, { cause });
      });
      if (!onRun(seed, run)) endSeed = nextSeed;
    }
    await thread.terminate();
  }

  await Promise.all(Array.from({ length: Math.min(runCount, availableParallelism()) }, runThread));
}
