// Zero-copy protobuf reading and writing for the hot methods (Publish, Append, Pull and acks). Generated code is not
// used there because it would decode, copy and re-encode every message.
import { BinaryReader, WireType } from '@bufbuild/protobuf/wire';
import { bufferPool } from '../../common/buffer-pool.ts';

/** Returns the tag of a length-delimited field. A tag is one byte for field numbers up to 15. */
export const getBytesTag = (fieldNumber: number): number => (fieldNumber << 3) | WireType.LengthDelimited;
export const getVarintTag = (fieldNumber: number): number => fieldNumber << 3;

/** Calls `readField` with each tag. It must either consume the value and return true, or return false to skip it. */
export function readFields(bytes: Uint8Array, readField: (tag: number, reader: BinaryReader) => boolean): void {
  const reader = new BinaryReader(bytes);
  while (reader.pos < reader.len) {
    const tag = reader.uint32();
    if (tag < 8) throw new Error('illegal tag: field number 0');
    if (!readField(tag, reader)) reader.skip(tag & 7, tag >>> 3);
  }
}

/** Advances `reader` to the end of a length-delimited value, and returns the value's start index. */
export function skipValue(reader: BinaryReader): number {
  const length = reader.uint32();
  const start = reader.pos;
  if (length > reader.len - start) throw new RangeError('premature EOF');
  reader.pos += length;
  return start;
}

/** Returns the encoded size of `value`, which must be below 2^49. */
export function getVarintSize(value: number): number {
  let size = 1;
  for (let limit = 128; value >= limit; limit *= 128) size++;
  return size;
}

/** Returns the encoded size of a length-delimited field of `length` bytes, with a one-byte tag. */
export function getFieldSize(length: number): number {
  return 1 + getVarintSize(length) + length;
}

const ZERO_DIGIT = 0x30;

/** Writes fields into one pooled buffer, whose exact size the caller computes in advance. */
export class WireWriter {
  private readonly buffer: Buffer;
  private position = 0;

  constructor(size: number) {
    this.buffer = bufferPool.acquire(size);
  }

  /** Writes a one-byte `tag` and the varint `value`, which is the field's value or its length. */
  writeTagAndVarint(tag: number, value: number): void {
    const { buffer } = this;
    buffer[this.position++] = tag;
    let remaining = value;
    for (; remaining >= 128; remaining = Math.floor(remaining / 128)) buffer[this.position++] = (remaining & 127) | 128;
    buffer[this.position++] = remaining;
  }

  /** Writes a string field with the `length` characters of `text` from `start` on. */
  writeAscii(tag: number, text: string, start = 0, length: number = text.length): void {
    this.writeTagAndVarint(tag, length);
    const { buffer, position } = this;
    for (let index = 0; index < length; index++) buffer[position + index] = text.charCodeAt(start + index);
    this.position += length;
  }

  /** Writes a string field of `length` bytes: `prefix`, then the integer `value` in decimal, padded with zeros. */
  writePrefixedInteger(tag: number, prefix: Uint8Array, value: number, length: number): void {
    this.writeTagAndVarint(tag, length);
    const { buffer, position } = this;
    buffer.set(prefix, position);
    let index = length - 1;
    for (let remaining = value; remaining > 0; index--) {
      const quotient = Math.floor(remaining / 10);
      buffer[position + index] = ZERO_DIGIT + (remaining - 10 * quotient);
      remaining = quotient;
    }
    for (; index >= prefix.length; index--) buffer[position + index] = ZERO_DIGIT;
    this.position += length;
  }

  writeRaw(bytes: Uint8Array): void {
    this.buffer.set(bytes, this.position);
    this.position += bytes.length;
  }

  /** Returns the buffer. Throws unless it is full, since unwritten bytes would expose old memory to a client. */
  finish(): Buffer {
    if (this.position !== this.buffer.length) {
      throw new Error(`WireWriter wrote ${this.position} bytes, but its buffer has ${this.buffer.length}.`);
    }
    return this.buffer;
  }
}
