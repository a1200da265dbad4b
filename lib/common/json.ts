import type { JsonObject } from '@bufbuild/protobuf';

const BACKSLASH = 0x5c;

/** Returns the index of the quote that closes the string at `start` of the JSON `text`, or `text.length` if none does. */
export function findStringEnd(text: string, start: number): number {
  for (let end = text.indexOf('"', start + 1); end >= 0; end = text.indexOf('"', end + 1)) {
    let backslashCount = 0;
    while (text.charCodeAt(end - backslashCount - 1) === BACKSLASH) backslashCount++;
    if (backslashCount % 2 === 0) return end;
  }
  return text.length;
}

/** `value` must be parsed JSON, because its properties are not checked. */
export function isJsonObject(value: unknown): value is JsonObject {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}
