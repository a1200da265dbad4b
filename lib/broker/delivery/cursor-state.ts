import { minBy, sumBy } from '../../common/collections.ts';
import type { OffsetRange } from '../../log/backlog.ts';
import {
  type Backlog,
  createBacklogFrom,
  getLowestPosition,
  type KeyBacklog,
  type KeyedRange,
} from '../../log/backlog.ts';
import type { KeyHash } from '../../log/key-hash.ts';
import type { AppendIntent } from '../../log/position.ts';
import {
  createRangeFrom,
  FIRST_POSITION,
  getRangeLength,
  getRangeStart,
  minPosition,
  type Position,
} from '../../log/position.ts';
import { TAKEOVER_DELAY_MS } from '../metadata/metadata-store.ts';
import type { PauseInterval } from '../metadata/resource-metadata.ts';
import type { PendingAckRange } from './pending-ack-ranges.ts';
import type { DeliveryPolicy } from './policy.ts';

/**
 * The delivery state of one subscription on one partition. Each unacknowledged message is in exactly one of
 * `undelivered`, `ranges` and the pages of `pages` and `keyPages`; a message in none of them has left the backlog.
 *
 * Offset ranges are half-open: `[start, end)`. A list of them is sorted if `0 <= start < end <= next.start`.
 * Invariants, with `tail = undelivered.tail.offset`:
 *
 * - `ranges`, `undelivered.ranges` and each key's `ranges` in `undelivered.byKeyHash` are sorted, with `end <= tail`.
 * - `a.end <= b.start` or `b.end <= a.start`, for `a` in `ranges` and `b` in `undelivered.ranges`.
 * - `key.ranges.length >= 1` and `key.scanGeneration <= scanGeneration`, for `key` in `undelivered.byKeyHash`.
 * - A key in `keyPages` is in no other key page, nor in `ranges` or `undelivered.byKeyHash`.
 * - `fromMs <= toMs` for each of `retentionPauses`, and `retentionPauses.length <= MAX_PAUSES`.
 *
 * test/simulation/checks/cursor-invariants.ts asserts these, and those of `PendingAckRange` and the types below.
 */
export interface CursorState {
  /** The subscription's seek epoch that this state belongs to. */
  readonly epoch: number;
  /**
   * The messages never delivered in this epoch. `tail` is the scan position, `ranges` are unscanned offsets below it
   * (left by a seek or a removal), and `byKeyHash` are the messages deferred because their ordering key was blocked.
   */
  readonly undelivered: Backlog;
  /**
   * Incremented whenever the scan of `undelivered` will skip offsets. A deferred key's last range may be extended only
   * within one generation; otherwise it would cover skipped messages and make them undelivered again.
   */
  readonly scanGeneration: number;
  /** `undelivered.tail` has reached the partition's seal entry, so no further message can arrive. */
  readonly isSealed?: boolean | undefined;
  /** The delivered messages that are still in the backlog, except those spilled to `pages` or `keyPages`. */
  readonly ranges: readonly PendingAckRange[];
  readonly pages: readonly PageRef[];
  readonly keyPages: readonly KeyPageRef[];
  /** Each pull that leases messages takes the next id, starting at 1. A seek does not reset it. */
  readonly lastLeaseId: number;
  readonly leaseHistory: LeaseHistory;
  /** The last write used exactly-once delivery, so a command without it must check that its policy is current. */
  readonly isExactlyOnce?: true | undefined;
  readonly totals: CursorTotals;
  /** The total number of damaged messages that `skipDamaged` has removed. */
  readonly damagedSkipped?: number | undefined;
  /** The `sequence` of the latest transfer, open or closed. */
  readonly lastTransferSequence?: number | undefined;
  /** The number of export files that have advanced this cursor in this epoch. */
  readonly lastExportSequence?: number | undefined;
  /** The open transfer. A cursor has at most one. */
  readonly transfer?: Transfer | undefined;
  readonly breaker?: BreakerState | undefined;
  /** Intervals that don't count towards retention: the breaker was open, or a delayed nack blocked an ordering key. */
  readonly retentionPauses?: readonly PauseInterval[] | undefined;
  /** Why dead letters can't be forwarded. */
  readonly lastError?: string | undefined;
  /** `getWorkDueAtMs` as of the last write. The scheduler enqueues a job for the cursor at this time. */
  readonly dueAtMs?: number | undefined;
  /** Never stored. A delta page or a key hash is lost, so this state is the result of `redeliverFrom` at this offset. */
  readonly lostFromOffset?: number | undefined;
}

