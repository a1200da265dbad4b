import { MIB } from '../../common/bytes.ts';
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
import { meetsCondition, readPage } from '../item-operations.ts';
import { type ItemFile, queryRows, readRow, writeChange } from './item-file.ts';
import type { ItemIndex } from './item-index.ts';
import { assertEncodable, decodeRow, encodeKey, type RowChange } from './row-encoding.ts';

/**
 * Stores the items that processes other than the server write too, such as API keys. Only the server may use the journal,
 * so these items go directly to the index, whose transactions work across processes. Their values are always inline.
 */
export class SharedItemStore implements ItemStore {
  readonly maxValueBytes = 64 * MIB;
  private readonly index: ItemIndex;
  private readonly sharedPks: ReadonlySet<string>;

  constructor(index: ItemIndex, sharedPks: ReadonlySet<string>) {
    this.index = index;
    this.sharedPks = sharedPks;
  }

  isShared(pk: string): boolean {
    return this.sharedPks.has(pk);
  }

  async get(key: ItemKey): Promise<Item | undefined> {
    this.assertShared(key.pk);
    return this.index.withFile((file) => readRow(file, key) as Item | undefined);
  }

  async query(query: ItemQuery): Promise<Page<Item>> {
    this.assertShared(query.pk);
    return this.index.withFile((file) => readPage(queryRows(file, query) as Iterable<Item>, query.limit));
  }

  put(item: Item, condition: WriteCondition): Promise<WriteResult> {
    return this.write({ pk: item.pk, sk: item.sk, row: item }, condition);
  }

  delete({ pk, sk }: ItemKey, condition: WriteCondition | undefined): Promise<WriteResult> {
    return this.write({ pk, sk, row: undefined }, condition);
  }

  async putAll(items: readonly Item[]): Promise<void> {
    await Promise.all(items.map((row) => this.write({ pk: row.pk, sk: row.sk, row }, undefined)));
  }

  async deleteAll(keys: readonly ItemKey[]): Promise<void> {
    await Promise.all(keys.map((key) => this.delete(key, undefined)));
  }

  async listDue(): Promise<Page<DueItem>> {
    throw new RangeError('Only the server can list the due items of a data directory.');
  }

  async write(change: RowChange, condition: WriteCondition | undefined): Promise<WriteResult> {
    this.assertShared(change.pk);
    assertEncodable(change, change.row?.version);
    for (;;) {
      const result = await this.index.write((file) => this.tryWrite(file, change, condition));
      if (result) return result;
    }
  }

  /** Returns undefined if another writer changed the row between the evaluation of `condition` and the commit. */
  private async tryWrite(
    file: ItemFile,
    change: RowChange,
    condition?: WriteCondition,
  ): Promise<WriteResult | undefined> {
    const encodedKey = encodeKey(change);
    const entry = file.rows.getEntry(encodedKey);
    const current = entry && (decodeRow(change, entry) as Item);
    if (!meetsCondition(current, condition)) return { written: false, current };
    const apply = (): void => writeChange(file, change, current);
    const isApplied = await (entry
      ? file.rows.ifVersion(encodedKey, entry.version as number, apply)
      : file.rows.ifNoExists(encodedKey, apply));
    if (isApplied && !change.row) this.index.deletedRowCount++;
    return isApplied ? { written: true } : undefined;
  }

  private assertShared(pk: string): void {
    if (!this.isShared(pk)) throw new RangeError(`Only the server can access the items of the partition key "${pk}".`);
  }
}
