import { parseMessageId } from '../../../lib/log/message-ids.ts';
import { PRIVATE_PARTITION } from '../../../lib/log/position.ts';
import type { SentMessage } from '../history.ts';
import type { BacklogTimeline } from './backlog-timeline.ts';
import { matchesFilter } from './backlogs.ts';
import {
  formatTime,
  getRedriveCount,
  type HistoryIndex,
  mayApplyBetween,
  type ReportViolation,
} from './history-index.ts';

const isPublishedBefore = (a: SentMessage, b: SentMessage): boolean =>
  a.call === b.call ? a.index < b.index : a.call.endMs < b.call.startMs;

/**
 * Checks that at each delivery, every earlier message of the ordering key has left the backlog or precedes it in the
 * response.
 */
export function checkOrder(
  historyIndex: HistoryIndex,
  name: string,
  timelines: Map<SentMessage, Map<string, BacklogTimeline>>,
  report: ReportViolation,
): void {
  const subscription = historyIndex.getSubscriptionPlan(name);
  const byKey = Map.groupBy(
    [...timelines.keys()].filter((sent) => matchesFilter(subscription, sent)),
    (sent) => sent.orderingKey,
  );
  for (const pull of historyIndex.history.pulls) {
    if (pull.subscription !== name) continue;
    const earlierInResponse = new Set<SentMessage>();
    for (const { attributes, orderingKey } of pull.deliveries) {
      const sent = historyIndex.sentByTag.get(attributes.tag ?? '');
      if (!sent || orderingKey === '' || getRedriveCount(attributes) > 0) continue;
      earlierInResponse.add(sent);
      for (const earlier of byKey.get(orderingKey) ?? []) {
        const timeline = timelines.get(earlier)?.get(name) as BacklogTimeline;
        if (earlierInResponse.has(earlier) || !isPublishedBefore(earlier, sent)) continue;
        if (timeline.mayBeInState('removed', pull.startMs, pull.endMs)) continue;
        report(
          'messages of an ordering key are delivered in order',
          `${sent.tag} was delivered on ${name} at ${formatTime(pull.endMs)} before ${earlier.tag}: ${timeline}`,
        );
      }
    }
  }
}

/**
 * Whether a pull whose response was lost may have leased the message again, after which an older, in-flight ack removed
 * it.
 */
function mayBeRedeliveredUnobserved(
  historyIndex: HistoryIndex,
  subscription: string,
  messageId: string,
  sinceMs: number,
): boolean {
  const ackCalls = historyIndex.getDeliveries(subscription, messageId).flatMap((delivery) => delivery.ackCalls);
  const acks = ackCalls.filter((ackCall) => ackCall.kind === 'ack' && mayApplyBetween(ackCall, sinceMs, Infinity));
  const unknownPulls = historyIndex.history.pulls.filter(
    (pull) => pull.subscription === subscription && pull.outcome === 'unknown',
  );
  return acks.some((ack) => unknownPulls.some((pull) => pull.startMs < ack.endMs));
}

/**
 * Checks that a redelivery is followed by a redelivery of every later message of its ordering key, even an acknowledged
 * one.
 */
export function checkOrderedRedelivery(historyIndex: HistoryIndex, report: ReportViolation): void {
  const { history } = historyIndex;
  for (const { subscription, deliveries, startMs, endMs } of history.drainedAtMs < Infinity ? history.pulls : []) {
    const hasPolicy = historyIndex.getAttemptLimits(subscription, -Infinity, Infinity).lowest < Infinity;
    if (
      !historyIndex.getSubscriptionPlan(subscription).ordered ||
      hasPolicy ||
      historyIndex.mayHaveRemovedMessages(subscription, startMs, Infinity)
    )
      continue;
    const redeliveryTimesByKey = new Map<string, number>();
    for (const { orderingKey, messageId, attributes } of deliveries) {
      const last = historyIndex.getDeliveries(subscription, messageId).at(-1)?.pull;
      // Redriven copies are ordered among themselves, and not with the topic's messages.
      const key = `${parseMessageId(messageId).partition === PRIVATE_PARTITION} ${orderingKey}`;
      const sinceMs = redeliveryTimesByKey.get(key) ?? -Infinity;
      if (!last || orderingKey === '') continue;
      if (last.endMs < sinceMs && !mayBeRedeliveredUnobserved(historyIndex, subscription, messageId, sinceMs))
        report(
          'messages of an ordering key are delivered in order',
          `${attributes.tag} on ${subscription} was not redelivered after an earlier message of its key was, at ${formatTime(sinceMs)}`,
        );
      if (last.startMs > endMs) redeliveryTimesByKey.set(key, Math.max(sinceMs, last.startMs));
    }
  }
}
