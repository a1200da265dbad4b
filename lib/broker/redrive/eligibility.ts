/**
 * Decides which dead letters may be redriven to a subscription without duplicating a message.
 *
 * - An _original_ is a message as it was published. A _dead letter_ is what its failure appended to a dead-letter topic.
 * - The _source_ is the subscription being redriven, which holds dead letters. The _destination_ receives their _copies_,
 *   in its private log. A dead letter has _returned_ once a copy made from it is in that log.
 * - The original and each of its copies are _instances_ of one message. An instance is _pending_ while the destination
 *   may still deliver it, so not once its dead letter is stored, even if the open transfer keeps it in the cursor.
 * - A subscription's _epoch_ rises with each seek. A dead letter is _superseded_ if a later seek of the destination put
 *   an instance of its message back into the backlog.
 *
 * A redrive first reads the tail of the destination's private log, and then the destination's metadata, cursors, seek
 * history and copy index. It appends exclusively: the batch commits directly after that tail or never. The verdicts still
 * hold at the commit, however long the worker stalled, because only two events can invalidate them, and both move the tail:
 *
 * - Another copy. Of two redrives that read the same tail, one commits and the other decides again. A copy's metadata
 *   names its dead letter, so the append itself records the return, and no crash can separate the two.
 * - A seek. After it commits, it appends a fence (`installSeek`). A redrive that saw the old epoch read its tail before
 *   that commit, so its batch commits before the fence or never. The seek then drops the copies below the fence whose
 *   originals it restores, as if the redrive had come first. A redrive that sees the new epoch has waited, in
 *   `subscriptions.find`, until the seek was installed.
 *
 * Nothing else makes an instance pending: between seeks, existing messages only leave a cursor.
 */

