import { constants, zstdCompressSync } from 'node:zlib';
import { ByteWriter, ParquetWriter, type SchemaElement } from 'hyparquet-writer';
import { asBuffer, KIB, MIB } from '../../../common/bytes.ts';
import { createAttributeReader, getMessageData, getOrderingKey } from '../../../common/message/wire.ts';
import type { PositionedMessage } from '../../../log/key-ranges.ts';
import { type DecodedObject, type DecodedValue, formatDecodedValue } from '../../schema/decoded-value.ts';
import { SchemaViolation } from '../../schema/schema-violation.ts';
import { resolveValue } from './avro-values.ts';
import { ByteBuffer } from './byte-buffer.ts';
import { type Column, type ColumnType, listPayloadColumns, METADATA_COLUMNS, type ScalarKind } from './columns.ts';
import type { FileEncoder } from './file-encoder.ts';
import type { TopicSchema } from './topic-schema.ts';

/** A row group is buffered as objects. It is written when its messages and the overhead of its values reach this size. */
const ROW_GROUP_BYTES = 5 * MIB;
const PAGE_BYTES = 256 * KIB;
const VALUE_OVERHEAD_BYTES = 48;
/** The footer describes each column of each row group, and stays in memory until the file is closed. */
const MAX_COLUMN_CHUNKS = 20_000;
const MAX_JSON_BYTES = 32 * MIB;
/** A shorter string takes less of the heap than a view of its bytes would. */
const MIN_COPIED_LENGTH = 128;
/** Sixteen bytes hold 38 digits. */
const DECIMAL_BYTES = 16;

interface AttributeEntry {
  readonly key: string;
  readonly value: string;
}

type ElementType = Pick<SchemaElement, 'type' | 'converted_type'>;

const STRING_ELEMENT: ElementType = { type: 'BYTE_ARRAY', converted_type: 'UTF8' };
const SCALAR_ELEMENTS: Readonly<Record<ScalarKind, ElementType>> = {
  boolean: { type: 'BOOLEAN' },
  int: { type: 'INT32' },
  long: { type: 'INT64' },
  float: { type: 'FLOAT' },
  double: { type: 'DOUBLE' },
  string: STRING_ELEMENT,
  json: STRING_ELEMENT,
  bytes: { type: 'BYTE_ARRAY' },
  date: { type: 'INT32', converted_type: 'DATE' },
  'timestamp-millis': { type: 'INT64', converted_type: 'TIMESTAMP_MILLIS' },
  'timestamp-micros': { type: 'INT64', converted_type: 'TIMESTAMP_MICROS' },
};

/** Returns the column's part of the file's schema, which is a tree in depth-first order. */
function toSchemaElements({ name, type }: Column): SchemaElement[] {
  const element = { name, repetition_type: 'OPTIONAL' } as const;
  switch (type.kind) {
    case 'struct':
      return [{ ...element, num_children: type.fields.length }, ...type.fields.flatMap(toSchemaElements)];
    case 'list':
      return [
        { ...element, converted_type: 'LIST', num_children: 1 },
        { name: 'list', repetition_type: 'REPEATED', num_children: 1 },
        ...toSchemaElements({ name: 'element', type: type.items }),
      ];
    case 'map':
      return [
        { ...element, converted_type: 'MAP', num_children: 1 },
        { name: 'key_value', repetition_type: 'REPEATED', num_children: 2 },
        { name: 'key', repetition_type: 'REQUIRED', ...STRING_ELEMENT },
        ...toSchemaElements({ name: 'value', type: type.items }),
      ];
    case 'decimal': {
      const decimal = { converted_type: 'DECIMAL', precision: type.precision, scale: type.scale } as const;
      return [{ ...element, ...decimal, type: 'FIXED_LEN_BYTE_ARRAY', type_length: DECIMAL_BYTES }];
    }
    default:
      return [{ ...element, ...SCALAR_ELEMENTS[type.kind] }];
  }
}

