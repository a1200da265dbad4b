import { parseMessageId } from '../../../lib/log/message-ids.ts';
import type { ClientCall, Delivery, SeekCall, SentMessage } from '../history.ts';
import { EVENTS_TOPIC, getGuaranteedRetentionMs, type SubscriptionPlan } from '../plan.ts';
import { type BacklogState, BacklogTimeline } from './backlog-timeline.ts';
import type { HistoryIndex } from './history-index.ts';
import { getLease } from './lease.ts';

const ALL_STATES: BacklogState[] = ['pending', 'removed'];

export const matchesFilter = (subscription: SubscriptionPlan, sent: SentMessage): boolean =>
  subscription.color === undefined || subscription.color === sent.color;

export const toChangeBounds = (call: ClientCall) => ({
  earliestMs: call.startMs,
  minOrderMs: call.startMs,
  maxOrderMs: call.endMs,
});

function getAckRule(historyIndex: HistoryIndex, delivery: Delivery): string | undefined {
  if (getLease(historyIndex, delivery).confirmedByMs === Infinity)
    return 'a late ack removes a message from the backlog';
  const isOrdered = historyIndex.getSubscriptionPlan(delivery.pull.subscription).ordered && delivery.orderingKey !== '';
  return isOrdered ? "another key's failure does not redeliver an acknowledged message" : undefined;
}

/** Adds the acks and discards of `messageId` on `subscription` to `timeline`. */
export function addAcksAndDiscards(
  historyIndex: HistoryIndex,
  timeline: BacklogTimeline,
  subscription: string,
  messageId: string,
): void {
  const deliveries = historyIndex.getDeliveries(subscription, messageId);
  for (const delivery of deliveries) {
    const { pull } = delivery;
    const acks = delivery.ackCalls.filter(({ kind, outcome }) => kind === 'ack' && outcome !== 'rejected');
    if (acks[0] === undefined) continue;
    const latestMs = getLease(historyIndex, delivery).ackedByMs;
    // An ack that was late, or that followed a failure of its ordering key, may have had no effect. A later delivery
    // proves that, so the ack cannot be the cause of a removal after it.
    const supersedesAcks = (later: Delivery) =>
      acks.every((ack) => ack.endMs < later.pull.startMs) &&
      historyIndex.listSeeks(subscription, pull.startMs, later.pull.endMs).length === 0;
    const revertedByMs = latestMs === Infinity ? deliveries.find(supersedesAcks)?.pull.endMs : undefined;
    timeline.addChange({
      state: 'removed',
      cause: 'acked',
      rule: getAckRule(historyIndex, delivery),
      ...toChangeBounds(pull),
      earliestMs: acks[0].startMs,
      latestMs,
      revertedByMs,
    });
  }
  for (const discard of historyIndex.history.discards) {
    if (discard.subscription !== subscription || !discard.messageIds.includes(messageId)) continue;
    const isCertain =
      discard.outcome === 'ok' && historyIndex.listSeeks(subscription, discard.startMs, discard.endMs).length === 0;
    timeline.addChange({
      state: 'removed',
      cause: 'discarded',
      ...toChangeBounds(discard),
      latestMs: isCertain ? discard.endMs : Infinity,
    });
  }
}

/**
 * Adds a possible expiry to `timeline`, at `sinceMs` (when the message entered the backlog) plus the retention and any
 * pauses.
 */
export function addExpiry(
  historyIndex: HistoryIndex,
  timeline: BacklogTimeline,
  subscription: SubscriptionPlan,
  sinceMs: number,
  maxOrderMs: number,
): void {
  const { skewMs } = historyIndex.plan;
  let earliestMs = sinceMs + subscription.retentionMs - skewMs;
  for (const { subscription: name, pause, resume } of historyIndex.history.pauses) {
    if (name !== subscription.name || pause.endMs > earliestMs) continue;
    earliestMs += Math.max(0, resume.startMs - Math.max(pause.endMs, sinceMs) - skewMs);
  }
  if (earliestMs > historyIndex.history.drainedAtMs) return;
  timeline.addChange({
    state: 'removed',
    cause: 'expired',
    earliestMs,
    latestMs: Infinity,
    minOrderMs: -Infinity,
    maxOrderMs,
  });
}

