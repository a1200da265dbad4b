import { createEnumCodec, defineObjectCodec, type StoredForm } from '../common/codec.ts';
import type { Item, ItemKey } from '../common/ports.ts';
import { buildFrame, decodeFrame } from '../storage/frame.ts';
import { formatSortable } from '../storage/scan.ts';
import { type BlockObject, blockObjectCodec, getPackedSize, MessageBlock, packMessages } from './blocks.ts';
import { decodeKeyRuns, encodeKeyRuns, type KeyRun, NO_KEY_HASH, type StoredKeyRuns } from './key-hash.ts';
import type { PartitionRef, Position } from './position.ts';

/** Why a partition accepts no more entries: it has split in two, its generation has merged, or its log has been deleted. */
export type SealReason = 'split' | 'merged' | 'deleted';

/** Records that the batch of the append intent with `intentToken` is the entry's messages [index, index + count). */
export type DedupRecord = readonly [intentToken: string, index: number, count: number];

/** A position between two entries. `entryKey` and `offset` are exactly those of the following entry. */
export interface Boundary extends Position {
  /** The sum of `byteCount` over all earlier entries of the partition. */
  readonly byteOffset: number;
}

export const FIRST_BOUNDARY: Boundary = { entryKey: 0, offset: 0, byteOffset: 0 };

/**
 * Describes one entry, which is the result of one write to a partition. Consecutive entries form a _chain_:
 *
 *     entry.entryKey < entry.publishTimeUs = next.entryKey
 *     entry.offset + entry.messageCount = next.offset
 *     entry.byteOffset + entry.byteCount = next.byteOffset
 *
 * Writers that have read the same last entry therefore compute the same item key, and only one put succeeds.
 */
export interface EntryHeader extends Boundary {
  /** The publish time of all its messages. */
  readonly publishTimeUs: number;
  readonly messageCount: number;
  /** The packed size of its messages. */
  readonly byteCount: number;
  /** Random. A writer whose put returned no response recognizes its own entry by this token. */
  readonly writeToken: string;
  /** The ordering key hashes of the messages, run-length encoded. The counts add up to `messageCount`. */
  readonly keyRuns: readonly KeyRun[];
  /** One record for each batch that was appended under an intent. */
  readonly dedupRecords?: readonly DedupRecord[] | undefined;
  /** Set on a _seal_: an entry without messages that no entry may follow. */
  readonly seal?: SealReason | undefined;
  /** The partition's recent append rate; see append-rate.ts. */
  readonly decayedAppendCount?: number | undefined;
  /** The indexes of the messages that tiering could not read, or 'all' if the entry's item is damaged or missing. */
  readonly damagedIndexes?: readonly number[] | 'all' | undefined;
  /** The batch object from which tiering could not read the `damagedIndexes`. Restoring it recovers those messages. */
  readonly sourceObject?: BlockObject | undefined;
}

/** Locates an entry's messages in a batch object or segment: they start at index `firstMessageIndex` of `object`. */
export interface RemoteBody {
  readonly object: BlockObject;
  readonly firstMessageIndex: number;
}

export interface Entry extends EntryHeader {
  /** The inline messages or their location. Undefined if there are no messages to read. */
  readonly body: MessageBlock | RemoteBody | undefined;
}

/** What a writer stores in an entry: the messages themselves, or the batch object that holds them. */
export type EntryContent = readonly Uint8Array[] | BlockObject;

export const getRemoteBody = ({ body }: Entry): RemoteBody | undefined =>
  body instanceof MessageBlock ? undefined : body;

export const getEndOffset = (entry: EntryHeader): number => entry.offset + entry.messageCount;

export function getBoundaryBefore({ entryKey, offset, byteOffset }: Boundary): Boundary {
  return { entryKey, offset, byteOffset };
}

/** Returns the boundary at which the successor of `entry` starts. For a seal it returns the boundary before the seal. */
export function getBoundaryAfter(entry: EntryHeader): Boundary {
  if (entry.seal) return getBoundaryBefore(entry);
  return { entryKey: entry.publishTimeUs, offset: getEndOffset(entry), byteOffset: entry.byteOffset + entry.byteCount };
}

/** Returns the _tail_ of a partition whose newest entry is `lastEntry`: the boundary at which the next append goes. */
export function getTailBoundary(lastEntry: EntryHeader | undefined): Boundary {
  return lastEntry ? getBoundaryAfter(lastEntry) : FIRST_BOUNDARY;
}

/** Creates one placeholder for the entries that are missing between `from` and `to`. */
export function createLostEntry(from: Boundary, to: Boundary): Entry {
  const messageCount = to.offset - from.offset;
  return {
    ...getBoundaryBefore(from),
    publishTimeUs: to.entryKey,
    messageCount,
    byteCount: to.byteOffset - from.byteOffset,
    writeToken: 'lost',
    keyRuns: [[messageCount, NO_KEY_HASH]],
    damagedIndexes: 'all',
    body: undefined,
  };
}

/** Returns the position of `offset`, where entry.offset <= offset <= getEndOffset(entry). */
export function getPositionInEntry(entry: EntryHeader, offset: number): Position {
  return { entryKey: offset === getEndOffset(entry) && !entry.seal ? entry.publishTimeUs : entry.entryKey, offset };
}

export const ENTRY_PREFIX = 'entries';
export const getEntriesPk = (ref: PartitionRef): string => `${ENTRY_PREFIX}#${ref.logId}#${ref.partition}`;

