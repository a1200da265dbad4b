/**
 * The items of a shard's queue, which are immutable and sorted by due time. A group's sort key is its key and `m`. Each
 * cancellation adds a marker, with the group's key, `c` and the cancellation's sequence, which sorts before the group.
 */

import { crc32 } from 'node:zlib';
import { mapConcurrently, retryTransient, takeFirst } from '../../common/async.ts';
import { KIB } from '../../common/bytes.ts';
import { splitIntoChunks } from '../../common/collections.ts';
import type { Item } from '../../common/ports.ts';
import type { Runtime } from '../../common/runtime.ts';
import { getPackedSize, MessageBlock, packMessages } from '../../log/blocks.ts';
import { buildFrame, buildTextFrame, compressFrame, decodeFrame } from '../../storage/frame.ts';
import { formatSortable, queryFirstPage, scanItemPages } from '../../storage/scan.ts';
import {
  formatLastGroupKey,
  getGroupDueAtMs,
  getGroupSequence,
  getQueuePk,
  getShardObjectPrefix,
  type ShardRef,
} from './keys.ts';
import { type Cancellation, createCommitFilter, type ReleasedGroup, type ShardState } from './shard-state.ts';

const GROUP_KEY_LENGTH = formatLastGroupKey(0).length;
/** Groups may wait for a year, so locally too the larger ones stay out of the item store, which compaction copies. */
const MAX_INLINE_BYTES = 32 * KIB;
const UPLOAD_CONCURRENCY = 32;
/** A retry after throttling repeats at most this many puts. */
const PUT_BATCH_ITEMS = 100;

export interface QueuedGroup extends ReleasedGroup {
  readonly byteCount: number;
  /** The frame of the packed messages, or undefined if it is in the blob store. */
  readonly inlineFrame: Uint8Array | undefined;
  /** Random, and part of the object's name. After a table restore, a group key can be used again. */
  readonly writeToken: string;
}

/** Returns a sort key above every item of the group `groupKey`, and below those of the next group. */
export const getSortKeyAfter = (groupKey: string): string => `${groupKey}n`;

export const getGroupObjectPrefix = (ref: ShardRef, groupKey: string): string =>
  `${getShardObjectPrefix(ref)}${formatSortable(getGroupDueAtMs(groupKey))}-${getGroupSequence(groupKey)}-`;

export const countLiveMessages = ({ messageCount, cancelledIndexes }: ReleasedGroup): number =>
  messageCount - (cancelledIndexes?.length ?? 0);

/** Returns the indexes of the messages of `group` that are not cancelled. */
export function listLiveIndexes({ messageCount, cancelledIndexes }: ReleasedGroup): number[] {
  const indexes: number[] = [];
  for (let index = 0; index < messageCount; index++) indexes.push(index);
  if (!cancelledIndexes) return indexes;
  const cancelled = new Set(cancelledIndexes);
  return indexes.filter((index) => !cancelled.has(index));
}

/**
 * The shard's record assigns a key to one writer, so the puts need no condition. An existing item is a repetition, or
 * belongs to a request that a table restore has removed from that record.
 */
async function putItems(runtime: Runtime, items: readonly Item[]): Promise<void> {
  for (const batch of splitIntoChunks(items, PUT_BATCH_ITEMS))
    await retryTransient(runtime, () => runtime.items.putAll(batch));
}

/** `groups` maps each group key to its messages. */
export async function putGroups(
  runtime: Runtime,
  ref: ShardRef,
  groups: ReadonlyMap<string, readonly Uint8Array[]>,
): Promise<void> {
  const items = await mapConcurrently(
    groups,
    ([groupKey, messages]) => createGroupItem(runtime, ref, groupKey, messages),
    UPLOAD_CONCURRENCY,
  );
  await putItems(runtime, items);
}

/**
 * Uploads the messages first if they are not inline. The item's version is `messageCount.byteCount.location.writeToken`, so
 * a group can be counted even if its value is damaged.
 */
async function createGroupItem(
  runtime: Runtime,
  ref: ShardRef,
  groupKey: string,
  messages: readonly Uint8Array[],
): Promise<Item> {
  const byteCount = getPackedSize(messages);
  const frame = buildFrame(byteCount, (payload) => packMessages(messages, payload));
  const isInline = byteCount <= Math.min(runtime.config.inlineBatchBytes, MAX_INLINE_BYTES);
  const writeToken = runtime.random.nextToken();
  if (!isInline) {
    const compressed = compressFrame(frame);
    await retryTransient(runtime, () =>
      runtime.blobs.put(getGroupObjectPrefix(ref, groupKey) + writeToken, compressed),
    );
  }
  return {
    pk: getQueuePk(ref),
    sk: `${groupKey}m`,
    version: `${messages.length}.${byteCount}.${isInline ? 'i' : 'b'}.${writeToken}`,
    value: isInline ? frame : buildTextFrame(''),
  };
}

/** A marker's value is the JSON array of the cancelled indexes. Several workers may write it, with the same version. */
export function putCancellationMarkers(
  runtime: Runtime,
  ref: ShardRef,
  { sequence, groups }: Cancellation,
): Promise<void> {
  const items = groups.map(([groupKey, indexes]): Item => {
    const json = JSON.stringify(indexes);
    return {
      pk: getQueuePk(ref),
      sk: `${groupKey}c${sequence}`,
      version: String(crc32(json)),
      value: buildTextFrame(json),
    };
  });
  return putItems(runtime, items);
}

