import { findFirstIndex } from '../../common/collections.ts';
import { invalidArgument } from '../../common/errors.ts';
import type { OffsetRange } from '../../log/backlog.ts';
import type { OffsetRangesByLease } from './cursor-state.ts';
import type { SubscriptionPartition } from './subscription-partition.ts';

/**
 * An ack id has the form `subscriptionUid.epoch.partition.leaseId.offset`. The epoch prevents a late ack from undoing a
 * seek, and the lease id prevents a late extension from renewing a lease that has ended.
 */
export function formatAckIdPrefix({ subscription, partition }: SubscriptionPartition, leaseId: number): string {
  return `${subscription.uid}.${subscription.epoch}.${partition}.${leaseId}.`;
}

/** The ack ids of one lease. `offsets[i]` is the offset in `ackIds[i]`. */
export interface LeaseAckIds {
  /** The common prefix: everything before the offset. */
  readonly prefix: string;
  readonly subscriptionUid: string;
  readonly epoch: number;
  readonly partition: number;
  readonly leaseId: number;
  readonly ackIds: string[];
  readonly offsets: number[];
}

const PREFIX_PATTERN = /^([\w-]{1,32})\.(\d{1,15})\.(\d{1,9})\.(\d{1,15})\.$/;
const MAX_OFFSET_DIGITS = 15;

/** Parses `ackId` from `start` as an integer, or returns NaN. Runs for every message, so it allocates no substring. */
function parseOffset(ackId: string, start: number): number {
  let offset = ackId.length > start && ackId.length <= start + MAX_OFFSET_DIGITS ? 0 : Number.NaN;
  for (let index = start; index < ackId.length && offset >= 0; index++) {
    const digit = ackId.charCodeAt(index) - 0x30;
    offset = digit >= 0 && digit <= 9 ? offset * 10 + digit : Number.NaN;
  }
  return offset;
}

export function createInvalidAckIdError(ackId: string): Error {
  return invalidArgument(`You have passed an invalid ack ID to the service (ack_id=${ackId.slice(0, 200)}).`);
}

/** Returns a group without ack ids, or undefined if `prefix` is malformed. */
function parsePrefix(prefix: string): LeaseAckIds | undefined {
  const [, subscriptionUid, epoch, partition, leaseId] = PREFIX_PATTERN.exec(prefix) ?? [];
  if (!subscriptionUid) return undefined;
  return {
    prefix,
    subscriptionUid,
    epoch: Number(epoch),
    partition: Number(partition),
    leaseId: Number(leaseId),
    ackIds: [],
    offsets: [],
  };
}

/** Groups `ackIds` by lease. Consecutive ids usually share a prefix, which is then parsed only once. */
export function parseAckIds(ackIds: readonly string[]): { leases: LeaseAckIds[]; malformed: string[] } {
  const leases = new Map<string, LeaseAckIds>();
  const malformed: string[] = [];
  let prefix = '';
  let current: LeaseAckIds | undefined;
  for (const ackId of ackIds) {
    if (!current || ackId.slice(0, prefix.length) !== prefix) {
      prefix = ackId.slice(0, ackId.lastIndexOf('.') + 1);
      current = leases.get(prefix) ?? parsePrefix(prefix);
    }
    const offset = parseOffset(ackId, prefix.length);
    if (current && offset >= 0) {
      if (current.ackIds.push(ackId) === 1) leases.set(prefix, current);
      current.offsets.push(offset);
    } else malformed.push(ackId);
  }
  return { leases: [...leases.values()], malformed };
}

/** Returns undefined unless `offsets` are in ascending order. */
function toOffsetRanges(offsets: readonly number[]): OffsetRange[] | undefined {
  const offsetRanges: OffsetRange[] = [];
  let last: { start: number; end: number } | undefined;
  for (const offset of offsets) {
    if (last && offset < last.end - 1) return undefined;
    if (last && offset <= last.end) last.end = offset + 1;
    else {
      last = { start: offset, end: offset + 1 };
      offsetRanges.push(last);
    }
  }
  return offsetRanges;
}

export function toOffsetRangesByLease(leases: readonly LeaseAckIds[]): OffsetRangesByLease {
  const offsetsByLease = new Map<number, OffsetRange[]>();
  for (const { leaseId, offsets } of leases) {
    const offsetRanges = toOffsetRanges(offsets) ?? toOffsetRanges([...Float64Array.from(offsets).sort()]);
    offsetsByLease.set(leaseId, offsetRanges as OffsetRange[]);
  }
  return offsetsByLease;
}

/** Returns the ack ids whose offsets are in the sorted `offsetRanges`. */
export function filterAckIds({ ackIds, offsets }: LeaseAckIds, offsetRanges: readonly OffsetRange[] = []): string[] {
  if (offsetRanges.length === 0) return [];
  return ackIds.filter((_, index) => {
    const offset = offsets[index] as number;
    return (offsetRanges[findFirstIndex(offsetRanges, ({ end }) => end > offset)]?.start ?? Infinity) <= offset;
  });
}
