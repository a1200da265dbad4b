/** Lists a topic's waiting messages in the order of their scheduled ids, which is that of their due times. */

import { mapConcurrently } from '../../common/async.ts';
import type { Page } from '../../common/ports.ts';
import type { SchedulingDependencies } from './dependencies.ts';
import { formatScheduledId, getGroupDueAtMs, parseScheduledId, type ShardRef } from './keys.ts';
import { type GroupRange, listLiveIndexes, loadGroup, type QueuedGroup, scanGroups } from './queue.ts';

export interface WaitingMessage {
  readonly scheduledId: string;
  readonly dueAtMs: number;
  readonly message: Uint8Array;
}

export interface ListQuery {
  readonly limit: number;
  /** The `next` of the previous page. */
  readonly after?: string | undefined;
  /** Soft limit on the sum of `estimateEncodedSize`. If the first message exceeds it, it is returned alone. */
  readonly maxBytes: number;
  readonly estimateEncodedSize: (message: Uint8Array) => number;
}

/** Bounds a call that passes many cancelled groups. Its page is then short or empty. */
const MAX_SCANNED_GROUPS = 5000;
/** Each group may need a request to the blob store, so a page also ends after this time. */
const MAX_PAGE_MS = 5000;
const MAX_GROUP_INDEX = 999;
/** The most groups that are read concurrently. */
const MAX_BATCH_GROUPS = 32;
/** A group has up to 1,000 messages and a page draws on all shards, so a shard's first query is short. */
const FIRST_QUERY_ITEMS = 32;

interface ShardGroup {
  readonly ref: ShardRef;
  readonly group: QueuedGroup;
}

/** `indexes` are the group's messages that are neither cancelled nor on an earlier page. */
interface GroupSelection extends ShardGroup {
  readonly indexes: readonly number[];
}

/** Merges the groups of all shards from `fromKey` on, by key and then by shard. */
async function* mergeShards(
  { runtime, scheduleShards }: SchedulingDependencies,
  topicUid: string,
  range: GroupRange,
): AsyncGenerator<ShardGroup> {
  const states = await scheduleShards.readAll(topicUid);
  const nonEmptyShards = [...states.entries()].filter(([, state]) => state.waitingCount > 0);
  const cursors = await mapConcurrently(nonEmptyShards, async ([shard, state]) => {
    const ref = { topicUid, shard };
    const groups = scanGroups(runtime, ref, state, range);
    return { ref, groups, group: (await groups.next()).value as QueuedGroup | undefined };
  });
  for (;;) {
    let first: (typeof cursors)[number] | undefined;
    for (const cursor of cursors)
      if (cursor.group && !(first?.group && first.group.key <= cursor.group.key)) first = cursor;
    if (!first?.group) return;
    yield { ref: first.ref, group: first.group };
    first.group = (await first.groups.next()).value;
  }
}

const formatId = ({ ref, group }: ShardGroup, index: number): string =>
  formatScheduledId(ref.topicUid, { shard: ref.shard, groupKey: group.key, index });

async function readWaitingMessages(
  { runtime }: SchedulingDependencies,
  selection: GroupSelection,
): Promise<WaitingMessage[]> {
  const { ref, group, indexes } = selection;
  const block = indexes.length > 0 ? await loadGroup(runtime, ref, group) : undefined;
  if (!block) return [];
  const dueAtMs = getGroupDueAtMs(group.key);
  return indexes.map((index) => ({ scheduledId: formatId(selection, index), dueAtMs, message: block.at(index) }));
}

/** Yields each of `groups` with its messages. It reads ahead up to `limit` messages, and `maxBytes` at a time. */
async function* readGroups(
  dependencies: SchedulingDependencies,
  groups: AsyncIterable<ShardGroup>,
  { limit, after = '', maxBytes }: ListQuery,
): AsyncGenerator<[ShardGroup, WaitingMessage[]]> {
  const readBatch = (batch: GroupSelection[]): Promise<[ShardGroup, WaitingMessage[]][]> =>
    mapConcurrently(
      batch,
      async (selection) => [selection, await readWaitingMessages(dependencies, selection)],
      MAX_BATCH_GROUPS,
    );
  const batch: GroupSelection[] = [];
  let [messageCount, batchBytes] = [0, 0];
  for await (const shardGroup of groups) {
    const indexes = listLiveIndexes(shardGroup.group).filter((index) => formatId(shardGroup, index) > after);
    batch.push({ ...shardGroup, indexes });
    messageCount += indexes.length;
    if (indexes.length > 0) batchBytes += shardGroup.group.byteCount;
    if (batch.length < MAX_BATCH_GROUPS && messageCount <= limit && batchBytes <= maxBytes) continue;
    yield* await readBatch(batch.splice(0));
    batchBytes = 0;
  }
  yield* await readBatch(batch);
}

export async function listScheduled(
  dependencies: SchedulingDependencies,
  topicUid: string,
  query: ListQuery,
): Promise<Page<WaitingMessage>> {
  const { limit, after = '', maxBytes, estimateEncodedSize } = query;
  const { clock } = dependencies.runtime;
  const deadlineMs = clock.getElapsedMs() + MAX_PAGE_MS;
  const fromKey = parseScheduledId(topicUid, after)?.groupKey;
  const items: WaitingMessage[] = [];
  let remainingBytes = maxBytes;
  let groupCount = 0;
  const groups = mergeShards(dependencies, topicUid, {
    fromKey,
    pageSize: Math.max(limit, 20),
    firstPageSize: FIRST_QUERY_ITEMS,
  });
  for await (const [shardGroup, messages] of readGroups(dependencies, groups, {
    ...query,
    after: fromKey ? after : '',
  })) {
    for (const waiting of messages) {
      remainingBytes -= estimateEncodedSize(waiting.message);
      if (items.length === limit || (remainingBytes < 0 && items.length > 0))
        return { items, next: items.at(-1)?.scheduledId };
      items.push(waiting);
    }
    const next = formatId(shardGroup, MAX_GROUP_INDEX);
    const isOverBudget = ++groupCount >= MAX_SCANNED_GROUPS || clock.getElapsedMs() > deadlineMs;
    if (isOverBudget && next > after) return { items, next };
  }
  return { items };
}
