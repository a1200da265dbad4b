import { sumBy } from '../../common/collections.ts';
import type { ResourceEmitter } from '../../common/events.ts';
import { getOrderingKey } from '../../common/message/wire.ts';
import type { KeyedRange } from '../../log/backlog.ts';
import { searchForIntent } from '../../log/dedup-search.ts';
import { type KeyHash, NO_KEY_HASH } from '../../log/key-hash.ts';
import type { MessagePosition, PositionedMessage } from '../../log/key-ranges.ts';
import type { Log } from '../../log/log.ts';
import { parseMessageOffset } from '../../log/message-ids.ts';
import { getRangeLength, type Position, PRIVATE_PARTITION } from '../../log/position.ts';
import type { LinkStore } from '../lookup/link-store.ts';
import type { MetadataStore } from '../metadata/metadata-store.ts';
import { TAKEOVER_DELAY_MS } from '../metadata/metadata-store.ts';
import type { PinStore } from '../metadata/pin-store.ts';
import type { SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import type { PushNotifier } from '../push/notifier.ts';
import type { CommandContext } from './cursor-command.ts';
import { addTotals, type CursorState, type Transfer } from './cursor-state.ts';
import type { CursorStore } from './cursor-store.ts';
import { getMetricLabels } from './policy.ts';
import type { TaskDependencies } from './redrive-tasks.ts';
import { recordMovedMessages } from './redrive-tasks.ts';
import { removeMessages } from './removal.ts';
import { getPartitionRef, type SubscriptionPartition } from './subscription-partition.ts';

export interface TransferDependencies extends TaskDependencies {
  readonly log: Log;
  readonly pins: PinStore;
  readonly links: LinkStore;
  readonly cursors: CursorStore;
  readonly messagesAvailable: ResourceEmitter;
  readonly pushNotifier: PushNotifier;
  readonly subscriptions: MetadataStore<SubscriptionMetadata>;
}

export const MAX_TRANSFER_MESSAGES = 1000;
export const MAX_TRANSFER_BYTES = 2 * 1024 * 1024;

export interface TransferRequest {
  readonly logId: string;
  readonly messages: readonly PositionedMessage[];
  /** Returns the bytes to append to the destination log. */
  readonly convert: (message: PositionedMessage) => Uint8Array;
  /** Whether `ranges` may still be transferred. Evaluated in the cursor command that opens the transfer. */
  readonly isPending: (
    state: CursorState,
    context: CommandContext,
    ranges: readonly KeyedRange[],
  ) => boolean | Promise<boolean>;
  /** Whether the settings still allow the transfer. Evaluated once it is stored; see transfer-revocation.ts. */
  readonly isAllowed?: ((subscription: SubscriptionMetadata) => boolean) | undefined;
  readonly taskId?: string;
  /** The destination's tail that the sender's decision depends on. The messages are appended there or not at all. */
  readonly expectedTail?: Position | undefined;
}

export function toKeyedRanges(messages: readonly MessagePosition[]): KeyedRange[] {
  const ranges: { entryKey: number; start: number; end: number; keyHash: KeyHash }[] = [];
  for (const { entryKey, offset, keyHash } of messages) {
    const last = ranges.at(-1);
    if (last?.end === offset && last.keyHash === keyHash) last.end++;
    else ranges.push({ entryKey, start: offset, end: offset + 1, keyHash });
  }
  return ranges;
}

/**
 * Moves messages from a backlog to another log exactly once, in three steps:
 *
 * 1. The cursor stores a `Transfer` with an append intent.
 * 2. The messages are appended under the intent's token, which the log accepts at most once.
 * 3. The cursor removes the messages and closes the transfer.
 *
 * One call moves only the messages that route to the same partition as the first. Returns those moved: none if the
 * cursor has changed or another transfer is open.
 */
export async function transferMessages(
  dependencies: TransferDependencies,
  subscriptionPartition: SubscriptionPartition,
  request: TransferRequest,
): Promise<readonly PositionedMessage[]> {
  const { log, cursors, pins, runtime } = dependencies;
  const logMetadata = await log.metadata.get(request.logId, runtime.config.topicCacheMs);
  const partition = log.selectPartition(logMetadata, request.messages[0]?.keyHash ?? NO_KEY_HASH);
  const messages = request.messages.filter(
    ({ keyHash }) => keyHash === NO_KEY_HASH || log.selectPartition(logMetadata, keyHash) === partition,
  );
  const ranges = toKeyedRanges(messages);
  await pins.add(request.logId, 'transferSource', subscriptionPartition.subscription);
  const ref = { logId: request.logId, partition };
  const { expectedTail } = request;
  const intent = expectedTail
    ? { ...ref, token: runtime.random.nextToken(), from: expectedTail }
    : await log.createPartitionIntent(ref);
  const transfer = await cursors.run<Transfer | undefined>(subscriptionPartition, async (state, context) => {
    if (state.transfer?.intent.token === intent.token) return { state, result: state.transfer };
    if (state.transfer || !(await request.isPending(state, context, ranges))) return { state, result: undefined };
    const sequence = (state.lastTransferSequence ?? 0) + 1;
    const opened = { intent, ranges, sequence, epoch: state.epoch, startedAtMs: context.nowMs, taskId: request.taskId };
    return { state: { ...state, transfer: opened, lastTransferSequence: sequence }, result: opened };
  });
  if (!transfer) return [];
  if (request.isAllowed) {
    const current = await dependencies.subscriptions.readUnreconciled(subscriptionPartition.subscription.name);
    if (current?.uid === subscriptionPartition.subscription.uid && !request.isAllowed(current)) {
      await resolveTransfer(dependencies, subscriptionPartition, transfer);
      return [];
    }
  }
  const isStored = await commitTransfer(
    dependencies,
    subscriptionPartition,
    transfer,
    messages.map(request.convert),
    expectedTail !== undefined,
  );
  return isStored ? messages : [];
}

/** Resolves a transfer that has been open for `TAKEOVER_DELAY_MS`. Returns false if its sender may still be running. */
export async function takeOverTransfer(
  dependencies: TransferDependencies,
  subscriptionPartition: SubscriptionPartition,
  transfer: Transfer,
): Promise<boolean> {
  if (dependencies.runtime.clock.now() < transfer.startedAtMs + TAKEOVER_DELAY_MS) return false;
  dependencies.runtime.telemetry.markCoverage('transfer.taken-over');
  await resolveTransfer(dependencies, subscriptionPartition, transfer);
  return true;
}

/** Closes an open transfer without its messages: finds its batch in the destination log, or aborts its intent. */
export async function resolveTransfer(
  dependencies: TransferDependencies,
  subscriptionPartition: SubscriptionPartition,
  transfer: Transfer,
): Promise<void> {
  await commitTransfer(dependencies, subscriptionPartition, transfer, []);
}

/**
 * Whether the destination log has the batch of an open transfer, so that only step 3 of `transferMessages` remains. Unlike
 * `resolveTransfer` it writes nothing, so a sender may still append the batch after a result of false.
 */
export async function isTransferStored(log: Log, { intent }: Transfer): Promise<boolean> {
  const tail = await log.reader.readTail(intent);
  const result = await searchForIntent(log, intent, { intent, searchedUpTo: intent.from }, tail.entryKey);
  return result?.outcome === 'stored' && result.end > result.start;
}

/** Steps 2 and 3 of `transferMessages`. Returns whether the destination log has the batch. */
async function commitTransfer(
  dependencies: TransferDependencies,
  subscriptionPartition: SubscriptionPartition,
  transfer: Transfer,
  messages: readonly Uint8Array[],
  isExclusive = false,
): Promise<boolean> {
  const { log, cursors, runtime } = dependencies;
  const isOpen = (state: CursorState): boolean => state.transfer?.intent.token === transfer.intent.token;
  const result = await log.appendOnce({ ...transfer.intent, isExclusive }, messages, messages.map(getOrderingKey));
  if (result.outcome === 'expired') {
    const renewedTransfer = { ...transfer, intent: result.renewedIntent };
    const isRenewed = await cursors.run(subscriptionPartition, (state) =>
      isOpen(state) ? { state: { ...state, transfer: renewedTransfer }, result: true } : { state, result: false },
    );
    // The log has grown past an expired position, so an exclusive append can only be aborted.
    return (
      isRenewed && commitTransfer(dependencies, subscriptionPartition, renewedTransfer, isExclusive ? [] : messages)
    );
  }
  const storedCount = result.outcome === 'stored' ? sumBy(transfer.ranges, getRangeLength) : 0;
  if (result.outcome === 'stored' && transfer.taskId) {
    await recordRepublished(dependencies, subscriptionPartition, transfer, result.messageIds);
    await recordMovedMessages(dependencies, subscriptionPartition, transfer, storedCount);
  }
  const wasClosedByThisCall = await cursors.run(subscriptionPartition, async (state, context) =>
    isOpen(state)
      ? { state: await closeTransfer(state, context, transfer, storedCount), result: true }
      : { state, result: false },
  );
  if (storedCount > 0 && wasClosedByThisCall) {
    const { subscription } = subscriptionPartition;
    runtime.telemetry.count(transfer.taskId ? 'redriven' : 'dead_lettered', storedCount, getMetricLabels(subscription));
    dependencies.messagesAvailable.emit(subscription.uid);
    await dependencies.pushNotifier.notifyAppended(transfer.intent.logId, dependencies.subscriptions);
  }
  return storedCount > 0;
}

/** Links the messages that a redrive has published to a topic to their `copyIds`. A private log has its own index. */
async function recordRepublished(
  { links }: TransferDependencies,
  subscriptionPartition: SubscriptionPartition,
  { intent: { logId, partition }, ranges }: Transfer,
  copyIds: readonly string[],
): Promise<void> {
  if (partition === PRIVATE_PARTITION) return;
  await links.addRepublished(getPartitionRef(subscriptionPartition), ranges, {
    subscriptionUid: subscriptionPartition.subscription.uid,
    logId,
    partition,
    offset: parseMessageOffset(copyIds[0] as string),
  });
}

/** Returns `before` without the transfer and, unless it was aborted (`storedCount` is 0), without its messages. */
async function closeTransfer(
  before: CursorState,
  context: CommandContext,
  transfer: Transfer,
  storedCount: number,
): Promise<CursorState> {
  // After a seek the same offsets are new deliveries that have not failed, so they stay in the backlog.
  const shouldRemove = storedCount > 0 && before.epoch === transfer.epoch;
  const state = shouldRemove ? (await removeMessages(before, context, transfer.ranges)).state : before;
  const closed = { ...state, transfer: undefined, lastError: storedCount > 0 ? undefined : state.lastError };
  return transfer.taskId ? closed : addTotals(closed, { deadLettered: storedCount });
}
