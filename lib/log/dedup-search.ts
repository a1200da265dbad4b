import type { Telemetry } from '../common/runtime.ts';
import type { AppendRequest, AppendResult } from './append-request.ts';
import { type Entry, getBoundaryAfter, getEndOffset } from './entry.ts';
import { createDamagedRangeError, ignoreExpired } from './errors.ts';
import type { PartitionRef } from './position.ts';
import type { LogReader } from './reader.ts';

/** Large enough that the reader's own page limits end each page. */
const SEARCH_PAGE_MESSAGES = 100_000;

interface DedupSearchDependencies {
  readonly runtime: { readonly telemetry: Telemetry };
  readonly reader: LogReader;
}

/**
 * Searches the entries with keys in [request.searchedUpTo.entryKey, tailKey) for the token of `request.intent`. Returns
 * the request's result, or undefined if the batch may be appended at `tailKey`. That put succeeds only if `tailKey` is
 * still the tail, so no entry escapes the search. `searchedUpTo` advances, so a retry reads only the newer entries.
 */
export async function searchForIntent(
  { runtime, reader }: DedupSearchDependencies,
  ref: PartitionRef,
  request: Pick<AppendRequest, 'intent' | 'searchedUpTo'>,
  tailKey: number,
): Promise<AppendResult | undefined> {
  while (request.searchedUpTo && request.searchedUpTo.entryKey < tailKey) {
    const entries = await reader.readEntries(ref, request.searchedUpTo, SEARCH_PAGE_MESSAGES).catch(ignoreExpired);
    // The reader skips expired entries without an error if they had no messages, and one may have held the token.
    if (entries?.[0]?.entryKey !== request.searchedUpTo.entryKey) return { outcome: 'expired' };
    for (const entry of entries) {
      const stored = findStoredBatch(ref, entry, request.intent?.token);
      if (stored) {
        runtime.telemetry.markCoverage('log.once-found');
        return stored;
      }
      if (request.intent?.isExclusive) return { outcome: 'conflict' };
      request.searchedUpTo = getBoundaryAfter(entry);
    }
  }
  return undefined;
}

/** Throws DATA_LOSS if the header of `entry` is unreadable, because it may have held `intentToken`. */
function findStoredBatch(ref: PartitionRef, entry: Entry, intentToken: string | undefined): AppendResult | undefined {
  const { offset, publishTimeUs } = entry;
  if (entry.damagedIndexes === 'all') {
    throw createDamagedRangeError(ref, { start: offset, end: getEndOffset(entry), publishTimeUs });
  }
  const record = entry.dedupRecords?.find(([token]) => token === intentToken);
  if (!record) return undefined;
  const [, index, count] = record;
  return { outcome: 'stored', start: offset + index, end: offset + index + count };
}