/** Returns the unscaled value. Avro stores it as a big-endian two's-complement integer. */
function toDecimal(value: DecodedValue, precision: number): bigint {
  const unscaled =
    value instanceof Uint8Array
      ? BigInt.asIntN(8 * value.length, BigInt(`0x0${asBuffer(value).toString('hex')}`))
      : BigInt(value as number | bigint);
  const limit = 10n ** BigInt(precision);
  if (unscaled >= limit || unscaled <= -limit)
    throw new SchemaViolation(`the decimal has more than ${precision} digits`);
  return unscaled;
}

/** Minimum and maximum are omitted for values of unbounded size, which the footer would retain. */
const hasStatistics = ({ name, type }: Column): boolean =>
  name === 'message_id' || !['string', 'json', 'bytes', 'list', 'map', 'struct'].includes(type.kind);

/** Writes the metadata, and then the typed columns of `topicSchema` or, without one, the payload. */
export class ParquetFileEncoder implements FileEncoder {
  readonly output = new ByteBuffer();
  private readonly topicSchema: TopicSchema | undefined;
  private readonly payloadColumns: readonly Column[];
  private readonly columns: readonly Column[];
  private readonly leafCount: number;
  private readonly byteWriter = new ByteWriter();
  private readonly writer: ParquetWriter;
  /** Holds the large values of `rows`, and is reused for each row group. */
  private readonly valueBytes = new ByteBuffer();
  private readonly readAttributes = createAttributeReader();
  private previousAttributes: object | undefined;
  private attributeEntries: readonly AttributeEntry[] = [];
  private rows: unknown[][] = [];
  private rowGroupBytes = 0;
  private chunkCount = 0;
  private byteCount = 0;

  constructor(topicSchema: TopicSchema | undefined) {
    this.topicSchema = topicSchema;
    this.payloadColumns = listPayloadColumns(topicSchema?.compiled);
    this.columns = [...METADATA_COLUMNS, ...this.payloadColumns];
    const elements = this.columns.flatMap(toSchemaElements);
    this.leafCount = elements.filter(({ type }) => type).length;
    const params = { [constants.ZSTD_c_compressionLevel]: 1 };
    this.writer = new ParquetWriter({
      writer: this.byteWriter,
      schema: [{ name: 'root', num_children: this.columns.length }, ...elements],
      codec: 'ZSTD',
      compressors: { ZSTD: (bytes) => zstdCompressSync(bytes, { params }) },
    });
  }

  async loadSchemas(messages: readonly PositionedMessage[]): Promise<void> {
    await this.topicSchema?.loadRevisions(messages);
  }

  add(positioned: PositionedMessage, maxBytes: number): boolean {
    const { message, messageId, publishTimeUs } = positioned;
    if (this.byteCount + message.length > maxBytes || this.chunkCount >= MAX_COLUMN_CHUNKS) return false;
    const payload = this.decodePayload(positioned);
    const attributes = this.getAttributeEntries(message);
    const row: unknown[] = [messageId, BigInt(publishTimeUs), getOrderingKey(message) || null, attributes];
    const valueByteCount = this.valueBytes.length;
    try {
      for (const column of this.payloadColumns) row.push(this.convertColumn(column, payload));
    } catch (error) {
      this.valueBytes.truncate(valueByteCount);
      throw error;
    }
    this.rows.push(row);
    this.byteCount += message.length;
    this.rowGroupBytes += message.length + (METADATA_COLUMNS.length + 2 * attributes.length) * VALUE_OVERHEAD_BYTES;
    if (this.rowGroupBytes >= ROW_GROUP_BYTES) this.writeRowGroup();
    return true;
  }

  finish(): void {
    if (this.rows.length > 0) this.writeRowGroup();
    void this.writer.finish();
    this.moveOutput();
  }

  private decodePayload(message: PositionedMessage): DecodedValue {
    if (!this.topicSchema) return getMessageData(message.message);
    const { compiled } = this.topicSchema;
    const value = this.topicSchema.decode(message);
    return compiled.language === 'AVRO' ? resolveValue(compiled.root, value) : value;
  }

  private convertColumn({ type, fieldName }: Column, parent: DecodedValue): unknown {
    if (fieldName === undefined) return this.convertValue(type, parent);
    try {
      return this.convertValue(type, (parent as DecodedObject | null)?.[fieldName] ?? null);
    } catch (error) {
      throw SchemaViolation.prependPath(fieldName, error);
    }
  }