export function getEntryItemKey(ref: PartitionRef, entryKey: number): ItemKey {
  return { pk: getEntriesPk(ref), sk: formatSortable(entryKey) };
}

type OptionalHeaderFields = Pick<EntryHeader, 'dedupRecords' | 'seal' | 'decayedAppendCount'> & {
  readonly object?: BlockObject | undefined;
};

const optionalFieldsCodec = defineObjectCodec<OptionalHeaderFields>()({
  dedupRecords: 'receipts',
  seal: ['seal', createEnumCodec<SealReason>({ split: 'split', merged: 'merged', deleted: 'deleted' })],
  decayedAppendCount: 'heat',
  object: ['object', blockObjectCodec],
});

type StoredEntryHeader = [
  publishTimeUs: number,
  offset: number,
  messageCount: number,
  byteOffset: number,
  byteCount: number,
  keyRuns: StoredKeyRuns,
  optionalFields: StoredForm<typeof optionalFieldsCodec>,
];

const HEADER_LENGTH_BYTES = 4;

/**
 * The item's value is a frame that holds the header's length, the JSON header and the packed inline messages. The item's
 * version repeats the header's chain fields, so a reader can pass a damaged value and report its offsets.
 */
export function encodeEntry(ref: PartitionRef, header: EntryHeader, content: EntryContent): Item {
  const { publishTimeUs, offset, messageCount, byteOffset, byteCount, dedupRecords, seal, decayedAppendCount } = header;
  const messages = 'name' in content ? [] : content;
  const object = 'name' in content ? content : undefined;
  const stored: StoredEntryHeader = [
    publishTimeUs,
    offset,
    messageCount,
    byteOffset,
    byteCount,
    encodeKeyRuns(header.keyRuns),
    optionalFieldsCodec.encode({ dedupRecords, seal, decayedAppendCount, object }),
  ];
  const json = JSON.stringify(stored);
  const value = buildFrame(HEADER_LENGTH_BYTES + json.length + getPackedSize(messages), (payload) => {
    payload.writeUInt32LE(json.length);
    packMessages(messages, payload, HEADER_LENGTH_BYTES + payload.write(json, HEADER_LENGTH_BYTES, 'latin1'));
  });
  const version = [header.writeToken, publishTimeUs, offset, messageCount, byteOffset, byteCount, seal ?? ''].join('.');
  return { version, value, ...getEntryItemKey(ref, header.entryKey) };
}

/** Returns the entry in `item`, which `encodeEntry` built from `header` and `content`, without decoding the item. */
export function toWrittenEntry(item: Item, header: EntryHeader, content: EntryContent): Entry {
  if ('name' in content) return { body: { object: content, firstMessageIndex: 0 }, ...header };
  const packedMessages = (item.value as Buffer).subarray(item.value.length - header.byteCount);
  return { body: new MessageBlock(packedMessages, header.messageCount), ...header };
}

export const getWriteToken = (item: Item): string => item.version.slice(0, item.version.indexOf('.'));

/** Decides by the item's key and version, without reading its value. */
export const isEntryWithMessages = ({ pk, version }: Item): boolean =>
  pk.startsWith(`${ENTRY_PREFIX}#`) && Number(version.split('.')[3]) > 0;

/** Returns a replacement for the entry `item` that has a new version, the same write token and no due time. */
export function toRewrittenItem(item: Item, value: Uint8Array = item.value): Item {
  return { pk: item.pk, sk: item.sk, version: `${item.version}.`, value };
}

/** If the checksum of the item's value fails, the result has `damagedIndexes: 'all'` and no body. */
export function decodeEntry(item: Item): Entry {
  const payload = decodeFrame(item.value);
  if (!payload) return decodeDamagedEntry(item);
  const headerEnd = HEADER_LENGTH_BYTES + payload.readUInt32LE();
  const stored: StoredEntryHeader = JSON.parse(payload.toString('latin1', HEADER_LENGTH_BYTES, headerEnd));
  const [publishTimeUs, offset, messageCount, byteOffset, byteCount, keyRuns, optionalFields] = stored;
  const { object, dedupRecords, seal, decayedAppendCount } = optionalFieldsCodec.decode(optionalFields);
  const inlineBody =
    payload.length > headerEnd ? new MessageBlock(payload.subarray(headerEnd), messageCount) : undefined;
  return {
    entryKey: Number(item.sk),
    writeToken: getWriteToken(item),
    publishTimeUs,
    offset,
    messageCount,
    byteOffset,
    byteCount,
    keyRuns: decodeKeyRuns(keyRuns),
    dedupRecords,
    seal,
    decayedAppendCount,
    body: object ? { object, firstMessageIndex: 0 } : inlineBody,
  };
}

/** Recovers the chain fields from the item's version. */
function decodeDamagedEntry(item: Item): Entry {
  const fields = item.version.split('.');
  const [publishTimeUs = 0, offset = 0, messageCount = 0, byteOffset = 0, byteCount = 0] = fields
    .slice(1, 6)
    .map(Number);
  return {
    entryKey: Number(item.sk),
    writeToken: getWriteToken(item),
    publishTimeUs,
    offset,
    messageCount,
    byteOffset,
    byteCount,
    seal: (fields[6] || undefined) as SealReason | undefined,
    keyRuns: [[messageCount, NO_KEY_HASH]],
    damagedIndexes: 'all',
    body: undefined,
  };
}
