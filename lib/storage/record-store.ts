import { LRUCache } from 'lru-cache';
import pLimit, { type LimitFunction } from 'p-limit';
import { backOff, retryTransient } from '../common/async.ts';
import { MIB } from '../common/bytes.ts';
import type { Codec } from '../common/codec.ts';
import { reportDamage } from '../common/damage-reporting.ts';
import { BackspoolError } from '../common/errors.ts';
import type { Item, ItemKey, ItemQuery } from '../common/ports.ts';
import type { Runtime } from '../common/runtime.ts';
import { SECOND } from '../common/time.ts';
import { buildTextFrame, compressFrame, decodeFrame } from './frame.ts';
import { deleteBlobs, deleteItems, formatSortable, scanItems } from './scan.ts';

/** A record as it was read or written. `value` is shared between readers and must not be mutated. */
export interface VersionedRecord<T> {
  readonly key: ItemKey;
  readonly value: T;
  readonly version: string;
  /** The number of writes to the record, starting at 1. */
  readonly revision: number;
}

export type RecordWriteResult<T> =
  | { readonly written: true; readonly record: VersionedRecord<T> }
  | { readonly written: false; readonly current: VersionedRecord<T> | undefined };

type RecordChange<T> = (value: T | undefined) => T | undefined | Promise<T | undefined>;

export interface RecordOptions<T> {
  /** Returns when the scheduler next enqueues a due job for the record. It is stored atomically with `value`. */
  readonly getDueAtMs?: (value: T) => number | undefined;
  /** The due time is rounded up to a multiple of this. The default is a second. */
  readonly dueResolutionMs?: number;
}

/** The parts of a record's `Item.version`, which is `incarnationId.revision.location.writeToken.writeToken…`. */
interface RecordVersion {
  /** Fixed when the record is created. */
  readonly incarnationId: string;
  readonly revision: number;
  /** True if the value exceeds an item and is in the blob store. The location is then `b`, and otherwise `i`. */
  readonly isOverflowed: boolean;
  /** The tokens of the last writes, newest first. A writer whose response was lost finds its write among them. */
  readonly writeTokens: readonly string[];
}

const MAX_WRITE_TOKENS = 5;
/** A write deletes stalled writers' overflow objects of this many earlier revisions. Deleting the record deletes all. */
const ORPHAN_REVISIONS = 1000;
const CACHE_BYTES = 4 * MIB;
const CACHE_ENTRY_OVERHEAD_BYTES = 256;
/** The number of failed conditional writes after which a retry loop gives up. */
export const MAX_CONFLICTS = 50;

function parseVersion(version: string): RecordVersion {
  const fields = version.split('.');
  const incarnationId = fields[0] as string;
  return { incarnationId, revision: Number(fields[1]), isOverflowed: fields[2] === 'b', writeTokens: fields.slice(3) };
}

function formatVersion({ incarnationId, revision, isOverflowed, writeTokens }: RecordVersion): string {
  return `${incarnationId}.${revision}.${isOverflowed ? 'b' : 'i'}.${writeTokens.join('.')}`;
}

function createNextVersion(
  previous: RecordVersion | undefined,
  writeToken: string,
  isOverflowed: boolean,
): RecordVersion {
  if (!previous) return { incarnationId: writeToken, revision: 1, isOverflowed, writeTokens: [writeToken] };
  const writeTokens = [writeToken, ...previous.writeTokens.slice(0, MAX_WRITE_TOKENS - 1)];
  return { incarnationId: previous.incarnationId, revision: previous.revision + 1, isOverflowed, writeTokens };
}

const getOverflowPrefix = (version: RecordVersion): string => `records/${version.incarnationId}/`;
const getOverflowName = (version: RecordVersion): string =>
  `${getOverflowPrefix(version)}${formatSortable(version.revision)}-${version.writeTokens[0]}`;

/** Returns the id that distinguishes a record from deleted and re-created records with the same key. */
export const getIncarnationId = ({ version }: { readonly version: string }): string =>
  parseVersion(version).incarnationId;

const formatItemKey = ({ pk, sk }: ItemKey): string => `${pk} ${sk}`;

function createDamagedRecordError(key: ItemKey, version: RecordVersion): BackspoolError {
  const source = version.isOverflowed ? `the object ${getOverflowName(version)}` : 'that item';
  const message = `The stored record ${formatItemKey(key)} is damaged. Restore ${source} from a backup.`;
  return new BackspoolError('DATA_LOSS', message);
}

