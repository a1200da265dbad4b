/**
 * A _commit_ is the unit in which the journal is written and recovered: a header, metadata and a body.
 *
 * - The header has the journal's id (8 bytes), the commit's sequence number and `peerSequence` (doubles), and five 32-bit
 *   integers: the lengths of the metadata and the body, a checksum of each, and the CRC-32 of the preceding fields.
 * - The metadata is the length of a JSON array of changes, that array, and the values that a checkpoint copies to the index.
 * - The body is the _external_ values, which stay in the journal.
 */
import { crc32 } from 'node:zlib';
import { sumBy } from '../../common/collections.ts';
import type { Item, ItemKey } from '../../common/ports.ts';
import { getValueLocation, type RowChange } from './row-encoding.ts';

export const JOURNAL_ID_BYTES = 8;
export const HEADER_BYTES = 44;
const HEADER_FIELDS = {
  sequence: 8,
  peerSequence: 16,
  metadataBytes: 24,
  bodyBytes: 28,
  metadataCrc: 32,
  bodyCrc: 36,
  headerCrc: 40,
};
const FRAME_CRC_BYTES = 4;
const JSON_OFFSET = HEADER_BYTES + 4;

/** Where the next commit starts, and its sequence number. Sequence numbers continue across files. */
export interface JournalPosition {
  readonly fileNumber: number;
  readonly offset: number;
  readonly sequence: number;
}

/** Puts `item`, or deletes the key if `item` is undefined. */
export interface ItemWrite extends ItemKey {
  readonly item: Item | undefined;
  readonly isExternal: boolean;
  /** True if the value is a frame whose checksum has just been computed. */
  readonly isNewFrame: boolean;
}

export interface CommitHeader {
  readonly sequence: number;
  /** The other journal's commits below this sequence number were durable, and this commit may depend on them. */
  readonly peerSequence: number;
  readonly bodyOffset: number;
  readonly byteCount: number;
}

type StoredDelete = [pk: string, sk: string];
type StoredPut = [pk: string, sk: string, version: string, dueAtMs: number | null, length: number, isExternal: 0 | 1];
type StoredChange = StoredDelete | StoredPut;

/**
 * The body's checksum covers each value's first 4 bytes and the CRC-32 of its other bytes. In a frame the two are equal, so
 * the writer need not read a new frame's messages a second time.
 */
function extendBodyCrc(bodyCrc: number, value: Uint8Array, isNewFrame: boolean): number {
  const head = value.subarray(0, FRAME_CRC_BYTES);
  const restCrc = Buffer.from(head);
  if (!isNewFrame) restCrc.writeUInt32LE(crc32(value.subarray(FRAME_CRC_BYTES)));
  return crc32(restCrc, crc32(head, bodyCrc));
}

/** Copies the inline values out of `commit`, so that the rows do not retain it. */
function toRowChanges(stored: readonly StoredChange[], commit: Buffer, position: JournalPosition): RowChange[] {
  let inlineOffset = JSON_OFFSET + commit.readUInt32LE(HEADER_BYTES);
  let externalOffset = position.offset + HEADER_BYTES + commit.readUInt32LE(HEADER_FIELDS.metadataBytes);
  return stored.map(([pk, sk, version, dueAtMs, length = 0, isExternal]) => {
    if (version === undefined) return { pk, sk, row: undefined };
    const value = isExternal
      ? { fileNumber: position.fileNumber, offset: externalOffset, length }
      : Buffer.from(commit.subarray(inlineOffset, inlineOffset + length));
    if (isExternal) externalOffset += length;
    else inlineOffset += length;
    return { pk, sk, row: { pk, sk, version, dueAtMs: dueAtMs ?? undefined, value } };
  });
}

