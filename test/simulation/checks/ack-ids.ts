import { MINUTE } from '../../../lib/common/time.ts';
import type { AckCall, Delivery } from '../history.ts';
import { STREAM_RELEASE_MS } from '../workload/consumer.ts';
import {
  describeDelivery,
  formatTime,
  type HistoryIndex,
  mayApplyBetween,
  type ReportViolation,
} from './history-index.ts';
import { getEarliestEndMs, getLease, listEarlierOfKey } from './lease.ts';

const REPEAT_WINDOW_MS = 10 * MINUTE;

const isAckOrExtension = ({ kind }: AckCall): boolean => kind === 'ack' || kind === 'extend';

/** Checks which ack IDs the broker accepts and rejects, and that a closed stream's leases are released. */
export function checkAckIds(historyIndex: HistoryIndex, report: ReportViolation): void {
  for (const delivery of historyIndex.deliveries) {
    if (historyIndex.getSubscriptionPlan(delivery.pull.subscription).push) continue;
    checkTimelyAck(historyIndex, delivery, report);
    checkAcknowledgedId(historyIndex, delivery, report);
    checkSupersededId(historyIndex, delivery, report);
    checkClosedStream(historyIndex, delivery, report);
  }
}

/**
 * Without exactly-once delivery, an earlier delivery's ack ID still acknowledges the message. While that setting changes,
 * another worker may then reject the ID of `delivery`, whose lease that ack has ended.
 */
function mayBeAcknowledgedLate(historyIndex: HistoryIndex, delivery: Delivery, untilMs: number): boolean {
  const { subscription } = delivery.pull;
  const isLateAck = ({ kind, outcome, startMs, endMs }: AckCall): boolean =>
    kind === 'ack' &&
    outcome !== 'rejected' &&
    startMs < untilMs &&
    endMs > delivery.pull.startMs &&
    !historyIndex.hasExactlyOnce(subscription, startMs, endMs);
  return historyIndex
    .getDeliveries(subscription, delivery.messageId)
    .some((other) => other !== delivery && other.ackCalls.some(isLateAck));
}

function checkTimelyAck(historyIndex: HistoryIndex, delivery: Delivery, report: ReportViolation): void {
  const { pull, deadlineMs, ackCalls } = delivery;
  const [first, second] = ackCalls;
  if (!first || !isAckOrExtension(first) || first.outcome !== 'rejected') return;
  // An extension that shortens the lease can be rejected if it is retried after its own deadline.
  const leaseEndMs = Math.min(deadlineMs - historyIndex.plan.skewMs, getEarliestEndMs(historyIndex, delivery, first));
  if (first.endMs >= Math.min(leaseEndMs, second?.startMs ?? Infinity)) return;
  if (mayBeAcknowledgedLate(historyIndex, delivery, first.endMs)) return;
  if (!historyIndex.mayHaveRemovedMessages(pull.subscription, pull.startMs, first.endMs))
    report(
      'an ack within the lease is accepted',
      `${describeDelivery(delivery)} was rejected at ${formatTime(first.endMs)}`,
    );
}

/** With exactly-once delivery, the ack ID that acknowledged a message stays valid for acks and extensions. */
function checkAcknowledgedId(historyIndex: HistoryIndex, delivery: Delivery, report: ReportViolation): void {
  const { subscription, startMs } = delivery.pull;
  const ack = delivery.ackCalls.find(({ kind, outcome }) => kind === 'ack' && outcome === 'ok');
  if (!ack) return;
  // An earlier attempt without a response may be the one that took effect.
  const ackStartMs = (delivery.ackCalls.find(({ kind }) => kind === 'ack') as AckCall).startMs;
  for (const ackCall of delivery.ackCalls) {
    if (!isAckOrExtension(ackCall) || ackCall.outcome !== 'rejected') continue;
    const endMs = Math.max(ackCall.endMs, ack.endMs);
    if (endMs > ackStartMs + REPEAT_WINDOW_MS - historyIndex.plan.skewMs) continue;
    if (
      !historyIndex.hasExactlyOnce(subscription, startMs, endMs) ||
      historyIndex.listSeeks(subscription, startMs, endMs).length > 0
    )
      continue;
    // A detach deletes the subscription's state, even during a call that has already started.
    if ((historyIndex.history.detaches.get(subscription)?.startMs ?? Infinity) < endMs) continue;
    report(
      ackCall.kind === 'ack' ? 'a repeated ack succeeds' : 'an extension with the ack ID that acknowledged succeeds',
      `${describeDelivery(delivery)} was acknowledged at ${formatTime(ack.endMs)}, and rejected at ${formatTime(ackCall.endMs)}`,
    );
  }
}

