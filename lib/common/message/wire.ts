// Reads single fields of a stored message without copying. The generated decoder would allocate every field.
import { BinaryWriter, WireType } from '@bufbuild/protobuf/wire';
import { asBuffer } from '../bytes.ts';
import { VarintReader } from '../varint-reader.ts';

/** A stored message is a PubsubMessage with only these fields, all length-delimited, and optionally broker metadata. */
const DATA = 1;
const ATTRIBUTES = 2;
const ORDERING_KEY = 5;
const MAP_KEY = 1;
const MAP_VALUE = 2;

export interface MessageFields {
  readonly data: Uint8Array;
  readonly attributes: Readonly<Record<string, string>>;
  readonly orderingKey: string;
}

/** Calls `visit` with the number and value range of each field in `bytes[start, end)`. Publishing has validated them. */
function forEachField(
  bytes: Uint8Array,
  start: number,
  end: number,
  visit: (field: number, start: number, end: number) => void,
): void {
  const reader = new VarintReader(bytes, start, end);
  while (reader.position < end) {
    const field = reader.readVarint() >>> 3;
    const length = reader.readVarint();
    if (length < 0) return;
    visit(field, reader.position, reader.position + length);
    reader.position += length;
  }
}

/** Returns the value of the field's last occurrence, as protobuf decoders do, or no bytes if it is absent. */
function findLastField(message: Uint8Array, fieldNumber: number): Uint8Array {
  let valueStart = 0;
  let valueEnd = 0;
  forEachField(message, 0, message.length, (field, start, end) => {
    if (field !== fieldNumber) return;
    valueStart = start;
    valueEnd = end;
  });
  return message.subarray(valueStart, valueEnd);
}

export function getMessageData(message: Uint8Array): Uint8Array {
  return findLastField(message, DATA);
}

export function getOrderingKey(message: Uint8Array): string {
  return asBuffer(findLastField(message, ORDERING_KEY)).toString();
}

/** The result has no prototype, so an attribute may have any name, including `__proto__`. */
export function getMessageAttributes(message: Uint8Array): Record<string, string> {
  const bytes = asBuffer(message);
  const attributes: Record<string, string> = Object.create(null);
  forEachField(bytes, 0, bytes.length, (field, entryStart, entryEnd) => {
    if (field !== ATTRIBUTES) return;
    let key = '';
    let value = '';
    forEachField(bytes, entryStart, entryEnd, (entryField, start, end) => {
      if (entryField === MAP_KEY) key = bytes.toString('utf8', start, end);
      else if (entryField === MAP_VALUE) value = bytes.toString('utf8', start, end);
    });
    attributes[key] = value;
  });
  return attributes;
}

/**
 * Returns a `getMessageAttributes` for a scan. It returns the previous object again, without decoding, if a message's
 * attributes have the same bytes as the previous message's.
 */
export function createAttributeReader(): (message: Uint8Array) => Readonly<Record<string, string>> {
  let previousBytes = Buffer.alloc(0);
  let attributes = getMessageAttributes(previousBytes);
  return (message) => {
    let [fieldStart, rangeStart, rangeEnd] = [0, 0, 0];
    forEachField(message, 0, message.length, (field, _, end) => {
      if (field === ATTRIBUTES) {
        if (rangeEnd === 0) rangeStart = fieldStart;
        rangeEnd = end;
      }
      fieldStart = end;
    });
    if (previousBytes.compare(message, rangeStart, rangeEnd) !== 0) {
      previousBytes = Buffer.from(message.subarray(rangeStart, rangeEnd));
      attributes = getMessageAttributes(previousBytes);
    }
    return attributes;
  };
}

/** Whether the message has an attribute whose name is the UTF-8 `name`. It creates no string. */
export function hasAttribute(message: Uint8Array, name: Buffer): boolean {
  let isFound = false;
  const visitEntryField = (field: number, start: number, end: number): void => {
    isFound ||= field === MAP_KEY && end - start === name.length && name.compare(message, start, end) === 0;
  };
  forEachField(message, 0, message.length, (field, start, end) => {
    if (field === ATTRIBUTES) forEachField(message, start, end, visitEntryField);
  });
  return isFound;
}

export function decodeMessage(message: Uint8Array): MessageFields {
  return {
    data: getMessageData(message),
    attributes: getMessageAttributes(message),
    orderingKey: getOrderingKey(message),
  };
}

export function encodeMessage(
  { data, attributes = {}, orderingKey }: Partial<MessageFields>,
  writer = new BinaryWriter(),
): Uint8Array {
  if (data?.length) writer.tag(DATA, WireType.LengthDelimited).bytes(data);
  for (const [key, value] of Object.entries(attributes)) {
    writer.tag(ATTRIBUTES, WireType.LengthDelimited).fork();
    writer.tag(MAP_KEY, WireType.LengthDelimited).string(key);
    writer.tag(MAP_VALUE, WireType.LengthDelimited).string(value);
    writer.join();
  }
  if (orderingKey) writer.tag(ORDERING_KEY, WireType.LengthDelimited).string(orderingKey);
  return writer.finish();
}
