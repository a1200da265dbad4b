/**
 * The JSON syntax and value spellings that Google's emulator accepts beyond protobuf's JSON mapping. Only a request that
 * has failed strict decoding reaches this module.
 */

import { type DescField, type DescMessage, type JsonObject, type JsonValue, ScalarType } from '@bufbuild/protobuf';
import JSON5 from 'json5';
import { MIB } from '../../common/bytes.ts';
import { isJsonObject } from '../../common/json.ts';
import { createInvalidJsonError, findField, validateJsonLimits } from './json-syntax.ts';
import { normalizeTime } from './json-times.ts';

/** JSON5 builds a string one character at a time, which takes about 30 times the string's size in memory. */
const MAX_LENIENT_LENGTH = MIB;

/** A string, a comment, a separator or an unquoted word. Terminators are optional, so that matching takes linear time. */
const TOKEN_PATTERN =
  /"[^"\\]*(?:\\.[^"\\]*)*"?|'[^'\\]*(?:\\.[^'\\]*)*'?|\/\*.*?(?:\*\/|$)|(?:\/\/|#)[^\r\n]*|=>|[=;]|[^\s{}[\]:,=;"'/\\#]+/gs;
const REPLACEMENTS = new Map([
  ['=>', ':'],
  ['=', ':'],
  [';', ','],
]);

/** Escapes line breaks, and rejects the escape sequences from which JSON5 would drop the backslash, as in `C:\dir`. */
function rewriteString(literal: string): string {
  return literal.replace(/\\.|[\r\n\u2028\u2029]/gs, (match) => {
    if (match.length === 1) return `\\u${match.charCodeAt(0).toString(16).padStart(4, '0')}`;
    if (/^\\["'\\/bfnrtu]/.test(match)) return match;
    throw new SyntaxError(`${match} is not an escape sequence.`);
  });
}

/** Whether `text` is a number that a double preserves as it is written, unlike `1.50` or a 64-bit id. */
const isCanonicalNumber = (text: string): boolean => Number.isFinite(Number(text)) && String(Number(text)) === text;

function rewriteWord(word: string): string {
  if (/^(true|false|null)$/i.test(word)) return word.toLowerCase();
  // These are missing values from Python and JavaScript. As a string, `None` would be valid base64.
  if (word === 'None' || word === 'undefined') return word;
  return isCanonicalNumber(word) ? word : `"${word}"`;
}

/** Rewrites a token that JSON5 would reject or misread. */
function rewriteToken(token: string): string {
  if (/^["']/.test(token)) return rewriteString(token);
  if (/^[/#]/.test(token)) return ' ';
  return REPLACEMENTS.get(token) ?? rewriteWord(token);
}

function parseNonstandardJson(text: string, strictError: SyntaxError): JsonValue {
  if (text.length > MAX_LENIENT_LENGTH) {
    throw createInvalidJsonError(
      `${strictError.message}. A body of more than ${MAX_LENIENT_LENGTH} characters must be standard JSON.`,
    );
  }
  try {
    const json5 = text.replace(TOKEN_PATTERN, rewriteToken);
    // Quotes in comments and in single-quoted strings may have hidden brackets from the check of `text`.
    validateJsonLimits(json5.replace(TOKEN_PATTERN, '0'));
    return JSON5.parse(json5);
  } catch (error) {
    // JSON5's own error has a position in the rewritten text.
    throw error instanceof SyntaxError ? strictError : error;
  }
}

/** Parses `text`. A number becomes a string unless a double preserves its spelling, in case its field is a string. */
export function parseLenientJson(text: string): JsonValue {
  try {
    return JSON.parse(text, (_key, value, context?: { source?: string }) =>
      typeof value === 'number' && String(value) !== context?.source ? context?.source : value,
    );
  } catch (error) {
    return parseNonstandardJson(text, error as SyntaxError);
  }
}

/** Accepts `{paths: [...]}`, which the query parameter `updateMask.paths` produces. */
function normalizeMask(value: JsonValue): JsonValue {
  const paths = isJsonObject(value) ? value.paths : undefined;
  return Array.isArray(paths) && paths.every((path) => typeof path === 'string') ? paths.join(',') : value;
}

function normalizeScalar(field: DescField, value: JsonValue): JsonValue {
  if (typeof value === 'object') return value;
  if (field.scalar === ScalarType.STRING) return String(value);
  if (field.scalar === ScalarType.BOOL && (value === 'true' || value === 'false')) return value === 'true';
  return field.enum && /^-?\d+(\.0+)?$/.test(String(value)) ? Number(value) : value;
}

/** Normalizes the value of a singular field, an item of a list or a value of a map. */
function normalizeItem(field: DescField, item: JsonValue): JsonValue {
  const schema = field.message;
  if (schema && !schema.typeName.startsWith('google.protobuf.')) {
    return isJsonObject(item) ? normalizeMessage(schema, item) : item;
  }
  const value = Array.isArray(item) && item.length === 1 ? (item[0] as JsonValue) : item;
  if (!schema) return normalizeScalar(field, value);
  if (schema.name === 'FieldMask') return normalizeMask(value);
  return typeof value === 'string' ? normalizeTime(schema, value) : item;
}

function normalizeField(field: DescField, value: JsonValue): JsonValue {
  if (field.fieldKind === 'list') return Array.isArray(value) ? value.map((item) => normalizeItem(field, item)) : value;
  if (field.fieldKind !== 'map') return normalizeItem(field, value);
  if (!isJsonObject(value)) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, normalizeItem(field, item)]));
}

/** Returns `json` with its values in their canonical spellings. An invalid value is left for the decoder to report. */
export function normalizeMessage(schema: DescMessage, json: JsonObject): JsonObject {
  const entries = Object.entries(json).flatMap(([key, value]): [string, JsonValue][] => {
    const field = findField(schema, key);
    if (!field) return [[key, value]];
    // The decoder counts a null member of a oneof as set.
    return value === null ? [] : [[key, normalizeField(field, value)]];
  });
  return Object.fromEntries(entries);
}
