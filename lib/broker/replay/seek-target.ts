import { mapConcurrently } from '../../common/async.ts';
import { failedPrecondition, invalidArgument } from '../../common/errors.ts';
import type { Runtime } from '../../common/runtime.ts';
import {
  type Backlog,
  createBacklogFrom,
  createBacklogFromRanges,
  decodeBacklog,
  getLowestPosition,
  trimBacklog,
} from '../../log/backlog.ts';
import { scanBacklog } from '../../log/backlog-scan.ts';
import { ignoreDataLoss } from '../../log/errors.ts';
import type { KeyHash } from '../../log/key-hash.ts';
import type { Log } from '../../log/log.ts';
import { isRetired } from '../../log/log-metadata.ts';
import {
  createRangeFrom,
  FIRST_POSITION,
  getRangeLength,
  type LocatedRange,
  type Position,
  PRIVATE_PARTITION,
} from '../../log/position.ts';
import type { PartitionWatermarks } from '../../log/watermarks.ts';
import { rewindSnapshotBacklog } from '../delivery/cursor-repairs.ts';
import type { CursorStore } from '../delivery/cursor-store.ts';
import {
  getMatcher,
  getPartitionRef,
  type PartitionBacklog,
  type SubscriptionPartition,
} from '../delivery/subscription-partition.ts';
import { listSubscriptionPartitions } from '../delivery/subscription-reads.ts';
import type { MetadataStore } from '../metadata/metadata-store.ts';
import type { SnapshotMetadata, SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { readRetainedSinceUs } from './publish-time.ts';
import { isPrivateTarget, planImport, type SnapshotImport, selectOwnCopies } from './seek-copies.ts';

export interface SeekTargetDependencies {
  readonly runtime: Runtime;
  readonly log: Log;
  readonly cursors: CursorStore;
  readonly snapshots: MetadataStore<SnapshotMetadata>;
}

interface PartitionOffset {
  readonly partition: number;
  readonly offset: number;
}

export type SeekTarget =
  { readonly timeUs: number } | { readonly snapshot: string } | { readonly offsets: readonly PartitionOffset[] };

export interface ResolvedSeek {
  /** The backlog that each partition has after the seek. */
  readonly targets: readonly PartitionBacklog[];
  /** The redriven copies that the seek takes from another subscription's snapshot. */
  readonly imported: SnapshotImport | undefined;
  /** Set if part of the target has expired: the publish time from which every message is retained. */
  readonly oldestRetainedTimeUs: number | undefined;
}

interface RequestedBacklogs {
  /** In the order of the subscription's partitions. They may begin below the log start. */
  readonly backlogs: readonly Backlog[];
  readonly snapshot?: SnapshotMetadata;
}

/** Converts `target` to offsets, once, so that every partition and every worker applies the same seek. */
export async function resolveSeek(
  dependencies: SeekTargetDependencies,
  subscription: SubscriptionMetadata,
  target: SeekTarget,
  endTimeUs: number | undefined,
): Promise<ResolvedSeek> {
  const { log, cursors } = dependencies;
  const partitions = await listSubscriptionPartitions(dependencies, subscription);
  // After a table restore, a cursor may already have the next epoch, and would then ignore this seek.
  await mapConcurrently(partitions, (subscriptionPartition) => cursors.verify(subscriptionPartition));
  const { backlogs, snapshot } = await resolveTarget(dependencies, subscription, partitions, target);
  // A time resolves to the log start if its messages have expired, so only a later read is sure to show that expiry.
  const watermarks = await mapConcurrently(partitions.map(getPartitionRef), (ref) =>
    log.watermarks.readConsistent(ref),
  );
  const isForeignSnapshot = snapshot !== undefined && snapshot.sourceUid !== subscription.uid;

  const retainedSinceTimesUs = await listRetiredEndTimesUs(log, subscription, target);
  const targets = await mapConcurrently(partitions.entries(), async ([index, subscriptionPartition]) => {
    const { logStart } = watermarks[index] as PartitionWatermarks;
    const requested = backlogs[index] as Backlog;
    const isTruncated = startsBeforeLogStart(target, requested, logStart);
    if (isTruncated)
      retainedSinceTimesUs.push(
        await readRetainedSinceUs(dependencies, getPartitionRef(subscriptionPartition), logStart),
      );
    let backlog = trimBacklog(requested, logStart);
    // A key's message count is stale once its ranges are trimmed, and in a snapshot it reflects the source's filter.
    if (isTruncated || isForeignSnapshot) backlog = await recountKeys(log, subscriptionPartition, backlog);
    if (endTimeUs !== undefined && includesPartition(target, subscriptionPartition.partition))
      backlog = await applyEndTime(dependencies, subscriptionPartition, backlog, endTimeUs);
    return { subscriptionPartition, backlog };
  });

  const privateTarget = targets.find(isPrivateTarget);
  const ownCopies =
    privateTarget &&
    (await selectOwnCopies(
      log,
      privateTarget,
      targets,
      await cursors.readBacklog(privateTarget.subscriptionPartition),
    ));
  return {
    targets: targets.map((other) =>
      ownCopies && other === privateTarget ? { ...other, backlog: ownCopies.backlog } : other,
    ),
    imported:
      snapshot &&
      (await planImport(log, snapshot, { subscription, targets, ownOriginalKeys: ownCopies?.originalKeys, endTimeUs })),
    oldestRetainedTimeUs: retainedSinceTimesUs.length > 0 ? Math.max(...retainedSinceTimesUs) : undefined,
  };
}

/** If `target` selects a message of a retired partition, returns the time after the last retired message. */
async function listRetiredEndTimesUs(
  log: Log,
  { topicUid }: SubscriptionMetadata,
  target: SeekTarget,
): Promise<number[]> {
  if ('snapshot' in target) return [];
  const logMetadata = await log.metadata.get(topicUid);
  const lastPublishTimeUs = logMetadata?.retired?.lastPublishTimeUs ?? 0;
  if ('timeUs' in target) return lastPublishTimeUs && target.timeUs <= lastPublishTimeUs ? [lastPublishTimeUs + 1] : [];
  const retiredOffsets = target.offsets.filter(({ partition }) => isRetired(logMetadata, partition));
  const areExpired = await mapConcurrently(retiredOffsets, async ({ partition, offset }) => {
    // The log start of a retired partition is its tail.
    const { logStart } = await log.watermarks.readConsistent({ logId: topicUid, partition });
    if (offset > logStart.offset) throw createPastEndError({ partition, offset }, logStart);
    return offset < logStart.offset;
  });
  return areExpired.includes(true) ? [lastPublishTimeUs + 1] : [];
}

const createPastEndError = ({ partition, offset }: PartitionOffset, tail: Position): Error =>
  invalidArgument(
    `The offset ${offset} is past the end of partition ${partition}, whose next offset is ${tail.offset}.`,
  );

/** `locateTime` never returns a position below the log start, so a time is compared with the last expired entry's. */
function startsBeforeLogStart(target: SeekTarget, requested: Backlog, logStart: Position): boolean {
  if ('timeUs' in target) return logStart.offset > 0 && target.timeUs <= logStart.entryKey;
  return getLowestPosition(requested).offset < logStart.offset;
}

function includesPartition(target: SeekTarget, partition: number): boolean {
  return !('offsets' in target) || target.offsets.some((named) => named.partition === partition);
}

async function resolveTarget(
  dependencies: SeekTargetDependencies,
  subscription: SubscriptionMetadata,
  partitions: readonly SubscriptionPartition[],
  target: SeekTarget,
): Promise<RequestedBacklogs> {
  if ('timeUs' in target) return { backlogs: await resolveTime(dependencies, partitions, target.timeUs) };
  if ('offsets' in target)
    return { backlogs: await resolveOffsets(dependencies, subscription, partitions, target.offsets) };
  const snapshot = await dependencies.snapshots.getOrThrow(target.snapshot);
  if (snapshot.topicUid !== subscription.topicUid) {
    throw failedPrecondition(
      `The snapshot ${target.snapshot} belongs to another topic than the subscription ${subscription.name}.`,
    );
  }
  return { snapshot, backlogs: await resolveSnapshot(dependencies.log, partitions, snapshot) };
}

async function resolveTime(
  { log, runtime }: SeekTargetDependencies,
  partitions: readonly SubscriptionPartition[],
  timeUs: number,
): Promise<Backlog[]> {
  const refs = partitions.map(getPartitionRef);
  const isPast = timeUs < Math.floor(runtime.clock.now()) * 1000;
  const positions = await mapConcurrently(refs, (ref) => log.reader.locateTime(ref, timeUs));
  // A time at or after now is a purge and resolves to the tail, or messages from a publisher with a fast clock would
  // survive it. A time that equals a message's publish time is never a purge, even if this worker's clock is behind.
  if (isPast || positions.some(({ isExact }) => isExact)) return positions.map(createBacklogFrom);
  return mapConcurrently(refs, async (ref) => createBacklogFrom(await log.reader.readTail(ref)));
}

function resolveSnapshot(
  log: Log,
  partitions: readonly SubscriptionPartition[],
  snapshot: SnapshotMetadata,
): Promise<Backlog[]> {
  return mapConcurrently(partitions, async (subscriptionPartition) => {
    const { subscription, partition } = subscriptionPartition;
    // Offsets in another subscription's private log don't apply to this one's. `planImport` handles those copies.
    if (partition === PRIVATE_PARTITION && subscription.uid !== snapshot.sourceUid) {
      const ref = getPartitionRef(subscriptionPartition);
      return createBacklogFrom(await log.reader.locateTime(ref, snapshot.createdAtMs * 1000));
    }
    const storedBacklog = snapshot.backlogs[partition];
    // The partition is newer than the snapshot.
    if (!storedBacklog) return createBacklogFrom(FIRST_POSITION);
    return rewindSnapshotBacklog(log, subscriptionPartition, decodeBacklog(storedBacklog));
  });
}

async function resolveOffsets(
  { log, cursors }: SeekTargetDependencies,
  { topicUid }: SubscriptionMetadata,
  partitions: readonly SubscriptionPartition[],
  offsets: readonly PartitionOffset[],
): Promise<Backlog[]> {
  const partitionNumbers = partitions.map(({ partition }) => partition);
  const logMetadata = await log.metadata.get(topicUid);
  const unknown = offsets.find(
    ({ partition }) => !partitionNumbers.includes(partition) && !isRetired(logMetadata, partition),
  );
  if (unknown) {
    throw invalidArgument(
      `There is no partition ${unknown.partition}. The partitions are ${partitionNumbers.join(', ')}.`,
    );
  }
  return mapConcurrently(partitions, async (subscriptionPartition) => {
    const { partition } = subscriptionPartition;
    const offset = offsets.find((named) => named.partition === partition)?.offset;
    if (offset === undefined) return cursors.readBacklog(subscriptionPartition);
    const position = await log.reader.locateOffset(getPartitionRef(subscriptionPartition), offset);
    if (position.offset < offset) throw createPastEndError({ partition, offset }, position);
    // A greater offset is the log start. The requested offset is retained, so that `resolveSeek` reports the truncation.
    return createBacklogFrom(position.offset > offset ? { entryKey: 0, offset } : position);
  });
}

/** Combines the part of `backlog` published before `endTimeUs` with the current backlog from that time on. */
async function applyEndTime(
  { log, cursors }: SeekTargetDependencies,
  subscriptionPartition: SubscriptionPartition,
  backlog: Backlog,
  endTimeUs: number,
): Promise<Backlog> {
  const end = await log.reader.locateTime(getPartitionRef(subscriptionPartition), endTimeUs);
  const current = trimBacklog(await cursors.readBacklog(subscriptionPartition), end);
  const takeBelowEnd = (ranges: readonly LocatedRange[]): LocatedRange[] =>
    ranges
      .filter(({ start }) => start < end.offset)
      .map((range) => ({ ...range, end: Math.min(range.end, end.offset) }));
  const byKeyHash = new Map(current.byKeyHash);
  for (const [keyHash, keyBacklog] of backlog.byKeyHash) {
    const replayedRanges = takeBelowEnd(keyBacklog.ranges);
    const currentRanges = byKeyHash.get(keyHash)?.ranges ?? [];
    if (replayedRanges.length > 0)
      byKeyHash.set(keyHash, { ranges: [...replayedRanges, ...currentRanges], messageCount: 0 });
  }
  const ranges = [...takeBelowEnd([...backlog.ranges, createRangeFrom(backlog.tail)]), ...current.ranges];
  return {
    ...createBacklogFromRanges(ranges, current.tail),
    byKeyHash: await countKeyMessages(log, subscriptionPartition, { byKeyHash, tail: current.tail }),
  };
}

/** Damaged messages can't be counted and must not fail the seek, so DATA_LOSS leaves the counts unchanged. */
async function recountKeys(log: Log, subscriptionPartition: SubscriptionPartition, backlog: Backlog): Promise<Backlog> {
  const byKeyHash = await countKeyMessages(log, subscriptionPartition, backlog).catch(ignoreDataLoss);
  return byKeyHash ? { ...backlog, byKeyHash } : backlog;
}

/** Returns `byKeyHash` with each `messageCount` read from the log, and without the keys that have no message. */
async function countKeyMessages(
  log: Log,
  subscriptionPartition: SubscriptionPartition,
  { byKeyHash, tail }: Pick<Backlog, 'byKeyHash' | 'tail'>,
): Promise<Backlog['byKeyHash']> {
  const ref = getPartitionRef(subscriptionPartition);
  const options = { end: tail.offset, matcher: getMatcher(subscriptionPartition) };
  const counts = new Map<KeyHash, number>();
  for await (const { ranges } of scanBacklog(log, ref, { ranges: [], byKeyHash, tail }, options)) {
    for (const range of ranges) counts.set(range.keyHash, (counts.get(range.keyHash) ?? 0) + getRangeLength(range));
  }
  return new Map(
    [...byKeyHash].flatMap(([keyHash, keyBacklog]) => {
      const messageCount = counts.get(keyHash);
      return messageCount === undefined ? [] : [[keyHash, { ...keyBacklog, messageCount }]];
    }),
  );
}