/** How many messages have left the backlog, by cause, over all epochs. Invariant: each is `>= 0`. */
export interface CursorTotals {
  readonly acknowledged: number;
  readonly deadLettered: number;
  readonly expired: number;
}

/**
 * Refers to an immutable page of ranges that is sorted by `dueAtMs`. Its first `consumedRangeCount` ranges have been
 * moved back to the cursor; the fields after that one describe the remaining ranges. Invariants:
 *
 * - `consumedRangeCount >= 0`
 * - `1 <= rangeCount <= messageCount <= endOffset - from.offset`
 * - `endOffset <= undelivered.tail.offset`, except in format 1, which decodes it as `MAX_OFFSET`
 */
export interface PageRef {
  readonly id: string;
  readonly phase: 'waiting' | 'exhausted';
  readonly consumedRangeCount: number;
  readonly rangeCount: number;
  readonly messageCount: number;
  /** The earliest `dueAtMs`. */
  readonly dueAtMs: number;
  /** The lowest start position. */
  readonly from: Position;
  /** The highest end offset. */
  readonly endOffset: number;
}

/**
 * Refers to an immutable page of ordering keys in backoff that is sorted by due time; see key-pages.ts. Its first
 * `consumedKeyCount` keys, and those at `loadedIndexes`, have been moved back to the cursor. The fields after those two
 * describe the remaining keys. Invariants:
 *
 * - `0 <= consumedKeyCount < loadedIndexes[0] < loadedIndexes[1] < …`
 * - `1 <= keyCount <= waitingCount <= endOffset - from.offset`
 * - `max(endOffset, deferredEndOffset) <= undelivered.tail.offset`
 */
export interface KeyPageRef {
  readonly id: string;
  /** The page that holds this page's `KeyIndex`. */
  readonly indexId: string;
  readonly consumedKeyCount: number;
  readonly loadedIndexes: readonly number[];
  readonly keyCount: number;
  /** The number of messages in `waiting` ranges. */
  readonly waitingCount: number;
  /** The number of undelivered messages behind these keys. */
  readonly deferredCount: number;
  /** The earliest time at which a key is due. */
  readonly dueAtMs: number;
  /** The lowest start position of a delivered or deferred range. */
  readonly from: Position;
  /** The highest end offset of a delivered range. */
  readonly endOffset: number;
  /** The highest end offset of a deferred range, or 0 if there is none. */
  readonly deferredEndOffset: number;
}

/** The whole delivery state of one ordering key in a key page. */
export interface PagedKey {
  readonly keyHash: KeyHash;
  /** Sorted. The first is `waiting`, and each of the others is `waiting` or `acked`. */
  readonly ranges: readonly PendingAckRange[];
  /** The key's entry in `undelivered.byKeyHash`. */
  readonly deferred: KeyBacklog | undefined;
}

/**
 * Messages that are being moved to another log, as dead letters or by a redrive task. They stay in the backlog until
 * the append is known to be stored. Invariants:
 *
 * - `ranges` is sorted
 * - `1 <= sequence = cursor.lastTransferSequence`
 * - `epoch <= cursor.epoch`
 */
export interface Transfer {
  readonly intent: AppendIntent;
  readonly ranges: readonly KeyedRange[];
  /** Numbers this cursor's transfers, so that a redrive task can count each one exactly once. */
  readonly sequence: number;
  /** The cursor's epoch when the transfer was opened. */
  readonly epoch: number;
  readonly startedAtMs: number;
  /** The redrive task; undefined for dead letters. */
  readonly taskId?: string | undefined;
}

