import { type KeyHash, NO_KEY_HASH } from '../../log/key-hash.ts';
import { getRangeLength } from '../../log/position.ts';
import type { PendingAckRange } from './pending-ack-ranges.ts';

/** Ranges that must be redelivered in order: all the ranges of one ordering key, or one range without a key. */
type RetryQueue = [head: PendingAckRange, ...rest: PendingAckRange[]];

/** Returns the queues whose head is due at `nowMs`, earliest first. A key with a leased or exhausted range has none. */
export function findDueRetryQueues(ranges: readonly PendingAckRange[], nowMs: number): RetryQueue[] {
  if (ranges.every(({ phase }) => phase === 'leased')) return [];
  const queuesByKey = new Map<KeyHash, RetryQueue>();
  const dueQueues: RetryQueue[] = [];
  for (const range of ranges) {
    const queue = queuesByKey.get(range.keyHash);
    if (queue) queue.push(range);
    else if (range.keyHash !== NO_KEY_HASH) queuesByKey.set(range.keyHash, [range]);
    else if (range.phase === 'waiting' && range.dueAtMs <= nowMs) dueQueues.push([range]);
  }
  for (const queue of queuesByKey.values()) {
    const isRedeliverable = queue.every(({ phase }) => phase === 'waiting' || phase === 'acked');
    if (isRedeliverable && queue[0].dueAtMs <= nowMs) dueQueues.push(queue);
  }
  return dueQueues.sort((a, b) => a[0].dueAtMs - b[0].dueAtMs);
}

/** Selects a prefix of `queue` for the lease `leaseId`. Maps each of its ranges, in `remainders`, to the unselected part. */
export function selectRetryPrefix(
  queue: RetryQueue,
  { maxMessages, nowMs, leaseId }: { readonly maxMessages: number; readonly nowMs: number; readonly leaseId: number },
  remainders: Map<PendingAckRange, PendingAckRange[]>,
): { selected: PendingAckRange[]; isWholeQueue: boolean } {
  // The rest of a key must be redelivered after its head, so the ack ids of earlier leases no longer acknowledge it.
  const minAckLeaseId = queue[0].keyHash === NO_KEY_HASH ? undefined : leaseId;
  const selected: PendingAckRange[] = [];
  let capacity = maxMessages;
  let isWholeQueue = true;
  for (const range of queue) {
    if (range.dueAtMs > nowMs) capacity = 0;
    const count = Math.min(capacity, getRangeLength(range));
    const end = range.start + count;
    if (count > 0) selected.push({ ...range, end });
    capacity -= count;
    isWholeQueue &&= end === range.end;
    // An `acked` range becomes `waiting` too: every message that follows a redelivered one of its key is redelivered.
    remainders.set(range, end < range.end ? [{ ...range, start: end, phase: 'waiting', minAckLeaseId }] : []);
  }
  return { selected, isWholeQueue };
}
