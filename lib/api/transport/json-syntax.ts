/** What strict and lenient JSON decoding share. */
import type { DescField, DescMessage } from '@bufbuild/protobuf';
import { type BackspoolError, invalidArgument } from '../../common/errors.ts';
import { findStringEnd } from '../../common/json.ts';
import { createTooManyValuesError, MAX_VALUES } from './request-limits.ts';

const MAX_DEPTH = 32;
export const INVALID_JSON_PREFIX = 'Invalid JSON payload received.';

export function createInvalidJsonError(reason: string): BackspoolError {
  return invalidArgument(`${INVALID_JSON_PREFIX} ${reason}`);
}

/** Enforces MAX_DEPTH and MAX_VALUES on `text` before `JSON.parse`, which would allocate every value first. */
export function validateJsonLimits(text: string): void {
  let depth = 0;
  let valueCount = 0;
  for (let index = 0; index < text.length; index++) {
    const char = text[index];
    if (char === '"') index = findStringEnd(text, index);
    else if (char === '}' || char === ']') depth--;
    else if (char === ',') valueCount++;
    else if (char === '{' || char === '[') {
      depth++;
      valueCount++;
    }
    if (depth > MAX_DEPTH) throw createInvalidJsonError(`The body is nested more than ${MAX_DEPTH} levels deep.`);
    if (valueCount > MAX_VALUES) throw createTooManyValuesError();
  }
}

export function findField(schema: DescMessage | undefined, name: string): DescField | undefined {
  return schema?.fields.find((field) => field.jsonName === name || field.name === name);
}
