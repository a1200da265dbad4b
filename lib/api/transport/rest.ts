/** Google's HTTP transcoding rules: building a request from the path, query and body, and the error format. */

import {
  type DescField,
  type DescMessage,
  type JsonObject,
  type JsonValue,
  ScalarType,
  toJson,
} from '@bufbuild/protobuf';
import { type BackspoolError, invalidArgument } from '../../common/errors.ts';
import { isJsonObject } from '../../common/json.ts';
import { truncate } from '../../common/text.ts';
import { decodeJson } from './json.ts';
import { createInvalidJsonError, findField } from './json-syntax.ts';
import type { RouteMatch } from './routes.ts';
import { httpStatusCodes, toDetailMessages } from './status.ts';

/** Query parameters that Google's clients may add to any call. They are not request fields. */
const SYSTEM_PARAMETERS = new Set(
  [
    ...['alt', 'prettyPrint', 'pp', '.xgafv', 'fields', 'callback', 'quotaUser', 'userIp', 'userProject'],
    ...['key', 'access_token', 'oauth_token', 'uploadType', 'upload_protocol'],
    // Browser libraries add this one to bypass caches.
    '_',
  ].flatMap((name) => [name, `$${name}`]),
);

/** Converts booleans and enum numbers. Protobuf's JSON mapping accepts all other scalar values as strings. */
function parseParameterValue(field: DescField, text: string): JsonValue {
  if (field.enum && /^-?\d+$/.test(text)) return Number(text);
  if (field.scalar === ScalarType.BOOL && (text === 'true' || text === 'false')) return text === 'true';
  return text;
}

function parseParameter(field: DescField, fieldPath: string, texts: readonly string[]): JsonValue {
  const values = texts.map((text) => parseParameterValue(field, text));
  if (field.fieldKind === 'list') return values;
  if (values.length > 1) throw invalidArgument(`The query parameter "${fieldPath}" is given more than once.`);
  return values[0] ?? null;
}

function getOrCreateObject(parent: JsonObject, key: string): JsonObject {
  const child = parent[key] ?? {};
  if (!isJsonObject(child)) throw createInvalidJsonError(`${key} must be an object.`);
  parent[key] = child;
  return child;
}

/** Returns the schema in which a field path continues after `field`. A path cannot enter a list or a map. */
function getNestedSchema(field: DescField): DescMessage | undefined {
  return field.fieldKind === 'message' ? field.message : undefined;
}

/** Sets the field of `request` at the dotted `fieldPath` to `texts`, overriding any value from the body. */
function bindParameter(schema: DescMessage, request: JsonObject, fieldPath: string, texts: readonly string[]): void {
  const names = fieldPath.split('.');
  let parent = request;
  let parentSchema: DescMessage | undefined = schema;
  for (const [index, name] of names.entries()) {
    const field = findField(parentSchema, name);
    if (!field) throw invalidArgument(`Unknown query parameter "${truncate(fieldPath, 100)}".`);
    const key = field.name in parent ? field.name : field.jsonName;
    if (index < names.length - 1) {
      parent = getOrCreateObject(parent, key);
      parentSchema = getNestedSchema(field);
    } else if (texts.length > 0) {
      parent[key] = parseParameter(field, fieldPath, texts);
    }
  }
}

function buildRequest({ route, resource }: RouteMatch, query: string, body: JsonObject): JsonObject {
  const schema = route.method.descriptor.input;
  const bodyKeys = Object.keys(body);
  const request = route.body === '' || route.body === '*' ? body : { [route.body]: body };
  const parameters = new URLSearchParams(query);
  for (const name of new Set(parameters.keys())) {
    if (SYSTEM_PARAMETERS.has(name)) continue;
    // An empty parameter, which HTML forms and URL templates send, leaves the field at its default. An `optional`
    // string is the exception, because its empty value differs from an absent one.
    const field = findField(schema, name);
    const keepsEmptyValue = field?.scalar === ScalarType.STRING && field.proto.proto3Optional;
    bindParameter(
      schema,
      request,
      name,
      parameters.getAll(name).filter((text) => text || keepsEmptyValue),
    );
  }
  bindParameter(schema, request, route.variable, [resource]);
  // If the body is the resource and there is no mask, the body's keys are the mask. It is derived before decoding,
  // which cannot distinguish a field set to zero from an absent one.
  if (request !== body && findField(schema, 'updateMask') && !request.updateMask) {
    request.updateMask = bodyKeys.filter((key) => `${route.body}.${key}` !== route.variable).join(',');
  }
  return request;
}

export function decodeRest(match: RouteMatch, query: string, bytes: Uint8Array): unknown {
  const { method, body: bodyField } = match.route;
  return decodeJson(method, bodyField === '' ? new Uint8Array() : bytes, (body) => buildRequest(match, query, body));
}

export function isEnumAsIntegerRequested(query: string): boolean {
  return /enum-encoding(=|%3D)int/i.test(query);
}

export function toRestErrorBody(error: BackspoolError): JsonObject {
  const details = toDetailMessages(error.details).map(({ schema, message }) => ({
    '@type': `type.googleapis.com/${schema.typeName}`,
    ...(toJson(schema, message) as JsonObject),
  }));
  const { status, message } = error;
  return { error: { code: httpStatusCodes[status], message, status, ...(details.length > 0 && { details }) } };
}
