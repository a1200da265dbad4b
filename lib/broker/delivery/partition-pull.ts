import { minBy, sumBy } from '../../common/collections.ts';
import { hasStatus } from '../../common/errors.ts';
import { findUncoveredParts } from '../../log/backlog.ts';
import { type LogMessage, loadMessages, type PositionedMessage, readKeyRanges } from '../../log/key-ranges.ts';
import { formatMessageIdPrefix } from '../../log/message-ids.ts';
import { getRangeLength } from '../../log/position.ts';
import type { SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { formatAckIdPrefix } from './ack-ids.ts';
import { type PrefetchedCursor, StaleSubscriptionError } from './cursor-command.ts';
import type { CursorState } from './cursor-state.ts';
import { type DeadLetterDependencies, forwardDueDeadLetters } from './dead-letters.ts';
import { type LeaseRequest, type LeaseResult, leaseMessages } from './lease.ts';
import type { LeasePacer } from './lease-pacer.ts';
import type { PendingAckRange } from './pending-ack-ranges.ts';
import { type PredecessorReads, readPredecessorKeyPredicate } from './predecessors.ts';
import type { RateLimiter } from './rate-limiter.ts';
import { getPartitionRef, type SubscriptionPartition } from './subscription-partition.ts';
import { withSubscription } from './subscription-reads.ts';
import { releaseUnsentRanges } from './transitions.ts';

export interface PartitionPullDependencies extends DeadLetterDependencies {
  readonly rateLimiter: RateLimiter;
}

export interface Delivery extends LogMessage {
  /** Equal to `ackIdPrefix + offset`. The two parts are included so that per-message code need not parse it. */
  readonly ackId: string;
  readonly ackIdPrefix: string;
  /** `messageId` is this prefix followed by `offset`, padded with zeros. */
  readonly messageIdPrefix: string;
  readonly offset: number;
  /** The delivery attempt, starting at 1. */
  readonly attempt: number;
  /** When the lease expires, in epoch milliseconds. */
  readonly deadlineMs: number;
}

export interface PartitionPullRequest extends Omit<LeaseRequest, 'isPendingInAncestor'> {
  /** The response has no other message, so the first one is delivered even if it exceeds `maxBytes`. */
  readonly canExceedMaxBytes: boolean;
  readonly estimateEncodedSize: ((message: Uint8Array) => number) | undefined;
  readonly prefetched: PrefetchedCursor | undefined;
  /** No message is expected; see `CommandTiming.isSpeculative`. */
  readonly isSpeculative: boolean;
  readonly predecessorReads: PredecessorReads;
  /** Evaluated just before the cursor write. If it returns false, deliverable messages are reported and not leased. */
  readonly canLease: () => boolean;
  /** Undefined if the pull is not paced. */
  readonly pacer: LeasePacer | undefined;
}

interface DeliveryBatch {
  readonly deliveries: Delivery[];
  readonly byteCount: number;
}

export interface PartitionPullResult extends DeliveryBatch {
  /** An immediate further pull may find messages. */
  readonly hasMore: boolean;
  /** When the next retry, lease expiry or breaker probe is due; Infinity if there is none. */
  readonly nextDueAtMs: number;
  readonly state?: CursorState;
  /** A message is deliverable, but `canLease` returned false. */
  readonly isLeaseSkipped?: boolean;
  /** The result of `LeasePacer.getPacedUntilMs` for `state`. */
  readonly pacedUntilMs?: number | undefined;
}

const createEmptyResult = (): PartitionPullResult => ({
  deliveries: [],
  byteCount: 0,
  hasMore: false,
  nextDueAtMs: Infinity,
});

/**
 * Leases messages from one partition, and then loads their bodies. Loading comes after the cursor write, so that it
 * neither delays other commands nor widens the window for a write conflict.
 */
export async function pullPartition(
  dependencies: PartitionPullDependencies,
  subscriptionPartition: SubscriptionPartition,
  request: PartitionPullRequest,
): Promise<PartitionPullResult> {
  const { cursors, log } = dependencies;
  const cachedUntilMs = request.pacer?.getCachedPacedUntilMs(subscriptionPartition);
  if (cachedUntilMs) return { ...createEmptyResult(), pacedUntilMs: cachedUntilMs };
  const isPendingInAncestor = await readPredecessorKeyPredicate(
    dependencies,
    subscriptionPartition,
    request.predecessorReads,
  );
  if (!isPendingInAncestor) return createEmptyResult();

  const result = await cursors.run(
    subscriptionPartition,
    async (before, context) => {
      const lease: LeaseResult = request.pacer?.getPacedUntilMs(subscriptionPartition, before)
        ? { state: before, leasedRanges: [], hasMore: false }
        : await leaseMessages(log, subscriptionPartition, before, context, { isPendingInAncestor, ...request });
      const isLeaseSkipped = lease.leasedRanges.length > 0 && !request.canLease();
      return {
        state: isLeaseSkipped ? before : lease.state,
        result: { nowMs: context.nowMs, wasSealed: before.isSealed, isLeaseSkipped, ...lease },
      };
    },
    { prefetched: request.prefetched, mustVerify: true, isSpeculative: request.isSpeculative },
  );
  const { state, leasedRanges, hasMore, nowMs, wasSealed, isLeaseSkipped } = result;
  if (isLeaseSkipped) return { deliveries: [], byteCount: 0, hasMore: true, nextDueAtMs: nowMs, isLeaseSkipped };

  const { deliveries, byteCount } =
    leasedRanges.length > 0
      ? await deliverOrRelease(dependencies, subscriptionPartition, result, request)
      : { deliveries: [], byteCount: 0 };
  await forwardDueDeadLetters(dependencies, subscriptionPartition, state, nowMs);
  const timers = [...state.ranges, ...state.pages, ...state.keyPages, { dueAtMs: state.breaker?.nextProbeAtMs ?? 0 }];
  const nextDueAtMs = minBy(timers, ({ dueAtMs }) => (dueAtMs > nowMs ? dueAtMs : Infinity));
  const wasAllReleased = leasedRanges.length > 0 && deliveries.length === 0;
  // Once the seal is reached, the partition's successors may have messages.
  const hasReachedSeal = state.isSealed !== wasSealed;
  const pacedUntilMs = request.pacer?.getPacedUntilMs(subscriptionPartition, state);
  return {
    deliveries,
    byteCount,
    hasMore: hasMore || wasAllReleased || hasReachedSeal,
    nextDueAtMs,
    pacedUntilMs,
    state,
  };
}

/** Loads as many of the leased messages as can be delivered, and releases the rest, also if loading fails. */
async function deliverOrRelease(
  dependencies: PartitionPullDependencies,
  subscriptionPartition: SubscriptionPartition,
  lease: LeaseResult,
  request: PartitionPullRequest,
): Promise<DeliveryBatch> {
  const { leasedRanges } = lease;
  const { log, rateLimiter } = dependencies;
  const { subscription } = subscriptionPartition;
  const ref = getPartitionRef(subscriptionPartition);
  let batch: DeliveryBatch = { deliveries: [], byteCount: 0 };
  let loadError: unknown;
  try {
    const keyRanges = await readKeyRanges(log, ref, leasedRanges, request.maxBytes);
    const { messages, damageError } = await loadMessages(log, ref, keyRanges);
    if (messages.length === 0) loadError = damageError;
    const tokens = await rateLimiter.acquireTokens(subscription, messages.length);
    batch = createDeliveries(subscriptionPartition, leasedRanges, messages, tokens, request);
  } catch (error) {
    // OUT_OF_RANGE: the messages are below the log start, so they left the backlog while this worker was stalled.
    loadError = hasStatus(error, 'OUT_OF_RANGE') ? new StaleSubscriptionError(subscription.name) : error;
  }
  if (batch.deliveries.length < sumBy(leasedRanges, getRangeLength)) {
    await releaseUnsent(dependencies, subscriptionPartition, lease, batch.deliveries.at(-1));
  }
  if (loadError) throw loadError;
  return batch;
}

/** Converts the longest prefix of `messages` that fits in `maxCount` and `request.maxBytes`. */
function createDeliveries(
  subscriptionPartition: SubscriptionPartition,
  leasedRanges: readonly PendingAckRange[],
  messages: readonly PositionedMessage[],
  maxCount: number,
  { maxBytes, canExceedMaxBytes, estimateEncodedSize }: PartitionPullRequest,
): DeliveryBatch {
  const ackIdPrefix = formatAckIdPrefix(subscriptionPartition, (leasedRanges[0] as PendingAckRange).leaseId);
  const messageIdPrefix = formatMessageIdPrefix(getPartitionRef(subscriptionPartition));
  const deliveries: Delivery[] = [];
  let byteCount = 0;
  let rangeIndex = 0;
  for (const { message, messageId, publishTimeUs, offset } of messages) {
    const encodedSize = estimateEncodedSize ? estimateEncodedSize(message) : message.length;
    const isTooLarge = byteCount + encodedSize > maxBytes && (deliveries.length > 0 || !canExceedMaxBytes);
    if (isTooLarge || deliveries.length === maxCount) break;
    while ((leasedRanges[rangeIndex] as PendingAckRange).end <= offset) rangeIndex++;
    const { failureCount, dueAtMs } = leasedRanges[rangeIndex] as PendingAckRange;
    deliveries.push({
      message,
      messageId,
      publishTimeUs,
      ackId: ackIdPrefix + offset,
      ackIdPrefix,
      messageIdPrefix,
      offset,
      attempt: failureCount + 1,
      deadlineMs: dueAtMs,
    });
    byteCount += encodedSize;
  }
  return { deliveries, byteCount };
}

/** Releases the part of `leasedRanges` after `lastDelivery`. Never rejects: on failure the lease expires instead. */
async function releaseUnsent(
  dependencies: PartitionPullDependencies,
  { subscription, partition }: SubscriptionPartition,
  { leasedRanges, retriedRanges = [] }: LeaseResult,
  lastDelivery: Delivery | undefined,
): Promise<void> {
  const { runtime, cursors, messagesAvailable } = dependencies;
  runtime.telemetry.markCoverage('pull.released');
  const sentRange = { start: 0, end: lastDelivery ? lastDelivery.offset + 1 : 0 };
  const unsentRanges = leasedRanges.flatMap((range) => findUncoveredParts(range, [sentRange]));
  // An update during the pull leaves the lease in place, so the release is repeated under the new settings.
  const release = async (current: SubscriptionMetadata): Promise<void> => {
    if (current.uid !== subscription.uid || current.epoch !== subscription.epoch) return;
    await cursors.run({ subscription: current, partition }, (state, context) => ({
      state: releaseUnsentRanges(state, context, unsentRanges, retriedRanges),
      result: undefined,
    }));
  };
  await withSubscription(dependencies, subscription.name, release, subscription).catch((error: unknown) =>
    runtime.telemetry.error('releasing unsent messages', error),
  );
  if (lastDelivery) messagesAvailable.emit(subscription.uid);
}