/** Builds the timeline of `sent` for each subscription of EVENTS_TOPIC, by subscription name. */
export function buildTimelines(
  historyIndex: HistoryIndex,
  sent: SentMessage,
  messageId: string,
): Map<string, BacklogTimeline> {
  const { history, plan } = historyIndex;
  const timelines = new Map<string, BacklogTimeline>();
  for (const [subscription, created] of history.subscriptionCreations) {
    if (subscription.topic !== EVENTS_TOPIC) continue;
    const timeline = new BacklogTimeline();
    timelines.set(subscription.name, timeline);
    if (sent.call.endMs > created.startMs) timeline.addInitialState('pending', 'published');
    if (sent.call.startMs < created.endMs) timeline.addInitialState('removed', 'older than the subscription');
    addExpiry(historyIndex, timeline, subscription, sent.call.startMs, -Infinity);
    addAcksAndDiscards(historyIndex, timeline, subscription.name, messageId);
    for (const { sourceSubscription, tag, redriveCount, publishTimeUs } of historyIndex.deadLetters) {
      if (sourceSubscription !== subscription.name || tag !== sent.tag || redriveCount > 0) continue;
      const maxOrderMs = publishTimeUs / 1000 + plan.skewMs + 1;
      const last = historyIndex
        .getDeliveries(sourceSubscription, messageId)
        .findLast(({ pull }) => pull.endMs < maxOrderMs);
      const hasSeeks = historyIndex.listSeeks(sourceSubscription, -Infinity, Infinity).length > 0;
      const earliestMs = last && !hasSeeks ? last.pull.startMs : sent.call.startMs;
      timeline.addChange({
        state: 'removed',
        cause: 'dead-lettered',
        earliestMs,
        latestMs: Infinity,
        minOrderMs: -Infinity,
        maxOrderMs,
      });
    }
  }
  for (const seek of history.seeks) {
    const timeline = timelines.get(seek.subscription);
    if (!timeline || seek.outcome === 'rejected') continue;
    const outcomes = listSeekOutcomes(historyIndex, seek, sent, messageId, timelines);
    const latestMs = outcomes.length === 1 ? seek.endMs : Infinity;
    if (outcomes.includes('removed'))
      timeline.addChange({ state: 'removed', cause: 'dropped by a seek', ...toChangeBounds(seek), latestMs });
    if (!outcomes.includes('pending')) continue;
    timeline.addChange({ state: 'pending', cause: 'restored by a seek', ...toChangeBounds(seek), latestMs });
    const subscription = historyIndex.getSubscriptionPlan(seek.subscription);
    addExpiry(historyIndex, timeline, subscription, seek.startMs, seek.endMs);
  }
  return timelines;
}

/**
 * Whether `timeUs` may be in the future on the clock of the worker that served `seek`, which then purges the whole
 * backlog.
 */
export function mayPurge(historyIndex: HistoryIndex, seek: SeekCall, timeUs: number): boolean {
  return timeUs / 1000 >= Math.floor(seek.startMs - historyIndex.plan.skewMs / 2);
}

type SeekOutcome = BacklogState | 'unchanged';

/** Whether a publisher or a consumer had seen the message by `timeMs`. */
function wasKnownBefore(historyIndex: HistoryIndex, sent: SentMessage, messageId: string, timeMs: number): boolean {
  return (
    sent.call.endMs <= timeMs ||
    historyIndex.deliveries.some((delivery) => delivery.messageId === messageId && delivery.pull.endMs <= timeMs)
  );
}

function listSeekOutcomes(
  historyIndex: HistoryIndex,
  seek: SeekCall,
  sent: SentMessage,
  messageId: string,
  timelines: Map<string, BacklogTimeline>,
): SeekOutcome[] {
  if (sent.call.startMs > seek.endMs) return ['unchanged'];
  const { skewMs } = historyIndex.plan;
  const observedTimeUs = historyIndex.observationsByTag.get(sent.tag)?.[0]?.publishTimeUs;
  const earliestUs = observedTimeUs ?? (sent.call.startMs - skewMs - 1) * 1000;
  const latestUs = observedTimeUs ?? (sent.call.endMs + skewMs + 1) * 1000;
  const outcomes = new Set<SeekOutcome>();
  if (sent.call.endMs > seek.startMs || latestUs >= (seek.endTimeUs ?? Infinity)) outcomes.add('unchanged');
  if (earliestUs >= (seek.endTimeUs ?? Infinity)) return [...outcomes];
  const { target } = seek;
  if ('snapshot' in target) {
    for (const state of listSnapshotStates(historyIndex, target.snapshot, sent, timelines)) outcomes.add(state);
    return [...outcomes];
  }
  if ('timeUs' in target) {
    if (latestUs >= target.timeUs) outcomes.add('pending');
    // A seek to the message's own publish time never purges it, unless the publish is concurrent and the times coincide.
    const isOwnTime = observedTimeUs === target.timeUs && wasKnownBefore(historyIndex, sent, messageId, seek.startMs);
    if (earliestUs < target.timeUs || (mayPurge(historyIndex, seek, target.timeUs) && !isOwnTime))
      outcomes.add('removed');
  } else {
    const { partition, offset } = parseMessageId(messageId, target.logId);
    const startOffset = target.offsets.find((named) => named.partition === partition)?.offset;
    outcomes.add(startOffset === undefined ? 'unchanged' : offset >= startOffset ? 'pending' : 'removed');
  }
  // A replay may omit only messages beyond the topic's retention, and the seek's response must then report the gap.
  const mayHaveExpired = sent.call.startMs + getGuaranteedRetentionMs(historyIndex.plan) <= seek.endMs;
  if (mayHaveExpired && (seek.outcome === 'unknown' || earliestUs < (seek.oldestRetainedTimeUs ?? 0)))
    outcomes.add('removed');
  return [...outcomes];
}

function listSnapshotStates(
  historyIndex: HistoryIndex,
  name: string,
  sent: SentMessage,
  timelines: Map<string, BacklogTimeline>,
): BacklogState[] {
  const snapshot = historyIndex.history.snapshots.find((candidate) => candidate.name === name);
  const timeline = snapshot && timelines.get(snapshot.subscription);
  if (!snapshot || !timeline) return ALL_STATES;
  if (sent.call.startMs > snapshot.endMs) return ['pending'];
  if (!matchesFilter(historyIndex.getSubscriptionPlan(snapshot.subscription), sent)) return ALL_STATES;
  return ALL_STATES.filter(
    (state) =>
      timeline.mayBeInState(state, snapshot.startMs, snapshot.endMs) ||
      (state === 'pending' && sent.call.endMs > snapshot.startMs),
  );
}
