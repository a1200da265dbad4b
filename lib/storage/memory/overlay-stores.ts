/** Copy-on-write views of real stores, for dry runs. Reads see the base store, and writes stay in memory. */
import { getOrCreate } from '../../common/collections.ts';
import type {
  BlobStore,
  ByteRange,
  DueItem,
  Item,
  ItemKey,
  ItemQuery,
  ItemStore,
  Page,
  WriteCondition,
  WriteResult,
} from '../../common/ports.ts';
import { formatKey } from '../local/row-encoding.ts';
import { MemoryBlobStore, MemoryItemStore } from './memory-stores.ts';
import { ReadAheadReader } from './read-ahead-reader.ts';

/** Copies each item into memory when it is first used. From then on, only the copy counts. */
export class OverlayItemStore implements ItemStore {
  readonly maxValueBytes: number;
  private readonly base: ItemStore;
  private readonly copies = new MemoryItemStore();
  private readonly copyCompletionByKey = new Map<string, Promise<unknown>>();
  private readonly readersByPk = new Map<string, ReadAheadReader>();
  private readonly newTokens: ReadonlySet<string>;

  /** `newTokens` are the random tokens that the dry run has generated. The base store has no key that contains one. */
  constructor(base: ItemStore, newTokens: ReadonlySet<string>) {
    this.base = base;
    this.newTokens = newTokens;
    this.maxValueBytes = base.maxValueBytes;
  }

  async get(key: ItemKey): Promise<Item | undefined> {
    await this.copyOnce(key);
    return this.copies.get(key);
  }

  async query(query: ItemQuery): Promise<Page<Item>> {
    if (this.hasNewToken(query.pk)) return this.copies.query(query);
    const { items, next } = await this.base.query(query);
    await Promise.all(items.map((item) => this.copyOnce(item, item)));
    // Beyond `next`, the base store may have items that are not yet copied.
    const bound = next === undefined ? {} : { [query.reverse ? 'from' : 'to']: next };
    const page = await this.copies.query({ ...query, ...bound });
    return { items: page.items, next: page.next ?? next };
  }

  async put(item: Item, condition: WriteCondition): Promise<WriteResult> {
    await this.copyOnce(item);
    return this.copies.put(item, condition);
  }

  async delete(key: ItemKey, condition: { readonly version: string }): Promise<WriteResult> {
    await this.copyOnce(key);
    return this.copies.delete(key, condition);
  }

  async putAll(items: readonly Item[]): Promise<void> {
    await Promise.all(items.map((item) => this.copyOnce(item)));
    return this.copies.putAll(items);
  }

  async deleteAll(keys: readonly ItemKey[]): Promise<void> {
    await Promise.all(keys.map((key) => this.copyOnce(key)));
    return this.copies.deleteAll(keys);
  }

  /** Lists only the items that have been copied. A dry run does no background work. */
  listDue(untilMs: number, after?: string): Promise<Page<DueItem>> {
    return this.copies.listDue(untilMs, after);
  }

  private readBaseItem({ pk, sk }: ItemKey): Promise<Item | undefined> {
    return getOrCreate(this.readersByPk, pk, () => new ReadAheadReader(this.base, pk)).get(sk);
  }

  private hasNewToken(keyText: string): boolean {
    return keyText.split(/[# ]/).some((part) => this.newTokens.has(part));
  }

  /** `baseItem` saves the read if the caller has the item already. */
  private copyOnce(key: ItemKey, baseItem?: Item): Promise<unknown> | undefined {
    if (this.hasNewToken(`${key.pk} ${key.sk}`)) return undefined;
    return this.copyCompletionByKey.get(formatKey(key)) ?? this.startCopy(key, baseItem);
  }

  private startCopy({ pk, sk }: ItemKey, baseItem: Item | undefined): Promise<unknown> {
    const completion = Promise.resolve(baseItem ?? this.readBaseItem({ pk, sk })).then(
      (item) => item && this.copies.put(item, 'absent'),
    );
    this.copyCompletionByKey.set(formatKey({ pk, sk }), completion);
    return completion;
  }
}

/** `list` and `deleteAll` concern only the objects in memory. Only background work needs more. */
export class OverlayBlobStore extends MemoryBlobStore {
  private readonly base: BlobStore;

  constructor(base: BlobStore) {
    super();
    this.base = base;
  }

  override async get(name: string, range?: ByteRange): Promise<Uint8Array | undefined> {
    return (await super.get(name, range)) ?? this.base.get(name, range);
  }
}