/**
 * The circuit breaker of one partition; see breaker.ts. Invariants:
 *
 * - `consecutiveFailures >= 0`
 * - `0 <= successCount <= MAX_SUCCESS_COUNT`
 * - `poisonCandidates.maxLeaseId <= cursor.lastLeaseId`
 * - `openedAtMs` and `nextProbeAtMs` are both set (the breaker is open) or both undefined
 */
export interface BreakerState {
  /** The failures since the last ack, excluding those of `poisonCandidates`. */
  readonly consecutiveFailures: number;
  /** The acks since the cursor last had no delivered, unacknowledged message. */
  readonly successCount?: number | undefined;
  /**
   * Bounds of the probable poison messages, which were unacknowledged while at least as many others were acknowledged:
   * first deliveries with `leaseId <= maxLeaseId`, and redeliveries with `offset < endOffset`.
   */
  readonly poisonCandidates?: { readonly maxLeaseId: number; readonly endOffset: number } | undefined;
  readonly openedAtMs?: number | undefined;
  readonly nextProbeAtMs?: number | undefined;
  /** The sum of the other partitions' `totals.acknowledged` at the last maintenance run. */
  readonly otherPartitionsAckCount?: number | undefined;
  /** `otherPartitionsAckCount` grew at the last maintenance run, so the consumer is up and the breaker must not open. */
  readonly isSuppressed?: boolean | undefined;
}

/**
 * The leases that ended without an ack; see lease-history.ts. Every failure with `leaseId > maxEvictedLeaseId` is in
 * `failed` or in a page. Invariants:
 *
 * - `0 <= maxEvictedLeaseId <= cursor.lastLeaseId`
 * - `checkpoint.leaseId <= cursor.lastLeaseId`
 */
export interface LeaseHistory {
  readonly failed: readonly FailedLease[];
  readonly pages: readonly FailedLeasePageRef[];
  readonly maxEvictedLeaseId: number;
  /** Every lease up to `leaseId` had ended by `timeMs`, so none of them acknowledged a message later. */
  readonly checkpoint?: { readonly timeMs: number; readonly leaseId: number } | undefined;
}

/** Offsets whose lease ended by a nack, expiry or release. Invariants: `start < end`, `1 <= leaseId <= lastLeaseId`. */
export interface FailedLease extends OffsetRange {
  readonly leaseId: number;
  /** The consumer ended the lease with a nack. */
  readonly isNacked?: boolean;
}

/**
 * Refers to an immutable page of `count` failed leases, with ids from `minLeaseId` to `maxLeaseId`.
 * Invariants: `count >= 1`, `1 <= minLeaseId <= maxLeaseId <= cursor.lastLeaseId`.
 */
export interface FailedLeasePageRef {
  readonly id: string;
  readonly count: number;
  readonly minLeaseId: number;
  readonly maxLeaseId: number;
}

/** A set of ack ids on one partition: sorted offset ranges, by lease id. */
export type OffsetRangesByLease = ReadonlyMap<number, readonly OffsetRange[]>;

export const EMPTY_LEASE_HISTORY: LeaseHistory = { failed: [], pages: [], maxEvictedLeaseId: 0 };
const ZERO_TOTALS: CursorTotals = { acknowledged: 0, deadLettered: 0, expired: 0 };

/**
 * Returns the state at the start of `epoch`. Totals and an open transfer carry over from `before`; attempt counts,
 * leases and backoff do not.
 */