export interface GroupRange {
  /** Inclusive. */
  readonly fromKey?: string | undefined;
  /** Inclusive. */
  readonly toKey?: string | undefined;
  readonly pageSize: number;
  /** The size of the first page, if the caller may need far fewer than `pageSize` items. */
  readonly firstPageSize?: number;
}

/** Yields the groups in `range` that are committed and not released in `state`, which must be read before the call. */
export async function* scanGroupPages(
  { items }: Runtime,
  ref: ShardRef,
  state: ShardState,
  { fromKey = '', toKey, pageSize, firstPageSize }: GroupRange,
): AsyncGenerator<QueuedGroup[]> {
  const isCommitted = createCommitFilter(state);
  const cancelledByGroup = new Map(state.lastCancellation?.groups);
  const from = fromKey > state.releasedKey ? fromKey : getSortKeyAfter(state.releasedKey);
  const query = { pk: getQueuePk(ref), from, to: toKey && getSortKeyAfter(toKey), limit: pageSize };
  for await (const page of scanItemPages(items, query, firstPageSize)) {
    const groups: QueuedGroup[] = [];
    for (const item of page) {
      const key = item.sk.slice(0, GROUP_KEY_LENGTH);
      if (item.sk[GROUP_KEY_LENGTH] === 'c')
        cancelledByGroup.set(key, [...new Set([...(cancelledByGroup.get(key) ?? []), ...decodeMarker(item)])]);
      else if (isCommitted(getGroupSequence(key))) groups.push(toQueuedGroup(item, key, cancelledByGroup.get(key)));
    }
    yield groups;
  }
}

/** As `scanGroupPages`, one group at a time. */
export async function* scanGroups(
  runtime: Runtime,
  ref: ShardRef,
  state: ShardState,
  range: GroupRange,
): AsyncGenerator<QueuedGroup> {
  for await (const page of scanGroupPages(runtime, ref, state, range)) yield* page;
}

function toQueuedGroup(item: Item, key: string, cancelledIndexes: readonly number[] | undefined): QueuedGroup {
  const [messageCount, byteCount, location, writeToken = ''] = item.version.split('.');
  return {
    key,
    messageCount: Number(messageCount),
    byteCount: Number(byteCount),
    cancelledIndexes,
    inlineFrame: location === 'i' ? item.value : undefined,
    writeToken,
  };
}

/** A damaged marker cancels nothing: a delivery can be discarded, whereas a dropped message cannot be recovered. */
function decodeMarker({ value }: Item): number[] {
  return JSON.parse(decodeFrame(value)?.toString() ?? '[]');
}

export async function findGroup(
  runtime: Runtime,
  ref: ShardRef,
  state: ShardState,
  groupKey: string,
): Promise<QueuedGroup | undefined> {
  for await (const group of scanGroups(runtime, ref, state, { fromKey: groupKey, toKey: groupKey, pageSize: 100 }))
    return group;
  return undefined;
}

/**
 * Returns those of the ascending `groupKeys` that are queued. One query of twice as many items finds the keys that are
 * close together, and each remaining key takes its own query.
 */
export async function findGroups(
  runtime: Runtime,
  ref: ShardRef,
  state: ShardState,
  groupKeys: readonly string[],
): Promise<QueuedGroup[]> {
  if (groupKeys.length === 0) return [];
  const range = { fromKey: groupKeys[0], toKey: groupKeys.at(-1), pageSize: 2 * groupKeys.length };
  const [firstPage = []] = await takeFirst(scanGroupPages(runtime, ref, state, range), 1);
  const scannedUntilKey = firstPage.at(-1)?.key ?? '';
  const remainingGroups = await mapConcurrently(
    groupKeys.filter((groupKey) => groupKey > scannedUntilKey),
    (groupKey) => findGroup(runtime, ref, state, groupKey),
  );
  const requestedKeys = new Set(groupKeys);
  return [
    ...firstPage.filter(({ key }) => requestedKeys.has(key)),
    ...remainingGroups.filter((group) => group !== undefined),
  ];
}

/** Returns the due time of the first item after `timeMs`, committed or not, or Infinity. */
export async function findNextDueAtMs({ items }: Runtime, ref: ShardRef, timeMs: number): Promise<number> {
  const from = getSortKeyAfter(formatLastGroupKey(timeMs));
  const [item] = await queryFirstPage(items, { pk: getQueuePk(ref), from, limit: 1 });
  return item ? getGroupDueAtMs(item.sk) : Infinity;
}

/** Returns undefined if the messages are damaged, or have been released and deleted since `group` was read. */
export async function loadGroup(
  { blobs }: Runtime,
  ref: ShardRef,
  group: QueuedGroup,
): Promise<MessageBlock | undefined> {
  const frame = group.inlineFrame ?? (await blobs.get(getGroupObjectPrefix(ref, group.key) + group.writeToken));
  return frame && decodeGroup(group, frame);
}

export function decodeGroup(group: QueuedGroup, frame: Uint8Array): MessageBlock | undefined {
  const payload = decodeFrame(frame, group.byteCount);
  return payload && new MessageBlock(payload, group.messageCount);
}