  /** Returns what the library expects for `type`. Compatible protobuf revisions may differ in a field's integer type. */
  private convertValue(type: ColumnType, value: DecodedValue): unknown {
    this.rowGroupBytes += VALUE_OVERHEAD_BYTES;
    if (value === null) return null;
    switch (type.kind) {
      case 'struct':
        return Object.fromEntries(type.fields.map((field) => [field.name, this.convertColumn(field, value)]));
      case 'list':
        return (Array.isArray(value) ? value : [value]).map((item) => this.convertValue(type.items, item));
      case 'map':
        return Object.entries(value).map(([key, item]) => ({ key, value: this.convertValue(type.items, item) }));
      case 'decimal':
        return toDecimal(value, type.precision);
      case 'json':
        return this.storeValue(formatDecodedValue(value, MAX_JSON_BYTES));
      case 'string':
        return this.storeValue(String(value));
      case 'bytes':
        return this.storeValue(value instanceof Uint8Array ? value : Buffer.from(String(value)));
      default:
        return convertNumber(SCALAR_ELEMENTS[type.kind].type, value);
    }
  }

  /** Copies bytes and long strings, so that the row group retains neither the log's blocks nor much of the heap. */
  private storeValue(value: string | Uint8Array): string | Uint8Array {
    const { valueBytes } = this;
    const start = valueBytes.length;
    if (typeof value !== 'string') valueBytes.writeBytes(value);
    else if (value.length < MIN_COPIED_LENGTH) return value;
    else valueBytes.writeText(value, Buffer.byteLength(value));
    return valueBytes.getBytes().subarray(start);
  }

  /** Consecutive messages often have equal attributes, which then share one value. */
  private getAttributeEntries(message: Uint8Array): readonly AttributeEntry[] {
    const attributes = this.readAttributes(message);
    if (attributes !== this.previousAttributes)
      this.attributeEntries = Object.entries(attributes).map(([key, value]) => ({ key, value }));
    this.previousAttributes = attributes;
    return this.attributeEntries;
  }

  private writeRowGroup(): void {
    const { rows } = this;
    const columnData = this.columns.map((column, index) => ({
      name: column.name,
      data: rows.map((row) => row[index]),
      statistics: hasStatistics(column),
      // Skips the attempt to build a dictionary of values that rarely repeat.
      encoding: column.name === 'message_id' || column.type.kind === 'bytes' ? ('PLAIN' as const) : undefined,
      offsetIndex: false,
    }));
    void this.writer.write({ columnData, rowGroupSize: rows.length, pageSize: PAGE_BYTES });
    // A message id is a slice of a string with its entry's other ids, all of which the footer would otherwise retain.
    const idMetadata = this.writer.row_groups.at(-1)?.columns[0]?.meta_data;
    if (idMetadata) idMetadata.statistics = structuredClone(idMetadata.statistics);
    this.moveOutput();
    this.rows = [];
    this.valueBytes.truncate(0);
    this.rowGroupBytes = 0;
    this.chunkCount += this.leafCount;
  }

  private moveOutput(): void {
    this.output.writeBytes(this.byteWriter.getBytes());
    this.byteWriter.index = 0;
  }
}

function convertNumber(physicalType: SchemaElement['type'], value: DecodedValue): boolean | number | bigint {
  if (physicalType === 'BOOLEAN') return Boolean(value);
  if (physicalType === 'FLOAT' || physicalType === 'DOUBLE') return Number(value);
  if (physicalType === 'INT32' && typeof value === 'number' && (value | 0) === value) return value;
  const bitCount = physicalType === 'INT32' ? 32 : 64;
  const integer = typeof value === 'bigint' || Number.isInteger(value) ? BigInt(value as number | bigint) : undefined;
  if (integer === undefined || BigInt.asIntN(bitCount, integer) !== integer)
    throw new SchemaViolation(`the value is not an integer of ${bitCount} bits`);
  return bitCount === 32 ? Number(integer) : integer;
}
