import { crc32 } from 'node:zlib';
import {
  type AttributeValue,
  BatchWriteItemCommand,
  ConditionalCheckFailedException,
  DeleteItemCommand,
  type DynamoDBClient,
  GetItemCommand,
  PutItemCommand,
  QueryCommand,
  type WriteRequest,
} from '@aws-sdk/client-dynamodb';
import type {
  DueItem,
  Item,
  ItemKey,
  ItemQuery,
  ItemStore,
  Page,
  WriteCondition,
  WriteResult,
} from '../../common/ports.ts';
import { sendInBatches, toAwsError, translateAwsErrors } from './requests.ts';
import { DUE_INDEX, DUE_SHARDS, ATTRIBUTE_NAMES as NAMES } from './table-layout.ts';

type Row = Record<string, AttributeValue>;
/** The position of `listDue` in one shard of the due index. An array of these, as JSON, is its page token. */
type ShardCursor = { readonly shard: number; readonly exclusiveStartKey?: Row | undefined };

const BATCH_WRITE_ITEMS = 25;
const DUE_PAGE_ITEMS_PER_SHARD = 250;

function toRowKey({ pk, sk }: ItemKey): Row {
  return { [NAMES.pk]: { S: pk }, [NAMES.sk]: { S: sk } };
}

function toItemKey(row: Row): ItemKey {
  return { pk: row[NAMES.pk]?.S as string, sk: row[NAMES.sk]?.S as string };
}

function toRow(item: Item): Row {
  const row = { ...toRowKey(item), [NAMES.version]: { S: item.version }, [NAMES.value]: { B: item.value } };
  if (item.dueAtMs === undefined) return row;
  const shard = crc32(item.pk + item.sk) % DUE_SHARDS;
  return { ...row, [NAMES.dueShard]: { N: String(shard) }, [NAMES.dueAtMs]: { N: String(item.dueAtMs) } };
}

function toItem(row: Row): Item {
  const dueAtMs = row[NAMES.dueAtMs]?.N;
  return {
    ...toItemKey(row),
    version: row[NAMES.version]?.S as string,
    value: row[NAMES.value]?.B as Uint8Array,
    dueAtMs: dueAtMs === undefined ? undefined : Number(dueAtMs),
  };
}

function toConditionParameters(condition: WriteCondition) {
  const expression =
    condition === 'absent'
      ? { ConditionExpression: `attribute_not_exists(${NAMES.pk})` }
      : { ConditionExpression: `${NAMES.version} = :v`, ExpressionAttributeValues: { ':v': { S: condition.version } } };
  return { ...expression, ReturnValuesOnConditionCheckFailure: 'ALL_OLD' } as const;
}

function formatSortKeyCondition({ from, to }: ItemQuery): string {
  if (from && to) return ` AND ${NAMES.sk} BETWEEN :from AND :to`;
  if (from) return ` AND ${NAMES.sk} >= :from`;
  return to ? ` AND ${NAMES.sk} <= :to` : '';
}

function toKeyCondition(query: ItemQuery) {
  const { pk, from, to } = query;
  return {
    KeyConditionExpression: `${NAMES.pk} = :pk${formatSortKeyCondition(query)}`,
    ExpressionAttributeValues: {
      ':pk': { S: pk },
      ...(from && { ':from': { S: from } }),
      ...(to && { ':to': { S: to } }),
    },
  };
}

/**
 * Stores items in one DynamoDB table. The SDK retries a write whose response was lost, and the retry then fails its
 * condition. So `written: false` can be the result of the caller's own write, which `current` then shows.
 */
export class DynamoItemStore implements ItemStore {
  /** DynamoDB's limit of 400 KB, less a reserve for the key and the other attributes. */
  readonly maxValueBytes = 400_000;
  private readonly client: DynamoDBClient;
  private readonly tableName: string;

  constructor(client: DynamoDBClient, tableName: string) {
    this.client = client;
    this.tableName = tableName;
  }

  async get(key: ItemKey): Promise<Item | undefined> {
    const command = new GetItemCommand({ TableName: this.tableName, Key: toRowKey(key), ConsistentRead: true });
    const { Item: row } = await translateAwsErrors('DynamoDB', this.client.send(command));
    return row && toItem(row);
  }