/** Returns the buffers to write at `position`, and the changes that they store. External values are not copied. */
export function encodeCommit(
  journalId: Buffer,
  position: JournalPosition,
  peerSequence: number,
  writes: readonly ItemWrite[],
): { buffers: Uint8Array[]; changes: RowChange[] } {
  const inlineValues: Uint8Array[] = [];
  const externalValues: Uint8Array[] = [];
  let bodyCrc = 0;
  const stored = writes.map(({ pk, sk, item, isExternal, isNewFrame }): StoredChange => {
    if (!item) return [pk, sk];
    if (isExternal) bodyCrc = extendBodyCrc(bodyCrc, item.value, isNewFrame);
    (isExternal ? externalValues : inlineValues).push(item.value);
    return [pk, sk, item.version, item.dueAtMs ?? null, item.value.length, isExternal ? 1 : 0];
  });
  const json = JSON.stringify(stored);
  let offset = JSON_OFFSET + Buffer.byteLength(json);
  const head = Buffer.allocUnsafe(offset + sumBy(inlineValues, ({ length }) => length));
  head.writeUInt32LE(head.write(json, JSON_OFFSET), HEADER_BYTES);
  for (const value of inlineValues) {
    head.set(value, offset);
    offset += value.length;
  }
  const bodyBytes = sumBy(externalValues, ({ length }) => length);
  head.set(journalId);
  head.writeDoubleLE(position.sequence, HEADER_FIELDS.sequence);
  head.writeDoubleLE(peerSequence, HEADER_FIELDS.peerSequence);
  head.writeUInt32LE(head.length - HEADER_BYTES, HEADER_FIELDS.metadataBytes);
  head.writeUInt32LE(bodyBytes, HEADER_FIELDS.bodyBytes);
  head.writeUInt32LE(crc32(head.subarray(HEADER_BYTES)), HEADER_FIELDS.metadataCrc);
  head.writeUInt32LE(bodyCrc, HEADER_FIELDS.bodyCrc);
  head.writeUInt32LE(crc32(head.subarray(0, HEADER_FIELDS.headerCrc)), HEADER_FIELDS.headerCrc);
  return { buffers: [head, ...externalValues], changes: toRowChanges(stored, head, position) };
}

/** Returns undefined unless `bytes` starts with an intact header of the journal `journalId`. */
export function decodeHeader(journalId: Buffer, bytes: Buffer): CommitHeader | undefined {
  if (bytes.length < HEADER_BYTES || !journalId.equals(bytes.subarray(0, JOURNAL_ID_BYTES))) return undefined;
  if (bytes.readUInt32LE(HEADER_FIELDS.headerCrc) !== crc32(bytes.subarray(0, HEADER_FIELDS.headerCrc)))
    return undefined;
  const bodyOffset = HEADER_BYTES + bytes.readUInt32LE(HEADER_FIELDS.metadataBytes);
  const byteCount = bodyOffset + bytes.readUInt32LE(HEADER_FIELDS.bodyBytes);
  const sequence = bytes.readDoubleLE(HEADER_FIELDS.sequence);
  return { sequence, peerSequence: bytes.readDoubleLE(HEADER_FIELDS.peerSequence), bodyOffset, byteCount };
}

/** Returns the changes of the commit with which `bytes` starts, or undefined if its metadata is not intact. */
export function decodeChanges(bytes: Buffer, header: CommitHeader, position: JournalPosition): RowChange[] | undefined {
  const metadataCrc = crc32(bytes.subarray(HEADER_BYTES, header.bodyOffset));
  if (bytes.length < header.bodyOffset || metadataCrc !== bytes.readUInt32LE(HEADER_FIELDS.metadataCrc))
    return undefined;
  const json = bytes.toString('utf8', JSON_OFFSET, JSON_OFFSET + bytes.readUInt32LE(HEADER_BYTES));
  return toRowChanges(JSON.parse(json), bytes, position);
}

/** `changes` are those of the commit with which `bytes` starts, at the file offset `offset`. */
export function isBodyIntact(bytes: Buffer, offset: number, changes: readonly RowChange[]): boolean {
  let bodyCrc = 0;
  for (const location of changes.flatMap(({ row }) => getValueLocation(row) ?? [])) {
    const value = bytes.subarray(location.offset - offset, location.offset - offset + location.length);
    if (value.length < location.length) return false;
    bodyCrc = extendBodyCrc(bodyCrc, value, false);
  }
  return bodyCrc === bytes.readUInt32LE(HEADER_FIELDS.bodyCrc);
}