/** With exactly-once delivery, an ack ID is invalid once the message has been delivered again. */
function checkSupersededId(historyIndex: HistoryIndex, delivery: Delivery, report: ReportViolation): void {
  const { pull, messageId, ackCalls } = delivery;
  const redelivery = historyIndex
    .getDeliveries(pull.subscription, messageId)
    .find((other) => other.pull.startMs > pull.endMs);
  if (!redelivery) return;
  const accepted = ackCalls.find(
    (ackCall) => isAckOrExtension(ackCall) && ackCall.outcome === 'ok' && ackCall.startMs > redelivery.pull.endMs,
  );
  if (accepted && historyIndex.hasExactlyOnce(pull.subscription, pull.startMs, accepted.endMs)) {
    report(
      'the ack ID of a superseded lease fails',
      `${describeDelivery(delivery)}, redelivered at ${formatTime(redelivery.pull.endMs)}, accepted its old ack ID at ${formatTime(accepted.endMs)}`,
    );
  }
}

/** A pull that starts 10 seconds after a stream closed must not be empty while a message of that stream is pending. */
function checkClosedStream(historyIndex: HistoryIndex, delivery: Delivery, report: ReportViolation): void {
  const { pull, messageId } = delivery;
  const { subscription } = pull;
  const { closedBy } = getLease(historyIndex, delivery);
  const { breaker, messagesPerSecond } = historyIndex.getSubscriptionPlan(subscription);
  if (!closedBy || breaker || messagesPerSecond || listEarlierOfKey(historyIndex, delivery).length > 0) return;
  // The ordering key stays blocked while a consumer holds the lease of one of its later messages.
  const later = pull.deliveries.filter((other) => listEarlierOfKey(historyIndex, other).includes(delivery));
  if (later.some((other) => !getLease(historyIndex, other).closedBy)) return;
  const next = historyIndex
    .getDeliveries(subscription, messageId)
    .filter((other) => other !== delivery && other.pull.endMs > pull.startMs);
  if (next.length === 0) return;
  const redeliveryStartMs = Math.min(...next.map((other) => other.pull.startMs));
  const { skewMs } = historyIndex.plan;
  const emptyPull = historyIndex.history.pulls.find(
    (other) =>
      other.closedStream === pull &&
      other.outcome === 'ok' &&
      other.deliveries.length === 0 &&
      other.startMs > closedBy.endMs + STREAM_RELEASE_MS + skewMs &&
      other.endMs < redeliveryStartMs,
  );
  if (!emptyPull || historyIndex.mayBePaused(subscription, emptyPull.startMs, emptyPull.endMs)) return;
  if (historyIndex.listSeeks(subscription, pull.startMs, next[0]?.pull.endMs ?? Infinity).length > 0) return;
  if (
    historyIndex.listLossyPulls(subscription).some((other) => mayApplyBetween(other, closedBy.startMs, emptyPull.endMs))
  )
    return;
  report(
    "a closed stream's messages return within 10 seconds",
    `${describeDelivery(delivery)}: closed at ${formatTime(closedBy.endMs)}, and a pull at ${formatTime(emptyPull.startMs)} returned nothing`,
  );
}
