import { defineObjectCodec } from '../common/codec.ts';
import { sumBy } from '../common/collections.ts';
import { buildFrame, compressFrame } from '../storage/frame.ts';

/** Messages are _packed_ as a sequence in which each message follows its length, a little-endian uint32. */
const LENGTH_BYTES = 4;

export function getPackedSize(messages: readonly Uint8Array[]): number {
  let size = LENGTH_BYTES * messages.length;
  for (const message of messages) size += message.length;
  return size;
}

/** Writes `getPackedSize(messages)` bytes to `target`, starting at `targetStart`. */
export function packMessages(messages: readonly Uint8Array[], target: Buffer, targetStart = 0): void {
  let position = targetStart;
  for (const message of messages) {
    target.writeUInt32LE(message.length, position);
    target.set(message, position + LENGTH_BYTES);
    position += LENGTH_BYTES + message.length;
  }
}

/** Reads packed messages by index. It creates a message's view only on request, so cached blocks use little heap. */
export class MessageBlock {
  readonly bytes: Buffer;
  private readonly messageCount: number;
  /** The byte offset of each message's length prefix, followed by the end of the last message. */
  private starts: Uint32Array | undefined;

  constructor(bytes: Buffer, messageCount: number) {
    this.bytes = bytes;
    this.messageCount = messageCount;
  }

  at(index: number): Uint8Array {
    this.starts ??= this.findStarts();
    const start = (this.starts[index] as number) + LENGTH_BYTES;
    return new Uint8Array(this.bytes.buffer, this.bytes.byteOffset + start, (this.starts[index + 1] as number) - start);
  }

  private findStarts(): Uint32Array {
    const starts = new Uint32Array(this.messageCount + 1);
    for (let index = 0, position = 0; index < this.messageCount; index++) {
      position += LENGTH_BYTES + this.bytes.readUInt32LE(position);
      starts[index + 1] = position;
    }
    return starts;
  }
}

/**
 * For each block of an object, the cumulative number of messages and of stored bytes at the block's end. The table of a
 * later part of a shared object starts with a block without messages, which spans the earlier parts and is never read.
 */
export type BlockTable = readonly (readonly [messageCount: number, byteCount: number])[];

/** An object in the blob store that starts with blocks: frames of packed messages. */
export interface BlockObject {
  readonly name: string;
  readonly table: BlockTable;
}

export const blockObjectCodec = defineObjectCodec<BlockObject>()({ name: 'name', table: 'table' });

/** True if compressing the first `sampleBytes` of `messages` saves at least 10%. */
export function isCompressible(messages: readonly Uint8Array[], sampleBytes: number): boolean {
  const sample = Buffer.concat(
    messages,
    Math.min(
      sampleBytes,
      sumBy(messages, ({ length }) => length),
    ),
  );
  const frame = buildFrame(sample.length, (payload) => payload.set(sample));
  return compressFrame(frame).length <= 0.9 * frame.length;
}

/** After an incompressible block, compression is skipped for this many blocks, so random data costs little CPU. */
const UNCOMPRESSED_BLOCKS_AFTER_FAILURE = 31;

/** Packs messages into blocks. A block ends with the message that brings it to `blockBytes`. */
export class BlockWriter {
  readonly frames: Buffer[] = [];
  readonly table: [messageCount: number, byteCount: number][] = [];
  private readonly blockBytes: number;
  private pendingMessages: Uint8Array[] = [];
  private pendingBytes = 0;
  private remainingUncompressedBlocks: number;

  constructor(blockBytes: number, options: { readonly compress: boolean }) {
    this.blockBytes = blockBytes;
    this.remainingUncompressedBlocks = options.compress ? 0 : Number.POSITIVE_INFINITY;
  }

  add(message: Uint8Array): void {
    this.pendingMessages.push(message);
    this.pendingBytes += LENGTH_BYTES + message.length;
    if (this.pendingBytes >= this.blockBytes) this.flush();
  }

  /** Adds a block of 0 bytes that stands for `skippedCount` messages, so that the later ones keep their indexes. */
  skipMessages(skippedCount: number): void {
    this.flush();
    const [messageCount, byteCount] = this.table.at(-1) ?? [0, 0];
    this.table.push([messageCount + skippedCount, byteCount]);
  }

  flush(): void {
    if (this.pendingMessages.length === 0) return;
    const plainFrame = buildFrame(this.pendingBytes, (payload) => packMessages(this.pendingMessages, payload));
    let frame = plainFrame;
    if (this.remainingUncompressedBlocks-- <= 0) {
      frame = compressFrame(plainFrame);
      // A short block may be incompressible only because of its length.
      if (frame === plainFrame && this.pendingBytes >= this.blockBytes)
        this.remainingUncompressedBlocks = UNCOMPRESSED_BLOCKS_AFTER_FAILURE;
    }
    const [messageCount, byteCount] = this.table.at(-1) ?? [0, 0];
    this.frames.push(frame);
    this.table.push([messageCount + this.pendingMessages.length, byteCount + frame.length]);
    this.pendingMessages = [];
    this.pendingBytes = 0;
  }
}
