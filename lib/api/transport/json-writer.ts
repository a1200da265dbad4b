/**
 * Serializes a message as JSON. The base64 of a large `bytes` field goes directly to the output: as part of a string it
 * would be on the heap twice, until a full collection.
 */

import { randomBytes } from 'node:crypto';
import { type DescMessage, type JsonWriteOptions, type Message, ScalarType, toJson } from '@bufbuild/protobuf';
import { asBuffer, KIB } from '../../common/bytes.ts';
import { sumBy } from '../../common/collections.ts';

const MIN_LARGE_BYTES = 64 * KIB;
/** A multiple of 3, so that only the last slice has base64 padding. */
const SLICE_BYTES = 48 * KIB;
/** A placeholder is this secret, followed by the value's index in 3 bytes. Both lengths are whole groups of base64. */
const PLACEHOLDER_PREFIX = randomBytes(18);
const PLACEHOLDER_PATTERN = new RegExp(`${RegExp.escape(PLACEHOLDER_PREFIX.toString('base64'))}(.{4})`);

type Fields = Message & Record<string, unknown>;

function createPlaceholder(index: number): Buffer {
  return Buffer.concat([PLACEHOLDER_PREFIX, Buffer.of(index >> 16, index >> 8, index)]);
}

/** Returns `message`, or a copy that has a placeholder for each large value. It appends those values to `largeValues`. */
function replaceLargeValues(schema: DescMessage, message: Fields, largeValues: Uint8Array[]): Fields {
  if (schema.typeName.startsWith('google.protobuf.')) return message;
  let result = message;
  for (const field of schema.fields) {
    const value = message[field.localName];
    if (value === undefined || field.fieldKind === 'map') continue;
    const previousCount = largeValues.length;
    let replacement: unknown;
    if (field.message) {
      const replace = (item: unknown): Fields => replaceLargeValues(field.message, item as Fields, largeValues);
      replacement = Array.isArray(value) ? value.map(replace) : replace(value);
    } else if (field.scalar === ScalarType.BYTES && value instanceof Uint8Array && value.length >= MIN_LARGE_BYTES)
      replacement = createPlaceholder(largeValues.push(value) - 1);
    if (largeValues.length > previousCount) result = { ...result, [field.localName]: replacement };
  }
  return result;
}

export function writeJson(schema: DescMessage, message: Message, options: Partial<JsonWriteOptions>): Buffer {
  const largeValues: Uint8Array[] = [];
  const text = JSON.stringify(toJson(schema, replaceLargeValues(schema, message as Fields, largeValues), options));
  if (largeValues.length === 0) return Buffer.from(text);
  const parts = text
    .split(PLACEHOLDER_PATTERN)
    .map((part, index) =>
      index % 2 === 0 ? part : asBuffer(largeValues[Buffer.from(part, 'base64').readUIntBE(0, 3)] as Uint8Array),
    );
  const output = Buffer.allocUnsafe(
    sumBy(parts, (part) => (typeof part === 'string' ? Buffer.byteLength(part) : 4 * Math.ceil(part.length / 3))),
  );
  let offset = 0;
  for (const part of parts) {
    if (typeof part === 'string') offset += output.write(part, offset);
    else {
      for (let start = 0; start < part.length; start += SLICE_BYTES)
        offset += output.write(part.toString('base64', start, start + SLICE_BYTES), offset, 'latin1');
    }
  }
  return output;
}