export function createCursorState(
  epoch: number,
  undelivered: Backlog = createBacklogFrom(FIRST_POSITION),
  before?: CursorState,
): CursorState {
  const { lastLeaseId = 0, totals = ZERO_TOTALS, damagedSkipped, lastTransferSequence, transfer } = before ?? {};
  // `undelivered` may be a copy of another cursor's backlog, so start above every generation in it.
  const scanGeneration =
    1 + undelivered.byKeyHash.values().reduce((max, keyBacklog) => Math.max(max, keyBacklog.scanGeneration ?? 0), 0);
  return {
    epoch,
    undelivered,
    scanGeneration,
    ranges: [],
    pages: [],
    keyPages: [],
    lastLeaseId,
    leaseHistory: EMPTY_LEASE_HISTORY,
    totals,
    damagedSkipped,
    lastTransferSequence,
    transfer,
  };
}

export function addTotals(state: CursorState, added: Partial<CursorTotals>): CursorState {
  const { acknowledged, deadLettered, expired } = state.totals;
  return {
    ...state,
    totals: {
      acknowledged: acknowledged + (added.acknowledged ?? 0),
      deadLettered: deadLettered + (added.deadLettered ?? 0),
      expired: expired + (added.expired ?? 0),
    },
  };
}

/** Returns the ids of all pages that `state` references. */
export function getPageIds(state: CursorState | undefined): string[] {
  if (!state) return [];
  const ids = [...state.pages, ...state.leaseHistory.pages].map(({ id }) => id);
  for (const { id, indexId } of state.keyPages) ids.push(id, indexId);
  return ids;
}

/** Returns the lowest log position that the subscription still needs. */
export function getLowestPendingPosition(state: CursorState): Position {
  let lowest = state.ranges.slice(0, 1).map(getRangeStart).reduce(minPosition, getLowestPosition(state.undelivered));
  for (const { from } of [...state.pages, ...state.keyPages]) lowest = minPosition(lowest, from);
  return lowest;
}

/** Whether the backlog is empty and the partition is sealed, so the cursor will never deliver again. */
export function isDrained(state: CursorState): boolean {
  const { isSealed, ranges, pages, keyPages, undelivered } = state;
  return isSealed === true && ranges.length + pages.length + keyPages.length + undelivered.byKeyHash.size === 0;
}

/** Counts the messages that have no attempts left and await dead-lettering. */
export function countExhausted({ ranges, pages }: CursorState): number {
  const pagedCount = sumBy(pages, (page) => (page.phase === 'exhausted' ? page.messageCount : 0));
  return pagedCount + sumBy(ranges, (range) => (range.phase === 'exhausted' ? getRangeLength(range) : 0));
}

/**
 * Returns when a background job must process the cursor, because no pull may come to do it: an open transfer can be
 * taken over, a last attempt expires, or dead letters are due. Undefined if there is no such work.
 */
export function getWorkDueAtMs(state: CursorState, { maxAttempts }: DeliveryPolicy): number | undefined {
  if (state.transfer) return state.transfer.startedAtMs + TAKEOVER_DELAY_MS;
  const isLastAttempt = (range: PendingAckRange): boolean =>
    range.phase === 'leased' && range.failureCount + 1 >= (maxAttempts ?? Infinity);
  const dueItems = [
    ...state.ranges.filter((range) => range.phase === 'exhausted' || isLastAttempt(range)),
    ...state.pages.filter((page) => page.phase === 'exhausted'),
  ];
  return dueItems.length > 0 ? minBy(dueItems, ({ dueAtMs }) => dueAtMs) : undefined;
}

/**
 * Returns the state that replaces a cursor with a lost delta page or lost key hashes. `from` is its lowest pending
 * position. Every message from there on becomes undelivered, and no earlier ack id is known to have succeeded.
 */
export function redeliverFrom(stored: CursorState, from: Position): CursorState {
  const { tail } = stored.undelivered;
  const ranges = from.offset < tail.offset ? [createRangeFrom(from, tail.offset)] : [];
  const state = createCursorState(stored.epoch, { ranges, byKeyHash: new Map(), tail }, stored);
  return {
    ...state,
    leaseHistory: { ...state.leaseHistory, maxEvictedLeaseId: stored.lastLeaseId },
    isExactlyOnce: stored.isExactlyOnce,
    retentionPauses: stored.retentionPauses,
    lostFromOffset: from.offset,
  };
}