/** `target` is a resource's name or description, or the key of the contended record. */
export function createContentionError(target: string | ItemKey, conflictCount: number = MAX_CONFLICTS): BackspoolError {
  // A sort key can be derived from an idempotency key or an API key, so the message omits it.
  const name = typeof target === 'string' ? target : `a record in ${target.pk}`;
  const message = `Conditional write to ${name} failed after ${conflictCount} version conflicts. Retry with backoff.`;
  return new BackspoolError('UNAVAILABLE', message);
}

/** Stores _records_: checksummed JSON values of any size, which are changed by compare-and-set. */
export class RecordStore<T> {
  private readonly runtime: Runtime;
  private readonly codec: Codec<T>;
  private readonly options: RecordOptions<T>;
  /** Saves only the decoding: every `get` reads the item, and uses the cached record if the versions match. */
  private readonly cache = new LRUCache<string, VersionedRecord<T>>({ maxSize: CACHE_BYTES });
  /** By record, this worker's updates that have had a conflict, and those that arrived while such an update was queued. */
  private readonly updateQueues = new Map<string, { readonly runSerially: LimitFunction; updateCount: number }>();

  constructor(runtime: Runtime, codec: Codec<T>, options: RecordOptions<T> = {}) {
    this.runtime = runtime;
    this.codec = codec;
    this.options = options;
  }

  /** A strongly consistent read. It returns the same object while the record is unchanged and cached. */
  async get(key: ItemKey): Promise<VersionedRecord<T> | undefined> {
    const item = await this.runtime.items.get(key);
    return item && this.decode(item);
  }

  /**
   * Writes `value` if the stored record is still `base`, or is absent if `base` is undefined. A committed write is reported
   * as not written if its response was lost and MAX_WRITE_TOKENS writes have followed it, so a change must be idempotent or
   * detectable from the value. With `isNewIncarnation`, `value` replaces `base` as a new record; `base` must then not have
   * overflowed.
   */
  async write(
    key: ItemKey,
    value: T,
    base: VersionedRecord<T> | undefined,
    { isNewIncarnation = false } = {},
  ): Promise<RecordWriteResult<T>> {
    const { items, blobs, random, telemetry } = this.runtime;
    const json = JSON.stringify(this.codec.encode(value));
    const frame =
      json.length < this.runtime.config.minCompressedRecordBytes
        ? buildTextFrame(json)
        : compressFrame(buildTextFrame(json));
    const writeToken = random.nextToken();
    const previousVersion = base && !isNewIncarnation ? parseVersion(base.version) : undefined;
    const version = createNextVersion(previousVersion, writeToken, frame.length > items.maxValueBytes);
    if (version.isOverflowed) {
      telemetry.markCoverage('record.overflowed');
      await blobs.put(getOverflowName(version), frame);
    }
    const item = this.createItem(key, value, version, frame);
    const condition = base ? { version: base.version } : 'absent';
    const result = await retryTransient(this.runtime, () => items.put(item, condition));
    if (!result.written) {
      if (!result.current?.version.includes(writeToken)) return this.handleConflict(version, base, result.current);
      telemetry.markCoverage('record.own-write-found');
    }
    if (previousVersion?.isOverflowed) await this.deleteEarlierOverflows(version);
    return { written: true, record: this.cacheRecord(item, version, value, json.length) };
  }

  private createItem({ pk, sk }: ItemKey, value: T, version: RecordVersion, frame: Buffer): Item {
    const { getDueAtMs, dueResolutionMs = SECOND } = this.options;
    const dueAtMs = getDueAtMs?.(value);
    return {
      pk,
      sk,
      version: formatVersion(version),
      value: version.isOverflowed ? buildTextFrame('') : frame,
      dueAtMs: dueAtMs === undefined ? undefined : Math.ceil(dueAtMs / dueResolutionMs) * dueResolutionMs,
    };
  }

  /** Deletes the overflow object of a failed update, and returns the conflicting record. */
  private async handleConflict(
    failedVersion: RecordVersion,
    base: VersionedRecord<T> | undefined,
    currentItem: Item | undefined,
  ): Promise<RecordWriteResult<T>> {
    if (failedVersion.isOverflowed && base) await this.runtime.blobs.deleteAll([getOverflowName(failedVersion)]);
    return { written: false, current: currentItem && (await this.decode(currentItem)) };
  }

  /** No revision below that of the committed `version` can commit any more, so stalled writers' objects are deleted too. */
  private async deleteEarlierOverflows(version: RecordVersion): Promise<void> {
    const { blobs, telemetry } = this.runtime;
    const revisions = { from: version.revision - ORPHAN_REVISIONS, to: version.revision };
    await deleteBlobs(blobs, getOverflowPrefix(version), revisions).catch((error: unknown) =>
      telemetry.error('removing a replaced record', error),
    );
  }