import { mapConcurrently } from '../../common/async.ts';
import type { DeadLetterOrigin, EpochsByUid } from '../../common/message/broker-metadata.ts';
import { getCoveringRanges, intersectRanges, intersectWithBacklog, type OffsetRange } from '../../log/backlog.ts';
import { readKeyRangesAtOffsets } from '../../log/backlog-scan.ts';
import { ignoreDataLoss, retryOnExpiry } from '../../log/errors.ts';
import type { Log } from '../../log/log.ts';
import { isRetired } from '../../log/log-metadata.ts';
import type { Position } from '../../log/position.ts';
import { createOffsetsQuery, readCursorBacklog } from '../delivery/cursor-backlog.ts';
import type { CursorState } from '../delivery/cursor-state.ts';
import type { CursorStore } from '../delivery/cursor-store.ts';
import { getPartitionRef, type SubscriptionPartition } from '../delivery/subscription-partition.ts';
import { isTransferStored } from '../delivery/transfer.ts';
import type { MetadataStore } from '../metadata/metadata-store.ts';
import type { PinStore } from '../metadata/pin-store.ts';
import { isAttached, type SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { type CopyIndex, findCopies, type IndexedCopy } from './copy-index.ts';
import type { CopyIndexStore } from './copy-index-store.ts';
import { formatMessageRef, getSortedOffsets, type MessageRef } from './message-ref.ts';
import { getPrivateLogRef } from './private-log.ts';
import { getUnrecordedSeekAtMs, type SeekHistory, type SeekHistoryStore, wasRestored } from './seek-history.ts';

export interface EligibilityDependencies {
  readonly log: Log;
  readonly pins: PinStore;
  readonly cursors: CursorStore;
  readonly copyIndexes: CopyIndexStore;
  readonly seekHistories: SeekHistoryStore;
  readonly subscriptions: MetadataStore<SubscriptionMetadata>;
}

/** A message in the source's backlog that a task has selected. */
export interface Candidate {
  readonly deadLetter: MessageRef;
  /** Equals `deadLetter` if there is no `origin`. */
  readonly original: MessageRef;
  /** Where the message failed; undefined if it was published straight to the dead-letter topic. */
  readonly origin: DeadLetterOrigin | undefined;
  /** How often the message has been redriven before. */
  readonly redriveCount: number;
  /** Of the message in the source's backlog, not of the original. */
  readonly publishTimeUs: number;
}

export type Verdict = 'eligible' | 'alreadyReturned' | 'superseded' | 'pending';

export interface EligibilityRequest {
  readonly source: SubscriptionMetadata;
  /** Only its identity is used. Its metadata must be read after the tail. */
  readonly destination: Pick<SubscriptionMetadata, 'name' | 'uid'>;
  readonly candidates: readonly Candidate[];
  readonly includeSuperseded: boolean;
}

export interface Eligibility {
  /** The verdicts hold for an append directly after this position of the private log, and for no other. */
  readonly tail: Position;
  /** In the order of the candidates. */
  readonly verdicts: readonly Verdict[];
  /** To store in each copy's `sourceDeadLetter`, for `isCopyOfDeadLetter`. */
  readonly epochs: EpochsByUid;
}

/** A candidate, with what the destination's copy index holds about its message. */
interface IndexedCandidate {
  readonly candidate: Candidate;
  /** `formatMessageRef(candidate.original)` */
  readonly originalKey: string;
  /** Every copy of the original in the destination's private log. */
  readonly copies: readonly IndexedCopy[];
  /** The instances that make the candidate ineligible while one of them is pending. */
  readonly instances: readonly MessageRef[];
}

/** Returns undefined if the destination is deleted or detached. */
export async function checkEligibility(
  dependencies: EligibilityDependencies,
  { source, destination: { name, uid }, candidates, includeSuperseded }: EligibilityRequest,
): Promise<Eligibility | undefined> {
  const { log, subscriptions, copyIndexes, seekHistories } = dependencies;
  const { entryKey, offset } = await log.reader.readTail(getPrivateLogRef(uid));
  const tail = { entryKey, offset };
  const destination = await subscriptions.find(name);
  if (!isAttached(destination, uid)) return undefined;
  const [copyIndex, seekHistory, epochs] = await Promise.all([
    copyIndexes.load(destination, tail),
    seekHistories.get(destination),
    readEpochs(dependencies, source),
  ]);
  const indexed = lookUpCandidates(copyIndex, destination, candidates);
  const allInstances = indexed.flatMap(({ instances }) => instances);
  const pendingKeys = await findPendingInstances(dependencies, destination, allInstances);

  // An eligible candidate's copy will be pending too, so a later candidate with the same original must not move.
  const eligibleOriginalKeys = new Set<string>();
  const verdicts = indexed.map(({ candidate, originalKey, copies, instances }): Verdict => {
    if (copies.some((copy) => isCopyOfDeadLetter(copy, candidate, source))) return 'alreadyReturned';
    const isPending =
      eligibleOriginalKeys.has(originalKey) || instances.some((ref) => pendingKeys.has(formatMessageRef(ref)));
    if (isSuperseded(seekHistory, destination, candidate) && (isPending || !includeSuperseded)) return 'superseded';
    if (isPending) return 'pending';
    eligibleOriginalKeys.add(originalKey);
    return 'eligible';
  });
  return { tail, verdicts, epochs };
}

/**
 * The current epochs of all the dead-letter topic's subscriptions, because any of them may later redrive the same dead
 * letter. It omits those still at epoch 1, which have had no seek.
 */
async function readEpochs(
  { pins, subscriptions }: EligibilityDependencies,
  source: SubscriptionMetadata,
): Promise<EpochsByUid> {
  const subscriptionPins = await Array.fromAsync(pins.list(source.topicUid, 'subscription'));
  const topicSubscriptions = await mapConcurrently(subscriptionPins, ({ name, uid }) =>
    uid === source.uid ? Promise.resolve(source) : subscriptions.readUnreconciled(name),
  );
  return Object.fromEntries(
    topicSubscriptions.flatMap((metadata) => (metadata && metadata.epoch > 1 ? [[metadata.uid, metadata.epoch]] : [])),
  );
}

function lookUpCandidates(
  copyIndex: CopyIndex,
  destination: SubscriptionMetadata,
  candidates: readonly Candidate[],
): IndexedCandidate[] {
  const originals = candidates.map(({ original }) => original);
  const copiesByOriginalKey = Map.groupBy(findCopies(copyIndex, originals), (copy) =>
    formatMessageRef({ ...copy.source.original, offset: copy.originalOffset }),
  );
  return candidates.map((candidate) => {
    const originalKey = formatMessageRef(candidate.original);
    const copies = copiesByOriginalKey.get(originalKey) ?? [];
    return { candidate, originalKey, copies, instances: listOtherInstances(destination, candidate, copies) };
  });
}

/**
 * The instances of the candidate's message on `destination`, except the one whose failure in the current epoch produced
 * this dead letter. That one is known not to be pending, so a first redrive of a message reads no cursor.
 */
function listOtherInstances(
  destination: SubscriptionMetadata,
  { origin, original }: Candidate,
  copies: readonly IndexedCopy[],
): MessageRef[] {
  const hasFailedInEpoch = origin?.subscriptionUid === destination.uid && origin.epoch === destination.epoch;
  const otherCopies = copies
    .filter(({ offset }) => !(hasFailedInEpoch && offset === origin.copyOffset))
    .map(({ offset }) => ({ ...getPrivateLogRef(destination.uid), offset }));
  const hasOriginalFailed = hasFailedInEpoch && origin.copyOffset === undefined;
  return original.logId === destination.topicUid && !hasOriginalFailed ? [original, ...otherCopies] : otherCopies;
}

/**
 * Whether `copy` was made from the candidate's dead letter, with no seek of `source` since. A seek of the source is an
 * explicit request to process its dead letters again.
 */
function isCopyOfDeadLetter(copy: IndexedCopy, candidate: Candidate, source: SubscriptionMetadata): boolean {
  const { deadLetter, format1 } = copy.source;
  if (deadLetter) {
    const isSameDeadLetter =
      formatMessageRef({ ...deadLetter, offset: copy.deadLetterOffset }) === formatMessageRef(candidate.deadLetter);
    return isSameDeadLetter && source.epoch <= (deadLetter.epochs[source.uid] ?? 1);
  }
  // A format 1 copy names no dead letter. It is attributed to every older format 1 dead letter (one without
  // `origin.epoch`) that has the same original and the preceding redrive count.
  if (!format1 || candidate.origin?.epoch !== undefined) return false;
  const lastSeekAtUs = source.epoch > 1 ? (source.lastSeekAtMs ?? 0) * 1000 : 0;
  return (
    format1.redriveCount === candidate.redriveCount + 1 &&
    format1.copiedAtUs >= Math.max(candidate.publishTimeUs, lastSeekAtUs)
  );
}

/**
 * `origin.epoch` orders a dead letter against the seeks of the subscription where it failed. For any other destination,
 * and for a format 1 dead letter, no such order exists, so every recorded seek counts as later.
 */
function isSuperseded(seekHistory: SeekHistory, destination: SubscriptionMetadata, candidate: Candidate): boolean {
  const { origin, original, publishTimeUs } = candidate;
  const hasFailedOnDestination = origin?.subscriptionUid === destination.uid;
  const failureEpoch = hasFailedOnDestination ? origin.epoch : undefined;
  if (wasRestored(seekHistory, original, failureEpoch ?? 0)) return true;
  // Format 1 did not record what a seek restored, so such a seek supersedes every older format 1 dead letter.
  return (
    hasFailedOnDestination && failureEpoch === undefined && getUnrecordedSeekAtMs(destination) * 1000 >= publishTimeUs
  );
}

/** The `formatMessageRef` of each of `instances` that is pending on `subscription`. */
async function findPendingInstances(
  dependencies: EligibilityDependencies,
  subscription: SubscriptionMetadata,
  instances: readonly MessageRef[],
): Promise<Set<string>> {
  const byPartition = Map.groupBy(instances, ({ partition }) => partition);
  const pendingKeys = await mapConcurrently(byPartition, async ([partition, refs]) => {
    const subscriptionPartition = { subscription, partition };
    const pendingOffsets = await findPendingOffsets(dependencies, subscriptionPartition, getSortedOffsets(refs));
    // A retired partition has no backlog, but it may have no cursor either, which reads as wholly undelivered.
    if (pendingOffsets.length > 0 && isRetired(await dependencies.log.metadata.get(subscription.topicUid), partition))
      return [];
    return pendingOffsets.map((offset) => formatMessageRef({ ...getPartitionRef(subscriptionPartition), offset }));
  });
  return new Set(pendingKeys.flat());
}

async function findPendingOffsets(
  { cursors, log }: EligibilityDependencies,
  subscriptionPartition: SubscriptionPartition,
  sortedOffsets: readonly number[],
): Promise<number[]> {
  // A range in the phase 'acked' follows an unacknowledged message of its ordering key, and is redelivered if that fails.
  const query = { ...createOffsetsQuery(sortedOffsets), includesAcked: true };
  const { state, backlog } = await cursors.readWithPages(subscriptionPartition, async (state, pages) => ({
    state,
    backlog: await readCursorBacklog(state, pages, query),
  }));
  const coveringRanges = getCoveringRanges(backlog);
  const backlogOffsets = sortedOffsets.filter((offset) => includesOffset(coveringRanges, offset));
  const coveredOffsets = await excludeDeadLettered(log, state, backlogOffsets);
  if (backlog.byKeyHash.size === 0) return coveredOffsets;
  // A range of `byKeyHash` includes only the messages of one ordering key, and only entry headers tell a message's key.
  const ref = getPartitionRef(subscriptionPartition);
  const keyRanges = await retryOnExpiry(() => readKeyRangesAtOffsets(log, ref, coveredOffsets));
  return keyRanges.flatMap((range) => intersectWithBacklog(backlog, range)).map(({ start }) => start);
}

const includesOffset = (ranges: readonly OffsetRange[], offset: number): boolean =>
  intersectRanges({ start: offset, end: offset + 1 }, ranges).length > 0;

/** Returns `offsets` without those whose dead letters the cursor's open transfer has stored. Closing it removes them. */
async function excludeDeadLettered(log: Log, { transfer, epoch }: CursorState, offsets: number[]): Promise<number[]> {
  // The messages of a redrive's transfer remain deliverable until it closes, and a seek restores those of any transfer.
  if (!transfer || transfer.taskId || transfer.epoch !== epoch) return offsets;
  const otherOffsets = offsets.filter((offset) => !includesOffset(transfer.ranges, offset));
  if (otherOffsets.length === offsets.length) return offsets;
  return (await isTransferStored(log, transfer).catch(ignoreDataLoss)) ? otherOffsets : offsets;
}
