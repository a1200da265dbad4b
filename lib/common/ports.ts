/**
 * The broker's three storage interfaces: ItemStore, BlobStore and JobQueue. An adapter that cannot complete a call throws
 * a `BackspoolError` with one of these statuses:
 *
 * - `UNAVAILABLE`: a transient error (timeout, throttling, 5xx). A write may have committed, or may commit later.
 *   Throttling has the reason `THROTTLED`.
 * - `RESOURCE_EXHAUSTED`: the disk is full. Nothing was written.
 */

/** Both parts are ASCII, and at most 700 bytes each. */
export interface ItemKey {
  /** The partition key, in DynamoDB's sense: it groups the items that one query can read. */
  readonly pk: string;
  /** The sort key. It is not empty, and sort keys compare as bytes. */
  readonly sk: string;
}

export interface Item extends ItemKey {
  /** Chosen by the writer and unique to each write, so a writer can also recognize its own write by it. */
  readonly version: string;
  readonly value: Uint8Array;
  /** The time, in epoch milliseconds, from which `ItemStore.listDue` returns the item. */
  readonly dueAtMs?: number | undefined;
}

/** A write commits only if the key has no item, or an item with this version. */
export type WriteCondition = 'absent' | { readonly version: string };

/** If the condition failed, `current` is the key's item as read during or after the write, or undefined if it has none. */
export type WriteResult = { readonly written: true } | { readonly written: false; readonly current: Item | undefined };

export interface ItemQuery {
  readonly pk: string;
  /** The lowest sort key, inclusive. */
  readonly from?: string | undefined;
  /** The highest sort key, inclusive. If it is below `from`, the range is empty. */
  readonly to?: string | undefined;
  readonly reverse?: boolean;
  /** The `next` of the previous page. */
  readonly after?: string | undefined;
  readonly limit: number;
  /** Makes the read eventually consistent, which halves its price on DynamoDB: it may miss recent writes. */
  readonly allowStale?: boolean;
}

/** A short or empty page need not be the last. Only the last page has no `next`. */
export interface Page<T> {
  readonly items: readonly T[];
  readonly next?: string | undefined;
}

export interface DueItem extends ItemKey {
  readonly dueAtMs: number;
}

/** An ordered key-value store. A write is durable once it resolves, and reads are strongly consistent by default. */
export interface ItemStore {
  /** The maximum length of `Item.value`. */
  readonly maxValueBytes: number;
  get(key: ItemKey): Promise<Item | undefined>;
  /** A page ends at `query.limit` items or at about 1 MB, and holds only whole items. */
  query(query: ItemQuery): Promise<Page<Item>>;
  put(item: Item, condition: WriteCondition): Promise<WriteResult>;
  /** Unconditional and not atomic. The keys must be distinct. Resolves only when all `items` have been stored. */
  putAll(items: readonly Item[]): Promise<void>;
  /** Returns `written: false` if the item is absent or has another version. */
  delete(key: ItemKey, condition: { readonly version: string }): Promise<WriteResult>;
  /** Unconditional and not atomic. Resolves only when all `keys` have been deleted. */
  deleteAll(keys: readonly ItemKey[]): Promise<void>;
  /**
   * Lists the items with dueAtMs <= `untilMs`, in no fixed order. The index is eventually consistent: it can omit new due
   * times and return removed ones.
   */
  listDue(untilMs: number, after?: string): Promise<Page<DueItem>>;
}

/** The bytes [start, end). */
export interface ByteRange {
  readonly start: number;
  readonly end: number;
}

/** A store of immutable objects: no name is written with two contents. Names are `/`-separated `[A-Za-z0-9_.-]+`. */
export interface BlobStore {
  put(name: string, bytes: Uint8Array): Promise<void>;
  /** Returns undefined if the object does not exist. A `range` is clamped to the object's size, so it may be empty. */
  get(name: string, range?: ByteRange): Promise<Uint8Array | undefined>;
  /**
   * Lists the names under `prefix`, which ends in `/`, in byte order. `after` is the `next` of the previous page. The first
   * page starts after the name `startAfter`, and names from `endBefore` on may be omitted, because a versioned bucket is slow
   * to list through deleted objects. A page can be empty and still have a `next`.
   */
  list(prefix: string, after?: string, startAfter?: string, endBefore?: string): Promise<Page<string>>;
  /** Resolves only when all `names` have been deleted. */
  deleteAll(names: readonly string[]): Promise<void>;
}

/** Plain JSON. Equal jobs do the same work, so a queue may merge those that are due at the same time. */
export interface Job {
  readonly kind: string;
  readonly [argument: string]: string | number | boolean;
}

export interface ScheduledJob {
  readonly job: Job;
  /** At most 900,000, which is the limit of SQS. */
  readonly delayMs: number;
}

/**
 * Triggers background work, and holds no state of its own: a job may be lost, duplicated or late. A job never runs before
 * its delay has passed, on which the grace period between tiering and pruning relies.
 */
export interface JobQueue {
  schedule(jobs: readonly ScheduledJob[]): Promise<void>;
}
