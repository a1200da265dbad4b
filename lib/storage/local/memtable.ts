import { LRUCache } from 'lru-cache';
import { findFirstIndex, getOrCreate } from '../../common/collections.ts';
import type { DueItem, ItemKey, ItemQuery, Page } from '../../common/ports.ts';
import { ABOVE_ASCII, DUE_PAGE_ITEMS, selectRange } from '../item-operations.ts';
import { type ItemFile, queryRows, readRow } from './item-file.ts';
import { decodeDueKey, encodeDueKey, formatKey, type Row, type RowChange } from './row-encoding.ts';

/** The estimated heap size of a change, without its value. */
const CHANGE_OVERHEAD_BYTES = 400;

const RECENT_ROW_BYTES = 1024 * 1024;

function estimateBytes({ row }: Pick<RowChange, 'row'>): number {
  return CHANGE_OVERHEAD_BYTES + (row?.value instanceof Uint8Array ? row.value.length : 0);
}

/** The latest change of each key that is durable in the journal and not yet in the index. Reads merge it with the index. */
export class Memtable {
  /** The estimated memory that the changes use. */
  byteCount = 0;
  /** Each partition key's changes, ordered by sort key. */
  private readonly changesByPk = new Map<string, RowChange[]>();
  /** Rows of the index that have not changed since they were read. Every pull and ack reads its subscription's row. */
  private readonly recentRows = new LRUCache<string, Row>({
    maxSize: RECENT_ROW_BYTES,
    sizeCalculation: (row) => estimateBytes({ row }),
  });

  apply(change: RowChange): void {
    this.recentRows.delete(formatKey(change));
    const changes = getOrCreate(this.changesByPk, change.pk, () => []);
    const index = findFirstIndex(changes, ({ sk }) => sk >= change.sk);
    const previous = changes[index];
    this.byteCount += estimateBytes(change);
    if (previous?.sk === change.sk) {
      this.byteCount -= estimateBytes(previous);
      changes[index] = change;
    } else changes.splice(index, 0, change);
  }

  listChanges(): RowChange[] {
    return [...this.changesByPk.values()].flat();
  }

  /** Removes those of `checkpointed` that no later change has replaced. */
  removeAll(checkpointed: readonly RowChange[]): void {
    const removed = new Set(checkpointed);
    const remaining = this.listChanges().filter((change) => !removed.has(change));
    this.changesByPk.clear();
    this.byteCount = 0;
    for (const change of remaining) this.apply(change);
  }

  /** No other process may write `key`. */
  readRow(file: ItemFile, key: ItemKey): Row | undefined {
    const change = this.findChange(key);
    if (change) return change.row;
    const keyText = formatKey(key);
    const recentRow = this.recentRows.get(keyText);
    if (recentRow) return recentRow;
    const row = readRow(file, key);
    if (row) this.recentRows.set(keyText, row);
    return row;
  }

  /** Yields the rows that `query` selects, without its `limit`. */
  *queryRows(file: ItemFile, query: ItemQuery): Generator<Row> {
    const changes = selectRange(this.changesByPk.get(query.pk) ?? [], query);
    const rows = changes.filter(({ row }) => row !== undefined).map(({ row }) => row as Row);
    let changedRow = rows.next().value;
    for (const storedRow of queryRows(file, query)) {
      while (changedRow && (query.reverse ? changedRow.sk >= storedRow.sk : changedRow.sk <= storedRow.sk)) {
        yield changedRow;
        changedRow = rows.next().value;
      }
      if (!this.findChange(storedRow)) yield storedRow;
    }
    if (changedRow) yield changedRow;
    yield* rows;
  }

  listDue({ dueIndex }: ItemFile, untilMs: number, after: string | undefined): Page<DueItem> {
    const start = after === undefined ? encodeDueKey(0, '') : Buffer.from(after, 'base64');
    const dueKeys: Buffer[] = [];
    for (const dueKey of dueIndex.getKeys({ start, end: encodeDueKey(untilMs, ABOVE_ASCII), exclusiveStart: true })) {
      if (!this.findChange(decodeDueKey(dueKey)) && dueKeys.push(dueKey) === DUE_PAGE_ITEMS) break;
    }
    for (const { row } of this.listChanges()) {
      const dueKey = row?.dueAtMs !== undefined && row.dueAtMs <= untilMs && encodeDueKey(row.dueAtMs, formatKey(row));
      if (dueKey && dueKey.compare(start) > 0) dueKeys.push(dueKey);
    }
    const page = dueKeys.sort(Buffer.compare).slice(0, DUE_PAGE_ITEMS);
    return { items: page.map(decodeDueKey), next: page[DUE_PAGE_ITEMS - 1]?.toString('base64') };
  }

  private findChange({ pk, sk }: ItemKey): RowChange | undefined {
    const changes = this.changesByPk.get(pk);
    const change = changes?.[findFirstIndex(changes, (candidate) => candidate.sk >= sk)];
    return change?.sk === sk ? change : undefined;
  }
}
