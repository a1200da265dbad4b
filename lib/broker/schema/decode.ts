import { asBuffer } from '../../common/bytes.ts';
import { Encoding } from '../../gen/google/pubsub/v1/schema_pb.ts';
import { decodeAvroBinary, decodeAvroJson } from './avro/decode.ts';
import { validateAvroJson } from './avro/json.ts';
import type { CompiledSchema } from './compile.ts';
import { type DecodedValue, type DecodeOptions, parseExactJson } from './decoded-value.ts';
import { parseJsonData } from './json.ts';
import { decodeProtoBinary } from './protobuf/decode-binary.ts';
import { decodeProtoJson } from './protobuf/decode-json.ts';
import { validateProtoJson } from './protobuf/json.ts';
import { SchemaViolation } from './schema-violation.ts';

function hasUnsafeInteger(value: unknown): boolean {
  if (typeof value === 'number') return Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return typeof value === 'object' && value !== null && Object.values(value).some(hasUnsafeInteger);
}

/** Throws a `SchemaViolation` without a field path if `data` is not a JSON value of `schema`. */
function parseValidJson(schema: CompiledSchema, data: Uint8Array): unknown {
  try {
    if (schema.language === 'PROTO') {
      validateProtoJson(schema.file, data);
      return JSON.parse(asBuffer(data).toString());
    }
    const value = parseJsonData(data);
    validateAvroJson(schema.root, value);
    return value;
  } catch (error) {
    throw error instanceof SchemaViolation ? new SchemaViolation(error.reason) : error;
  }
}

/** Throws a `SchemaViolation` if `data` is not a value of `schema` in `encoding`. */
export function decodeData(
  schema: CompiledSchema,
  encoding: Encoding,
  data: Uint8Array,
  options: DecodeOptions = {},
): DecodedValue {
  if (encoding !== Encoding.JSON)
    return schema.language === 'AVRO'
      ? decodeAvroBinary(schema.root, data, options)
      : decodeProtoBinary(schema.file.root, data);
  const parsed = parseValidJson(schema, data);
  const value = hasUnsafeInteger(parsed) ? parseExactJson(asBuffer(data).toString()) : (parsed as DecodedValue);
  return schema.language === 'AVRO'
    ? decodeAvroJson(schema.root, value, options)
    : decodeProtoJson(schema.file.root, value);
}
