/** The item and blob stores of the emulator. They hold their data in memory, so nothing is durable. */
import { setImmediate } from 'node:timers/promises';
import { MIB } from '../../common/bytes.ts';
import { findFirstIndex } from '../../common/collections.ts';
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
import { DUE_PAGE_ITEMS, meetsCondition, readPage, selectRange } from '../item-operations.ts';
import { formatKey } from '../local/row-encoding.ts';

/** Each write first yields to the event loop, so that concurrent calls share writes and no loop starves network I/O. */
export class MemoryItemStore implements ItemStore {
  readonly maxValueBytes = 64 * MIB;
  /** Each partition key's items, ordered by sort key. */
  private readonly itemsByPk = new Map<string, Item[]>();
  private readonly dueItems = new Set<Item>();

  async get(key: ItemKey): Promise<Item | undefined> {
    return this.findItem(key).item;
  }

  async query(query: ItemQuery): Promise<Page<Item>> {
    return readPage(selectRange(this.itemsByPk.get(query.pk) ?? [], query), query.limit);
  }

  async put(item: Item, condition: WriteCondition): Promise<WriteResult> {
    await setImmediate();
    // The caller may reuse its buffer after the write.
    return this.writeIf(condition, item, { ...item, value: Buffer.from(item.value) });
  }

  async delete(key: ItemKey, condition: { readonly version: string }): Promise<WriteResult> {
    await setImmediate();
    return this.writeIf(condition, key, undefined);
  }

  async putAll(items: readonly Item[]): Promise<void> {
    await setImmediate();
    for (const item of items) this.write(item, { ...item, value: Buffer.from(item.value) });
  }

  async deleteAll(keys: readonly ItemKey[]): Promise<void> {
    await setImmediate();
    for (const key of keys) this.write(key, undefined);
  }

  async listDue(untilMs: number, after = ''): Promise<Page<DueItem>> {
    const dueItems = [...this.dueItems].filter(
      (item) => (item.dueAtMs as number) <= untilMs && formatKey(item) > after,
    );
    const items = dueItems.sort((a, b) => (formatKey(a) < formatKey(b) ? -1 : 1)).slice(0, DUE_PAGE_ITEMS) as DueItem[];
    return {
      items: items.map(({ pk, sk, dueAtMs }) => ({ pk, sk, dueAtMs })),
      next: dueItems.length > items.length ? formatKey(items.at(-1) as DueItem) : undefined,
    };
  }

  private findItem({ pk, sk }: ItemKey): { sortedItems: Item[]; index: number; item: Item | undefined } {
    const sortedItems = this.itemsByPk.get(pk) ?? [];
    const index = findFirstIndex(sortedItems, (item) => item.sk >= sk);
    return { sortedItems, index, item: sortedItems[index]?.sk === sk ? sortedItems[index] : undefined };
  }

  private writeIf(condition: WriteCondition, key: ItemKey, replacement: Item | undefined): WriteResult {
    const current = this.findItem(key).item;
    if (!meetsCondition(current, condition)) return { written: false, current };
    this.write(key, replacement);
    return { written: true };
  }

  private write(key: ItemKey, replacement: Item | undefined): void {
    const { sortedItems, index, item } = this.findItem(key);
    sortedItems.splice(index, item ? 1 : 0, ...(replacement ? [replacement] : []));
    if (sortedItems.length === 0) this.itemsByPk.delete(key.pk);
    else this.itemsByPk.set(key.pk, sortedItems);
    if (item) this.dueItems.delete(item);
    if (replacement?.dueAtMs !== undefined) this.dueItems.add(replacement);
  }
}

export class MemoryBlobStore implements BlobStore {
  private readonly bytesByName = new Map<string, Buffer>();

  async put(name: string, bytes: Uint8Array): Promise<void> {
    this.bytesByName.set(name, Buffer.from(bytes));
  }

  async get(name: string, range?: ByteRange): Promise<Uint8Array | undefined> {
    return this.bytesByName.get(name)?.subarray(range?.start, range?.end);
  }

  async list(prefix: string, after?: string, startAfter = ''): Promise<Page<string>> {
    const names = this.bytesByName.keys().filter((name) => name.startsWith(prefix) && name > (after ?? startAfter));
    return { items: [...names].sort() };
  }

  async deleteAll(names: readonly string[]): Promise<void> {
    for (const name of names) this.bytesByName.delete(name);
  }
}
