/**
 * Moves a shard's due messages into the topic's log, exactly once:
 *
 * 1. The shard's record seals the due times up to now, which fixes the set of messages that have them.
 * 2. The record stores a `Release`: a page of those groups, and one append intent for each partition.
 * 3. The messages are appended under the intents. A part that a split or merge aborts gets a new intent.
 * 4. The release is stored as a receipt, and the record advances `releasedKey`.
 *
 * Groups are immutable, so any worker can continue any step at once, and workers need no lease.
 */

import { mapConcurrently } from '../../common/async.ts';
import { sumBy } from '../../common/collections.ts';
import { reportDamage } from '../../common/damage-reporting.ts';
import { BackspoolError } from '../../common/errors.ts';
import { MINUTE } from '../../common/time.ts';
import { hashKey } from '../../log/key-hash.ts';
import { LOG_METADATA_MAX_AGE_MS } from '../../log/log.ts';
import type { SchedulingDependencies } from './dependencies.ts';
import { formatLastGroupKey, getQueuePk, getReceiptsPk, type ShardRef } from './keys.ts';
import { countLiveMessages, findNextDueAtMs, getGroupObjectPrefix, type QueuedGroup, scanGroupPages } from './queue.ts';
import { buildMessages, type GroupBlocks, loadBlocks } from './release-messages.ts';
import {
  getReleaseAtMs,
  getSealLimitMs,
  isReleasing,
  type Release,
  type ReleasedGroup,
  type ReleasePart,
  type ShardState,
} from './shard-state.ts';
import type { ShardCommand } from './shard-store.ts';

/** A release is stored in the shard's record, which every publish to the shard rewrites. */
const MAX_RELEASE_GROUPS = 2000;
/** With one more group of 1,000 messages, an entry stays below the log's limit of 10,000 key runs. */
const MAX_RELEASE_MESSAGES = 8000;
const QUERY_PAGE_ITEMS = 1000;
/** Released groups are deleted in bulk, which saves a listing of objects for each release. */
const CLEANUP_DELAY_MS = MINUTE;

/** Runs one release of the shard whose record was just read as `initialState`. Returns undefined if another worker came first. */
export async function runRelease(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  initialState: ShardState,
): Promise<ShardState | undefined> {
  const { runtime } = dependencies;
  const state = isReleasing(initialState) ? initialState : await sealDueTimes(dependencies, ref);
  if (!state) return undefined;
  if (state.release) runtime.telemetry.markCoverage('schedule.release-resumed');
  const page = await readPage(dependencies, ref, state);
  const blocks = await loadBlocks(runtime, ref, page.groups);
  let release = state.release ?? (await openRelease(dependencies, ref, state, page, blocks));
  while (release) {
    const parts = await appendParts(dependencies, ref, release, blocks);
    if (parts.every(isStored)) return finishRelease(dependencies, ref, state, { ...release, parts });
    release = await replaceParts(dependencies, ref, release, parts, blocks);
  }
  return undefined;
}

const isStored = (part: ReleasePart | undefined): part is ReleasePart => part?.firstMessageId !== undefined;

/** Returns the new state, or undefined if `command` changed nothing. */
async function tryCommand(
  { scheduleShards }: SchedulingDependencies,
  ref: ShardRef,
  command: ShardCommand,
): Promise<ShardState | undefined> {
  const { before, after } = await scheduleShards.run(ref, command);
  return before === after ? undefined : after;
}

function sealDueTimes(dependencies: SchedulingDependencies, ref: ShardRef): Promise<ShardState | undefined> {
  const nowMs = Math.floor(dependencies.runtime.clock.now());
  return tryCommand(dependencies, ref, (state) =>
    isReleasing(state) || getReleaseAtMs(state) > nowMs
      ? undefined
      : { ...state, sealedUntilMs: Math.min(nowMs, getSealLimitMs(state)), nextDueAtMs: undefined },
  );
}

interface GroupPage {
  readonly groups: readonly QueuedGroup[];
  readonly lastKey: string;
}

