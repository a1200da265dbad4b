/**
 * Repairs a cursor that is inconsistent with its log, its pages or its subscription's metadata. A table restore can
 * take those items from different points in time.
 */

import { LRUCache } from 'lru-cache';
import { mapConcurrently } from '../../common/async.ts';
import { reportRepair } from '../../common/damage-reporting.ts';
import { hasStatus } from '../../common/errors.ts';
import { type Backlog, compareByStart, createBacklogFrom, mergeRanges, subtractRanges } from '../../log/backlog.ts';
import { findDivergence } from '../../log/divergence.ts';
import { DamagedRangeError, ignoreDataLoss } from '../../log/errors.ts';
import type { Log } from '../../log/log.ts';
import { isRetired } from '../../log/log-metadata.ts';
import { createRangeFrom, type LocatedRange, MAX_OFFSET, type Position } from '../../log/position.ts';
import type { MetadataReader } from '../metadata/metadata-reader.ts';
import { isAttached, type SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { assertAttached, confirmDataLoss } from './attachment.ts';
import type { CursorPages } from './cursor-pages.ts';
import { type CursorState, createCursorState } from './cursor-state.ts';
import { addKeys, getKeyPageBounds, loadKeysOverlapping, readRemainingKeys } from './key-pages.ts';
import { removeFromAllKeys } from './keyed-backlog.ts';
import { getMetricLabels } from './policy.ts';
import { getCursorKey, getPartitionRef, type SubscriptionPartition } from './subscription-partition.ts';

export interface CursorRepair {
  readonly state: CursorState;
  /** What was inconsistent and what has been done about it, for the error log. */
  readonly description: string;
}

/** Every process is restarted after a restore, so each compares a cursor with its log only once in each epoch. */
export class CursorRepairer {
  private readonly log: Log;
  private readonly subscriptionReader: MetadataReader<SubscriptionMetadata>;
  private readonly verifiedEpochs = new LRUCache<string, number>({ maxSize: 20_000, sizeCalculation: () => 1 });

  constructor(log: Log, subscriptionReader: MetadataReader<SubscriptionMetadata>) {
    this.log = log;
    this.subscriptionReader = subscriptionReader;
  }

  isVerified(subscriptionPartition: SubscriptionPartition): boolean {
    return this.verifiedEpochs.get(getCursorKey(subscriptionPartition).pk) === subscriptionPartition.subscription.epoch;
  }

  /**
   * Returns the next repair that the `stored` cursor needs, or undefined if it is consistent. `error` is what a command
   * on it threw. The repair must be written on condition that the cursor is still `stored`.
   *
   * Every failed read of a cursor's pages arrives here. If the subscription has been deleted or detached, missing data is
   * not damage, and this throws StaleSubscriptionError.
   */
  async findRepair(
    subscriptionPartition: SubscriptionPartition,
    stored: CursorState | undefined,
    pages: CursorPages,
    error?: unknown,
  ): Promise<CursorRepair | undefined> {
    const { subscription } = subscriptionPartition;
    const repair = await this.selectRepair(subscriptionPartition, stored, pages, error).catch(
      async (cause: unknown) => {
        throw await confirmDataLoss(this.subscriptionReader, subscription, cause);
      },
    );
    if (repair || hasStatus(error, 'DATA_LOSS', 'OUT_OF_RANGE'))
      await assertAttached(this.subscriptionReader, subscription);
    return repair;
  }

  private async selectRepair(
    subscriptionPartition: SubscriptionPartition,
    stored: CursorState | undefined,
    pages: CursorPages,
    error: unknown,
  ): Promise<CursorRepair | undefined> {
    const { epoch } = subscriptionPartition.subscription;
    if (!stored || stored.epoch < epoch)
      return hasStatus(error, 'OUT_OF_RANGE') ? this.restartAtLogStart(subscriptionPartition, stored) : undefined;
    if (stored.epoch > epoch) return this.lowerEpoch(subscriptionPartition, stored);
    const isPageError = hasStatus(error, 'DATA_LOSS') && !(error instanceof DamagedRangeError);
    const repair =
      confirmRedelivery(stored) ??
      (isPageError ? await replaceLostPages(this.log, subscriptionPartition, stored, pages) : undefined) ??
      (await rewindToLog(this.log, subscriptionPartition, stored, pages)) ??
      (await clearLostSeal(this.log, subscriptionPartition, stored));
    if (!repair) this.verifiedEpochs.set(getCursorKey(subscriptionPartition).pk, epoch);
    return repair;
  }

  /**
   * A seek or a create writes no cursor for a retired partition, which therefore reads as wholly undelivered. A worker with
   * older caches still lists that partition and can read its messages. Returns the drained state that the cursor needs
   * instead, or undefined if the partition is not retired. The reads also refresh those caches.
   */
  async findRetiredState(
    subscriptionPartition: SubscriptionPartition,
    stored: CursorState | undefined,
  ): Promise<CursorState | undefined> {
    const { subscription, partition } = subscriptionPartition;
    if (!isRetired(await this.log.metadata.get(subscription.topicUid), partition)) return undefined;
    const { logStart } = await this.log.watermarks.readConsistent(getPartitionRef(subscriptionPartition));
    return logStart.offset > 0 ? createCursorState(subscription.epoch, createBacklogFrom(logStart), stored) : undefined;
  }

  report({ subscription, partition }: SubscriptionPartition, { description }: CursorRepair): void {
    const message = `The cursor of ${subscription.name} on partition ${partition} ${description}.`;
    reportRepair(this.log.runtime.telemetry, message, getMetricLabels(subscription));
  }

  /**
   * Sets `entryTimeUs` on a tail that has moved inside a live entry, which this process has just read and cached.
   * `findDivergence` uses it to detect that a restore has replaced the entry.
   */
  addTailEntryTime(
    subscriptionPartition: SubscriptionPartition,
    state: CursorState,
    previous: CursorState | undefined,
  ): CursorState {
    const { tail } = state.undelivered;
    const previousTail = previous?.epoch === state.epoch ? previous.undelivered.tail : undefined;
    if (tail === previousTail || tail.entryTimeUs !== undefined) return state;
    const entry = this.log.reader.getCachedEntry(getPartitionRef(subscriptionPartition), tail.entryKey);
    const cachedTimeUs = entry && entry.offset < tail.offset ? entry.publishTimeUs : undefined;
    const entryTimeUs =
      (previousTail?.entryKey === tail.entryKey ? previousTail.entryTimeUs : undefined) ?? cachedTimeUs;
    return entryTimeUs === undefined
      ? state
      : { ...state, undelivered: { ...state.undelivered, tail: { ...tail, entryTimeUs } } };
  }

  /** For a cursor that has a seek which the metadata has lost. The backlog stays as that seek left it. */
  private async lowerEpoch(
    { subscription }: SubscriptionPartition,
    stored: CursorState,
  ): Promise<CursorRepair | undefined> {
    const metadata = await this.subscriptionReader.readUnreconciled(subscription.name);
    if (!isAttached(metadata, subscription.uid) || metadata.epoch >= stored.epoch) return undefined;
    const { epoch } = metadata;
    const transfer = stored.transfer && { ...stored.transfer, epoch: stored.transfer.epoch - stored.epoch + epoch };
    return {
      state: { ...stored, epoch, transfer },
      description: `had epoch ${stored.epoch} and now has that of its subscription, ${epoch}`,
    };
  }

  /** For a cursor that lacks the seek or initial backlog which, according to the metadata, it has received. */
  private async restartAtLogStart(
    subscriptionPartition: SubscriptionPartition,
    stored: CursorState | undefined,
  ): Promise<CursorRepair | undefined> {
    const { name, uid, epoch } = subscriptionPartition.subscription;
    const metadata = await this.subscriptionReader.readUnreconciled(name);
    if (!isAttached(metadata, uid) || metadata.epoch !== epoch || metadata.pendingSeek) return undefined;
    const { logStart } = await this.log.watermarks.readConsistent(getPartitionRef(subscriptionPartition));
    if (logStart.offset === 0) return undefined;
    // A retired partition needs no cursor. This read also refreshes the metadata from which the caller listed it.
    if (isRetired(await this.log.metadata.get(metadata.topicUid), subscriptionPartition.partition)) return undefined;
    return {
      state: createCursorState(epoch, createBacklogFrom(logStart), stored),
      description: `had no backlog for epoch ${epoch} and now starts at the oldest retained offset, ${logStart.offset}`,
    };
  }
}

/** Returns the repair that stores the result of `redeliverFrom`, if `stored` is one. */
function confirmRedelivery({ lostFromOffset, ...state }: CursorState): CursorRepair | undefined {
  if (lostFromOffset === undefined) return undefined;
  return {
    state,
    description: `named a missing or damaged delta page or log entry, and redelivers from offset ${lostFromOffset}`,
  };
}

/** Returns a snapshot's `backlog`, rewound if it is ahead of the log. The snapshot itself is not changed. */
export async function rewindSnapshotBacklog(
  log: Log,
  subscriptionPartition: SubscriptionPartition,
  backlog: Backlog,
): Promise<Backlog> {
  const divergence = await findDivergence(log, getPartitionRef(subscriptionPartition), backlog.tail);
  if (!divergence) return backlog;
  reportRepair(
    log.runtime.telemetry,
    `A seek of ${subscriptionPartition.subscription.name} to a snapshot, on partition ${subscriptionPartition.partition}, ${describeRewind(backlog, divergence)}.`,
    getMetricLabels(subscriptionPartition.subscription),
  );
  return truncateBacklog(log, subscriptionPartition, backlog, divergence);
}

const describeRewind = ({ tail }: Backlog, divergence: Position): string =>
  `was ahead of its log at offset ${tail.offset} and has been rewound to offset ${divergence.offset}`;

async function truncateBacklog(
  log: Log,
  subscriptionPartition: SubscriptionPartition,
  backlog: Backlog,
  end: Position,
): Promise<Backlog> {
  const lostRanges = [createRangeFrom(end)];
  const truncated = { ...backlog, ranges: subtractRanges(backlog.ranges, lostRanges), tail: end };
  return (await removeFromAllKeys(log, subscriptionPartition, truncated, lostRanges)).backlog;
}

/** Removes all state for the offsets that the log has lost, so that messages which reuse them are undelivered. */
async function rewindToLog(
  log: Log,
  subscriptionPartition: SubscriptionPartition,
  stored: CursorState,
  pages: CursorPages,
): Promise<CursorRepair | undefined> {
  const divergence = await findDivergence(log, getPartitionRef(subscriptionPartition), stored.undelivered.tail);
  if (!divergence) return undefined;
  // The rewind reads the pages, so a lost one is repaired first.
  const pageRepair = await replaceLostPages(log, subscriptionPartition, stored, pages);
  if (pageRepair) return pageRepair;
  const lostRanges = [createRangeFrom(divergence)];
  const loaded = await loadKeysOverlapping(stored, pages, lostRanges);
  const state: CursorState = {
    ...loaded,
    undelivered: await truncateBacklog(log, subscriptionPartition, loaded.undelivered, divergence),
    scanGeneration: stored.scanGeneration + 1,
    ranges: subtractRanges(loaded.ranges, lostRanges),
    transfer: stored.transfer && { ...stored.transfer, ranges: subtractRanges(stored.transfer.ranges, lostRanges) },
    isSealed: undefined,
  };
  return {
    state: (await pages.filterPages(state, MAX_OFFSET, (ranges) => subtractRanges(ranges, lostRanges))).state,
    description: describeRewind(stored.undelivered, divergence),
  };
}

async function clearLostSeal(
  log: Log,
  subscriptionPartition: SubscriptionPartition,
  stored: CursorState,
): Promise<CursorRepair | undefined> {
  if (!stored.isSealed) return undefined;
  const { entryKey, offset } = stored.undelivered.tail;
  const cached = log.reader.getCachedEntry(getPartitionRef(subscriptionPartition), entryKey);
  const last = cached?.seal ? cached : await log.reader.readLastEntry(getPartitionRef(subscriptionPartition));
  if (last?.seal && last.offset <= offset) return undefined;
  return {
    state: { ...stored, isSealed: undefined },
    description: `had read a seal at offset ${offset} that the log has lost, and now continues from there`,
  };
}

/**
 * Only the offset bounds of a lost page are known. Every message within them for which the cursor has no other state
 * becomes undelivered, including those that had been acknowledged.
 */
async function replaceLostPages(
  log: Log,
  subscriptionPartition: SubscriptionPartition,
  stored: CursorState,
  pages: CursorPages,
): Promise<CursorRepair | undefined> {
  const pageIds = [...stored.pages, ...stored.leaseHistory.pages].map(({ id }) => id);
  const contents = await Promise.all(pageIds.map((id) => pages.read('ranges', id).catch(ignoreDataLoss)));
  // A key page whose index is lost is intact, and is repaired by loading its keys.
  const keyPages = await mapConcurrently(stored.keyPages, async (page) => ({
    page,
    keys: await readRemainingKeys(pages, page).catch(ignoreDataLoss),
    index: await pages.read('keyIndexes', page.indexId).catch(ignoreDataLoss),
  }));
  const lostIds = [
    ...pageIds.filter((_, index) => contents[index] === undefined),
    ...keyPages.flatMap(({ page, keys, index }) => [...(keys ? [] : [page.id]), ...(index ? [] : [page.indexId])]),
  ];
  if (lostIds.length === 0) return undefined;
  const isLost = ({ id }: { readonly id: string }): boolean => lostIds.includes(id);
  const history = stored.leaseHistory;
  const leaseHistory = {
    ...history,
    pages: history.pages.filter((page) => !isLost(page)),
    maxEvictedLeaseId: Math.max(
      history.maxEvictedLeaseId,
      ...history.pages.filter(isLost).map((page) => page.maxLeaseId),
    ),
  };
  const state = addKeys(
    { ...stored, leaseHistory, pages: stored.pages.filter((page) => !isLost(page)), keyPages: [] },
    keyPages.flatMap(({ keys }) => keys ?? []),
  );
  const bounds = [
    ...stored.pages,
    ...stored.keyPages.map((page) => ({ ...page, endOffset: getKeyPageBounds(page).end })),
  ]
    .filter(isLost)
    .map(({ from, endOffset }) => createRangeFrom(from, Math.min(endOffset, stored.undelivered.tail.offset)));
  // A second read could fail, because another worker that has advanced the cursor deletes these pages too.
  const paged = state.pages.flatMap(
    ({ id, consumedRangeCount }) => contents[pageIds.indexOf(id)]?.slice(consumedRangeCount) ?? [],
  );
  const tracked = [...state.ranges, ...paged].sort(compareByStart);
  const untracked: LocatedRange[] = subtractRanges(mergeRanges(bounds), tracked);
  const { backlog } = await removeFromAllKeys(log, subscriptionPartition, state.undelivered, untracked);
  const undelivered = { ...backlog, ranges: mergeRanges([...backlog.ranges, ...untracked]) };
  const offsets = bounds.map(({ start, end }) => `${start} to ${end - 1}`).join(', ');
  return {
    state: { ...state, undelivered, scanGeneration: state.scanGeneration + 1, isSealed: undefined },
    description: `named the missing or damaged pages ${lostIds.join(', ')}${offsets && `, and redelivers offsets ${offsets}`}`,
  };
}
