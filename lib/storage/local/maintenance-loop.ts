import { MIB } from '../../common/bytes.ts';
import type { Runtime } from '../../common/runtime.ts';
import { MINUTE, SECOND } from '../../common/time.ts';
import type { Compactor } from './compactor.ts';
import { JournalCleaner } from './journal-cleaner.ts';
import type { JournalItemStore } from './journal-item-store.ts';

const CHECK_INTERVAL_MS = SECOND;
const CHECKPOINT_INTERVAL_MS = 5 * SECOND;
/** The index is compacted at this interval if rows have been deleted, because its free pages still hold them. */
const SCRUB_INTERVAL_MS = 3 * MINUTE;
/** The index is also compacted when its free pages exceed its live pages by this much. */
const MAX_EXCESS_FREE_BYTES = 8 * MIB;
/** The cooldown after a compaction is a multiple of its duration, which bounds the share of time spent copying. */
const COOLDOWN_FACTOR = 5;
const MIN_COOLDOWN_MS = 5 * SECOND;
const FAILURE_COOLDOWN_MS = 10 * SECOND;

interface Task {
  /** The operation under which a failure is logged. */
  readonly name: string;
  /** Returns the cooldown in milliseconds. */
  run(): Promise<number>;
  dueAtMs: number;
}

/** Runs the checkpoints of `store`, and reclaims its disk space, until `signal` aborts. Writes delay none of it. */
export async function runMaintenanceLoop(
  signal: AbortSignal,
  store: JournalItemStore,
  compactor: Compactor,
  { clock, telemetry }: Pick<Runtime, 'clock' | 'telemetry'>,
): Promise<void> {
  const startMs = clock.getElapsedMs();
  const getUptimeMs = (): number => clock.getElapsedMs() - startMs;
  let lastCheckpointAtMs = 0;
  // The deletions of earlier processes are not recorded, so a scrub is due in any case. It need not delay the start.
  let lastCompaction = { deletedRowCount: -1, startedAtMs: MIN_COOLDOWN_MS - SCRUB_INTERVAL_MS };

  async function checkpointIfNeeded(): Promise<number> {
    if (store.isCheckpointUrgent() || getUptimeMs() - lastCheckpointAtMs >= CHECKPOINT_INTERVAL_MS) {
      lastCheckpointAtMs = getUptimeMs();
      await store.checkpoint();
    }
    return 0;
  }

  async function compactIfNeeded(): Promise<number> {
    const [startedAtMs, { deletedRowCount }] = [getUptimeMs(), store.index];
    const { fileBytes, liveBytes } = await store.index.getUsage();
    const isScrubDue =
      deletedRowCount !== lastCompaction.deletedRowCount &&
      startedAtMs - lastCompaction.startedAtMs >= SCRUB_INTERVAL_MS;
    if (!isScrubDue && fileBytes <= 2 * liveBytes + MAX_EXCESS_FREE_BYTES) return CHECKPOINT_INTERVAL_MS;
    const isCompacted = await store.runBetweenCheckpoints(() => compactor.compact(signal));
    if (isCompacted) lastCompaction = { deletedRowCount, startedAtMs };
    return Math.max(MIN_COOLDOWN_MS, COOLDOWN_FACTOR * (getUptimeMs() - startedAtMs));
  }

  const tasks: Task[] = [
    { name: 'checkpoint', run: checkpointIfNeeded, dueAtMs: 0 },
    ...store.journals.map((journal): Task => {
      const cleaner = new JournalCleaner(store, journal);
      return { name: 'journal-cleanup', run: () => cleaner.clean(getUptimeMs(), signal).then(() => 0), dueAtMs: 0 };
    }),
    { name: 'compaction', run: compactIfNeeded, dueAtMs: 0 },
  ];
  await compactor.discardCopy().catch((error: unknown) => telemetry.error('compaction', error));
  while (!signal.aborted) {
    for (const task of tasks) {
      if (getUptimeMs() < task.dueAtMs) continue;
      const cooldownMs = await task.run().catch((error: unknown) => {
        telemetry.error(task.name, error);
        return FAILURE_COOLDOWN_MS;
      });
      task.dueAtMs = getUptimeMs() + cooldownMs;
    }
    await clock.sleep(CHECK_INTERVAL_MS, signal);
  }
}