/** Reads the groups of `state.release` or, without one, the next sealed groups up to the limits of a release. */
async function readPage({ runtime }: SchedulingDependencies, ref: ShardRef, state: ShardState): Promise<GroupPage> {
  const toKey = state.release?.lastKey ?? formatLastGroupKey(state.sealedUntilMs);
  const groups: QueuedGroup[] = [];
  let messageCount = 0;
  let byteCount = 0;
  for await (const page of scanGroupPages(runtime, ref, state, { toKey, pageSize: QUERY_PAGE_ITEMS })) {
    for (const group of page) {
      groups.push(group);
      messageCount += group.messageCount;
      byteCount += group.byteCount;
      const isFull =
        groups.length >= MAX_RELEASE_GROUPS ||
        messageCount >= MAX_RELEASE_MESSAGES ||
        byteCount >= runtime.config.entryBytes;
      if (isFull && !state.release) return { groups, lastKey: group.key };
    }
    // The next release would have to read the rest of a further page again.
    const last = groups.at(-1);
    if (last && !state.release && groups.length + page.length > MAX_RELEASE_GROUPS)
      return { groups, lastKey: last.key };
  }
  return { groups, lastKey: toKey };
}

/** Creates one part for each partition to which the groups at `groupIndexes` route. It omits those without messages. */
async function planParts(
  { log }: SchedulingDependencies,
  { topicUid }: ShardRef,
  { groups }: Pick<Release, 'groups'>,
  groupIndexes: readonly number[],
  blocks: GroupBlocks,
): Promise<ReleasePart[]> {
  const logMetadata = await log.metadata.get(topicUid, LOG_METADATA_MAX_AGE_MS);
  const getOrderingKey = (index: number): string | undefined =>
    blocks.get((groups[index] as ReleasedGroup).key)?.orderingKey;
  const partitionsByKey = new Map<string, number>();
  const loadedIndexes = groupIndexes.filter((index) => getOrderingKey(index) !== undefined);
  const indexesByPartition = Map.groupBy(loadedIndexes, (index) => {
    const orderingKey = getOrderingKey(index) as string;
    const partition = partitionsByKey.get(orderingKey) ?? log.selectPartition(logMetadata, hashKey(orderingKey));
    partitionsByKey.set(orderingKey, partition);
    return partition;
  });
  return mapConcurrently(indexesByPartition, async ([partition, indexes]) => ({
    intent: await log.createPartitionIntent({ logId: topicUid, partition }),
    groupIndexes: indexes,
  }));
}

/** Stores `release` if `isCurrent` accepts the state. Returns undefined if the shard has another release instead. */
async function storeRelease(
  { scheduleShards }: SchedulingDependencies,
  ref: ShardRef,
  release: Release,
  isCurrent: (state: ShardState) => boolean,
): Promise<Release | undefined> {
  const { after } = await scheduleShards.run(ref, (state) => (isCurrent(state) ? { ...state, release } : undefined));
  return after.release?.token === release.token ? release : undefined;
}

async function openRelease(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  { releasedKey }: ShardState,
  page: GroupPage,
  blocks: GroupBlocks,
): Promise<Release | undefined> {
  const groups = page.groups.map(({ key, messageCount, cancelledIndexes }) => ({
    key,
    messageCount,
    cancelledIndexes,
  }));
  const parts = await planParts(dependencies, ref, { groups }, [...groups.keys()], blocks);
  const release = { token: dependencies.runtime.random.nextToken(), lastKey: page.lastKey, groups, parts };
  return storeRelease(dependencies, ref, release, (state) => !state.release && state.releasedKey === releasedKey);
}

/** Keeps the parts that are stored or renewed in `outcomes`, and plans the groups of the aborted ones again. */
async function replaceParts(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  release: Release,
  outcomes: readonly (ReleasePart | undefined)[],
  blocks: GroupBlocks,
): Promise<Release | undefined> {
  const { runtime, log } = dependencies;
  if (await log.metadata.isDeleted(ref.topicUid)) return undefined;
  runtime.telemetry.markCoverage('schedule.part-replaced');
  const abortedIndexes = release.parts
    .flatMap((part, index) => (outcomes[index] ? [] : part.groupIndexes))
    .sort((a, b) => a - b);
  const newParts = await planParts(dependencies, ref, release, abortedIndexes, blocks);
  const parts = [...outcomes.filter((part) => part !== undefined), ...newParts];
  const replacement = { ...release, token: runtime.random.nextToken(), parts };
  return storeRelease(dependencies, ref, replacement, (state) => state.release?.token === release.token);
}

