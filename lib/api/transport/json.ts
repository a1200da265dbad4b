/**
 * Protobuf's JSON mapping, by the protobuf library. Requests follow Google's rules for two "special" field types, where
 * the library differs: bytes must not contain spaces, and field masks may be in any letter case.
 */

import {
  type DescField,
  type DescMessage,
  fromJson,
  type JsonObject,
  type JsonValue,
  type Message,
  ScalarType,
} from '@bufbuild/protobuf';
import { isJsonObject } from '../../common/json.ts';
import { createInvalidJsonError, INVALID_JSON_PREFIX, validateJsonLimits } from './json-syntax.ts';
import { validateTimeFields } from './json-times.ts';
import { writeJson } from './json-writer.ts';
import { normalizeMessage, parseLenientJson } from './lenient-json.ts';
import type { Method } from './method.ts';
import { MAX_VALUES, toDecodeError } from './request-limits.ts';

const FIELD_MASK_TYPE = 'google.protobuf.FieldMask';
const utf8 = new TextDecoder('utf-8', { fatal: true });

const specialFieldsBySchema = new WeakMap<DescMessage, DescField[]>();

/** Returns the fields of `schema` that are bytes or a FieldMask, or that contain one at any depth. */
function getSpecialFields(schema: DescMessage): DescField[] {
  let fields = specialFieldsBySchema.get(schema);
  if (!fields) {
    fields = schema.fields.filter((field) => {
      if (field.oneof || field.fieldKind === 'map') return false;
      if (!field.message) return field.fieldKind === 'scalar' && field.scalar === ScalarType.BYTES;
      if (field.message.typeName.startsWith('google.protobuf.')) return field.message.typeName === FIELD_MASK_TYPE;
      return getSpecialFields(field.message).length > 0;
    });
    specialFieldsBySchema.set(schema, fields);
  }
  return fields;
}

/** Decodes a special field. Returns undefined to leave the value to the library, which also reports a wrong type. */
function decodeSpecialField(field: DescField, json: JsonValue | undefined): unknown {
  const schema = field.message;
  if (!schema) {
    // The library ignores spaces, so it would accept plain text as base64.
    if (typeof json === 'string' && json.includes(' ')) {
      throw createInvalidJsonError(`${field.parent.name}.${field.name} is not base64.`);
    }
    return undefined;
  }
  if (field.fieldKind === 'list') {
    return Array.isArray(json) ? json.map((item) => decodeMessage(schema, item)) : undefined;
  }
  if (schema.typeName !== FIELD_MASK_TYPE) return isJsonObject(json) ? decodeMessage(schema, json) : undefined;
  if (typeof json !== 'string') return undefined;
  if (json.length > MAX_VALUES) {
    throw createInvalidJsonError(`${field.jsonName} has ${json.length} characters, but the maximum is ${MAX_VALUES}.`);
  }
  const camelCase = json.replace(/_([a-z])/g, (_, letter: string) => letter.toUpperCase());
  const paths = camelCase.split(',').filter(Boolean);
  return fromJson(schema, paths.map((path) => path.replace(/^[A-Z]/, (letter) => letter.toLowerCase())).join(','));
}

/** Decodes `json`, and may modify it. */
function decodeMessage(schema: DescMessage, json: JsonValue): Message {
  if (!isJsonObject(json)) return fromJson(schema, json);
  const specialValues: Record<string, unknown> = {};
  for (const field of getSpecialFields(schema)) {
    const key = field.jsonName in json ? field.jsonName : field.name;
    const value = decodeSpecialField(field, json[key]);
    if (value === undefined) continue;
    specialValues[field.localName] = value;
    // Keep the key, so that the library still rejects a field that is given in both spellings.
    json[key] = null;
  }
  return Object.assign(fromJson(schema, json), specialValues);
}

function decodeRequest(method: Method, json: JsonObject): unknown {
  validateTimeFields(method.descriptor.input, json);
  return method.codec.fromMessage(decodeMessage(method.descriptor.input, json));
}

function requireObject(json: JsonValue): JsonObject {
  if (isJsonObject(json)) return json;
  throw createInvalidJsonError('The body must be an object.');
}

/**
 * Decodes the request that `buildRequest` makes from the body `bytes`. An empty body is `{}`. A request is decoded
 * leniently only after it has failed strict decoding, so a well-formed one does no extra work.
 */
export function decodeJson(method: Method, bytes: Uint8Array, buildRequest = (body: JsonObject) => body): unknown {
  try {
    const decodedText = utf8.decode(bytes);
    const text = decodedText.trim() === '' ? '{}' : decodedText;
    validateJsonLimits(text);
    try {
      return decodeRequest(method, buildRequest(requireObject(JSON.parse(text))));
    } catch {
      const request = buildRequest(requireObject(parseLenientJson(text)));
      return decodeRequest(method, normalizeMessage(method.descriptor.input, request));
    }
  } catch (error) {
    throw toDecodeError(INVALID_JSON_PREFIX, error);
  }
}

/** Response types in which a count of 0 is meaningful, so that fields at their default value are emitted too. */
const REPORT_TYPE_PATTERN =
  /^backspool\.v1\.(RedriveTask|ListRedriveTasksResponse|SeekToResponse|DiscardResponse|DeadLetterSummary|SkipDamagedResponse)$/;

export function encodeJson(method: Method, response: unknown, enumAsInteger = false): Buffer {
  const { output } = method.descriptor;
  return writeJson(output, method.codec.toMessage(response), {
    enumAsInteger,
    alwaysEmitImplicit: REPORT_TYPE_PATTERN.test(output.typeName),
  });
}