  async query(query: ItemQuery): Promise<Page<Item>> {
    const { pk, from = '', to = '\xff', reverse = false, after, limit } = query;
    // DynamoDB rejects an inverted range, an empty key, and a start key outside the range.
    const isExhausted = after !== undefined && (reverse ? after <= from : after >= to);
    if (to < from || to === '' || isExhausted) return { items: [] };
    const isAfterInRange = after && (reverse ? after <= to : after >= from);
    const command = new QueryCommand({
      TableName: this.tableName,
      ...toKeyCondition(query),
      ConsistentRead: !query.allowStale,
      ScanIndexForward: !reverse,
      ExclusiveStartKey: isAfterInRange ? toRowKey({ pk, sk: after }) : undefined,
      Limit: Math.min(limit, 2 ** 31 - 1),
    });
    const { Items: rows = [], LastEvaluatedKey: lastKey } = await translateAwsErrors(
      'DynamoDB',
      this.client.send(command),
    );
    return { items: rows.map(toItem), next: lastKey && toItemKey(lastKey).sk };
  }

  put(item: Item, condition: WriteCondition): Promise<WriteResult> {
    const parameters = { TableName: this.tableName, Item: toRow(item), ...toConditionParameters(condition) };
    return this.toWriteResult(item, this.client.send(new PutItemCommand(parameters)));
  }

  delete(key: ItemKey, condition: { readonly version: string }): Promise<WriteResult> {
    const parameters = { TableName: this.tableName, Key: toRowKey(key), ...toConditionParameters(condition) };
    return this.toWriteResult(key, this.client.send(new DeleteItemCommand(parameters)));
  }

  putAll(items: readonly Item[]): Promise<void> {
    return this.writeInBatches(items.map((item) => ({ PutRequest: { Item: toRow(item) } })));
  }

  deleteAll(keys: readonly ItemKey[]): Promise<void> {
    // DynamoDB rejects a batch that has a duplicate key.
    const distinctKeys = [...new Map(keys.map((key) => [`${key.pk}\0${key.sk}`, key])).values()];
    return this.writeInBatches(distinctKeys.map((key) => ({ DeleteRequest: { Key: toRowKey(key) } })));
  }

  private writeInBatches(entries: readonly WriteRequest[]): Promise<void> {
    return sendInBatches({ service: 'DynamoDB', entries, batchSize: BATCH_WRITE_ITEMS }, async (batch) => {
      const RequestItems = { [this.tableName]: [...batch] };
      const { UnprocessedItems: unprocessed } = await this.client.send(new BatchWriteItemCommand({ RequestItems }));
      return (unprocessed?.[this.tableName] ?? []).map((entry) => ({
        entry,
        code: 'ProvisionedThroughputExceededException',
      }));
    });
  }

  async listDue(untilMs: number, after?: string): Promise<Page<DueItem>> {
    const cursors: ShardCursor[] =
      after === undefined ? Array.from({ length: DUE_SHARDS }, (_, shard) => ({ shard })) : JSON.parse(after);
    const pages = await Promise.all(cursors.map((cursor) => this.listDueInShard(untilMs, cursor)));
    const remainingCursors = pages.map(({ cursor }) => cursor).filter(({ exclusiveStartKey }) => exclusiveStartKey);
    return {
      items: pages.flatMap(({ items }) => items),
      next: remainingCursors.length > 0 ? JSON.stringify(remainingCursors) : undefined,
    };
  }

  private async listDueInShard(
    untilMs: number,
    { shard, exclusiveStartKey }: ShardCursor,
  ): Promise<{ items: DueItem[]; cursor: ShardCursor }> {
    const command = new QueryCommand({
      TableName: this.tableName,
      IndexName: DUE_INDEX,
      KeyConditionExpression: `${NAMES.dueShard} = :shard AND ${NAMES.dueAtMs} <= :until`,
      ExpressionAttributeValues: { ':shard': { N: String(shard) }, ':until': { N: String(untilMs) } },
      ExclusiveStartKey: exclusiveStartKey,
      Limit: DUE_PAGE_ITEMS_PER_SHARD,
    });
    const { Items: rows = [], LastEvaluatedKey: lastKey } = await translateAwsErrors(
      'DynamoDB',
      this.client.send(command),
    );
    const items = rows.map((row) => ({ ...toItemKey(row), dueAtMs: Number(row[NAMES.dueAtMs]?.N) }));
    return { items, cursor: { shard, exclusiveStartKey: lastKey } };
  }

  private async toWriteResult(key: ItemKey, request: Promise<unknown>): Promise<WriteResult> {
    try {
      await request;
      return { written: true };
    } catch (error) {
      if (!(error instanceof ConditionalCheckFailedException)) throw toAwsError('DynamoDB', error);
      // On AWS the error has no `Item` only if none exists, but some emulators always omit it.
      return { written: false, current: error.Item ? toItem(error.Item) : await this.get(key) };
    }
  }
}