/**
 * Returns each part of `release` with its `firstMessageId`, or with a renewed intent if the start of its search has
 * expired, or undefined if it is aborted. A renewed intent is valid only if the release is still open, and so pins the log.
 */
function appendParts(
  { log }: SchedulingDependencies,
  ref: ShardRef,
  release: Release,
  blocks: GroupBlocks,
): Promise<(ReleasePart | undefined)[]> {
  return mapConcurrently(release.parts, async (part) => {
    if (part.firstMessageId !== undefined) return part;
    const groups = part.groupIndexes.map((index) => release.groups[index] as ReleasedGroup);
    // Without all its messages, the append only finds the part's batch or aborts its intent.
    const isComplete = groups.every(({ key }) => blocks.has(key));
    const { messages, orderingKeys } = buildMessages(ref, isComplete ? groups : [], blocks);
    const result = await log.appendOnce(part.intent, messages, orderingKeys);
    if (result.outcome === 'stored') return { ...part, firstMessageId: result.messageIds[0] };
    return result.outcome === 'expired' ? { ...part, intent: result.renewedIntent } : undefined;
  });
}

async function finishRelease(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  { sealedUntilMs }: ShardState,
  release: Release,
): Promise<ShardState | undefined> {
  const { runtime, scheduleShards, pushNotifier, subscriptions } = dependencies;
  const { lastKey, groups } = release;
  if (release.parts.length > 0) await pushNotifier.notifyAppended(ref.topicUid, subscriptions);
  if (groups.length > 0)
    await scheduleShards.receipts.write({ pk: getReceiptsPk(ref), sk: lastKey }, release, undefined);
  const isLastPage = lastKey === formatLastGroupKey(sealedUntilMs);
  const foundDueAtMs = isLastPage ? await findNextDueAtMs(runtime, ref, sealedUntilMs) : Infinity;
  const cleanupAtMs = runtime.clock.now() + CLEANUP_DELAY_MS;
  const finished = await tryCommand(dependencies, ref, (state) => {
    if (state.release?.token !== release.token) return undefined;
    const nextDueAtMs = Math.min(state.nextDueAtMs ?? Infinity, foundDueAtMs);
    // A table restore can leave the count above or below the queue's contents.
    const isEmpty = isLastPage && nextDueAtMs === Infinity;
    return {
      ...state,
      release: undefined,
      releasedKey: lastKey,
      waitingCount: isEmpty ? 0 : Math.max(0, state.waitingCount - sumBy(groups, countLiveMessages)),
      nextDueAtMs: Number.isFinite(nextDueAtMs) ? nextDueAtMs : undefined,
      cleanupAtMs: Math.min(state.cleanupAtMs ?? Infinity, cleanupAtMs),
    };
  });
  if (finished) await reportRelease(dependencies, ref, release);
  return finished;
}

/** Counts the appended messages as published, and reports the groups that were skipped because they are damaged. */
async function reportRelease(
  { runtime: { telemetry }, log }: SchedulingDependencies,
  ref: ShardRef,
  { groups, parts }: Release,
): Promise<void> {
  const topic = (await log.metadata.get(ref.topicUid, LOG_METADATA_MAX_AGE_MS))?.ownerName;
  const appendedIndexes = new Set(parts.flatMap((part) => part.groupIndexes));
  let publishedCount = 0;
  for (const [index, group] of groups.entries()) {
    const liveCount = countLiveMessages(group);
    if (appendedIndexes.has(index)) publishedCount += liveCount;
    // A deleted topic's purge removes the groups too, which is not damage.
    else if (liveCount > 0 && !(await log.metadata.isDeleted(ref.topicUid))) {
      const source = `the item ${getQueuePk(ref)} ${group.key}m, or its object ${getGroupObjectPrefix(ref, group.key)}*`;
      const message = `${liveCount} scheduled messages of ${topic} are lost: ${source} is damaged.`;
      reportDamage(telemetry, new BackspoolError('DATA_LOSS', message));
    }
  }
  if (publishedCount > 0) telemetry.count('published', publishedCount, { topic });
}