  /**
   * Applies `change` to the current value until the write commits. `change` may run more than once, and returns undefined
   * to skip the write. After a conflict this worker's updates of the record run serially, so that they cannot exhaust each
   * other's retries.
   */
  async update(key: ItemKey, change: RecordChange<T>): Promise<VersionedRecord<T> | undefined> {
    const queueKey = formatItemKey(key);
    const current = await this.get(key);
    const value = await change(current?.value);
    if (value === undefined) return current;
    const result = this.updateQueues.has(queueKey) ? undefined : await this.write(key, value, current);
    if (result?.written) return result.record;

    const queue = this.updateQueues.get(queueKey) ?? { runSerially: pLimit(1), updateCount: 0 };
    this.updateQueues.set(queueKey, queue);
    queue.updateCount++;
    try {
      return await queue.runSerially(() => this.retryUpdate(key, change));
    } finally {
      if (--queue.updateCount === 0) this.updateQueues.delete(queueKey);
    }
  }

  private async retryUpdate(key: ItemKey, change: RecordChange<T>): Promise<VersionedRecord<T> | undefined> {
    for (let conflictCount = 1; conflictCount < MAX_CONFLICTS; conflictCount++) {
      const current = await this.get(key);
      const value = await change(current?.value);
      if (value === undefined) return current;
      const result = await this.write(key, value, current);
      if (result.written) return result.record;
      await backOff(this.runtime, conflictCount);
    }
    throw createContentionError(key);
  }

  /**
   * Returns false if `record` has been updated since it was read. If it has been deleted, the result is true, and a
   * re-created record with the same key is not affected.
   */
  async delete(record: VersionedRecord<T>): Promise<boolean> {
    const result = await retryTransient(this.runtime, () => this.runtime.items.delete(record.key, record));
    if (!result.written && result.current && getIncarnationId(result.current) === getIncarnationId(record))
      return false;
    await this.deleteOverflow(record.version);
    return true;
  }

  /** Yields every record that matches `query`. `query.limit` is the page size. */
  async *list(pk: string, query: Partial<Omit<ItemQuery, 'pk'>> = {}): AsyncGenerator<VersionedRecord<T>> {
    for await (const item of scanItems(this.runtime.items, { ...query, pk, limit: query.limit ?? 200 })) {
      const record = await this.decode(item);
      if (record) yield record;
    }
  }

  /** Deletes unconditionally, so it is only for the records of a deleted resource. */
  deleteAll(pk: string, range: Pick<ItemQuery, 'from' | 'to'> = {}): Promise<void> {
    return deleteItems(this.runtime.items, { ...range, pk }, async (page) => {
      for (const item of page) await this.deleteOverflow(item.version);
    });
  }

  private async deleteOverflow(versionText: string): Promise<void> {
    const version = parseVersion(versionText);
    if (version.isOverflowed) await deleteBlobs(this.runtime.blobs, getOverflowPrefix(version));
  }

  /** Returns undefined if the record has been deleted since `item` was read. Throws DATA_LOSS if it is damaged. */
  async decode(item: Item): Promise<VersionedRecord<T> | undefined> {
    const cached = this.cache.get(formatItemKey(item));
    if (cached?.version === item.version) return cached;
    const version = parseVersion(item.version);
    const frame = version.isOverflowed ? await this.runtime.blobs.get(getOverflowName(version)) : item.value;
    if (!frame) {
      // A later write or a delete removes the overflow object, so it is damage only if the item is unchanged.
      const currentItem = await this.runtime.items.get(item);
      if (currentItem?.version !== item.version) return currentItem && this.decode(currentItem);
    }
    const payload = frame && decodeFrame(frame);
    if (!payload) throw reportDamage(this.runtime.telemetry, createDamagedRecordError(item, version));
    return this.cacheRecord(item, version, this.codec.decode(JSON.parse(payload.toString())), payload.length);
  }

  private cacheRecord(item: Item, { revision }: RecordVersion, value: T, jsonBytes: number): VersionedRecord<T> {
    const record = { key: { pk: item.pk, sk: item.sk }, value, version: item.version, revision };
    const size = Math.min(jsonBytes + CACHE_ENTRY_OVERHEAD_BYTES, CACHE_BYTES / 2);
    this.cache.set(formatItemKey(record.key), record, { size });
    return record;
  }
}
