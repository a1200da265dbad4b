import { setImmediate } from 'node:timers/promises';
import { MIB } from '../../common/bytes.ts';
import type { Item, ItemKey } from '../../common/ports.ts';
import { MINUTE, SECOND } from '../../common/time.ts';
import { scanRows } from './item-file.ts';
import type { Journal } from './journal.ts';
import type { JournalItemStore } from './journal-item-store.ts';
import { getValueLocation, type Row } from './row-encoding.ts';

/** A file takes commits for at most this long, so that its entries are pruned at about the same time. */
const ROTATION_INTERVAL_MS = MINUTE;
/** From this age on, a file is deleted as soon as it may hold deleted data. Pruning has emptied most files by then. */
const MAX_FILE_AGE_MS = 4 * MINUTE;
const RELOCATION_INTERVAL_MS = 20 * SECOND;
/** A relocation yields to the event loop after it has scanned this many rows or read this many bytes. */
const CHUNK_ROWS = 1000;
const CHUNK_BYTES = 2 * MIB;

/** The state of the store when the cleaner first saw a file. */
interface FileOrigin {
  readonly timeMs: number;
  readonly deletedRowCount: number;
}

/** Deletes a journal's files that the index no longer refers to, and first relocates the live values of sparse or old ones. */
export class JournalCleaner {
  private readonly store: JournalItemStore;
  private readonly journal: Journal;
  private readonly origins = new Map<number, FileOrigin>();
  private nextRelocationAtMs = RELOCATION_INTERVAL_MS;

  constructor(store: JournalItemStore, journal: Journal) {
    this.store = store;
    this.journal = journal;
  }

  /** `nowMs` is the time since the store was opened. */
  async clean(nowMs: number, signal: AbortSignal): Promise<void> {
    const { store, journal, origins } = this;
    await this.registerFiles(nowMs);
    await this.deleteUnreferencedFiles();
    const { fileNumber, offset } = journal.position;
    const activeMs = nowMs - (origins.get(fileNumber)?.timeMs ?? nowMs);
    if (offset === 0) origins.set(fileNumber, { timeMs: nowMs, deletedRowCount: store.index.deletedRowCount });
    else if (activeMs >= ROTATION_INTERVAL_MS) await journal.rotate();
    if (nowMs < this.nextRelocationAtMs) return;
    this.nextRelocationAtMs = nowMs + RELOCATION_INTERVAL_MS;
    const fileNumbers = await this.selectFilesToRelocate(nowMs);
    if (fileNumbers.size > 0) await this.relocateValues(fileNumbers, signal);
  }

  private async registerFiles(timeMs: number): Promise<void> {
    const { journal, origins } = this;
    if (origins.has(journal.position.fileNumber)) return;
    // The deletions of earlier processes are not recorded, so any of their files may hold deleted data.
    const deletedRowCount = origins.size === 0 ? -1 : (origins.values().toArray().at(-1) as FileOrigin).deletedRowCount;
    for (const fileNumber of await journal.files.listFileNumbers()) {
      if (!origins.has(fileNumber)) origins.set(fileNumber, { timeMs, deletedRowCount });
    }
  }

  private async deleteUnreferencedFiles(): Promise<void> {
    const { position, liveBytes } = this.journal.lastCheckpoint;
    for (const fileNumber of this.origins.keys()) {
      if (fileNumber >= position.fileNumber || liveBytes.has(fileNumber)) continue;
      await this.journal.files.deleteFile(fileNumber);
      this.origins.delete(fileNumber);
    }
  }

  private async selectFilesToRelocate(nowMs: number): Promise<Set<number>> {
    const { files, lastCheckpoint } = this.journal;
    const { index } = this.store;
    const fileNumbers = new Set<number>();
    for (const [fileNumber, { timeMs, deletedRowCount }] of this.origins) {
      const liveBytes = lastCheckpoint.liveBytes.get(fileNumber);
      if (fileNumber >= lastCheckpoint.position.fileNumber || liveBytes === undefined) continue;
      const isOverdue = nowMs - timeMs >= MAX_FILE_AGE_MS && deletedRowCount !== index.deletedRowCount;
      // Without the margin, the file that receives a few relocated values would itself be sparse.
      if (isOverdue || (await files.readSize(fileNumber)) > 2 * liveBytes + 2 * MIB) fileNumbers.add(fileNumber);
    }
    return fileNumbers;
  }

  /** Writes the items whose values are in `fileNumbers` again, unchanged, which appends those values to the current file. */
  private async relocateValues(fileNumbers: ReadonlySet<number>, signal: AbortSignal): Promise<void> {
    const { store } = this;
    let afterKey: ItemKey | undefined = { pk: store.externalPkPrefix, sk: '' };
    while (afterKey && !signal.aborted) {
      const startKey: ItemKey = afterKey;
      const { items, lastKey } = await store.index.withFile((file) =>
        this.readChunk(scanRows(file, startKey), fileNumbers),
      );
      // The condition fails if the item has been replaced or deleted since the checkpoint.
      await Promise.all([setImmediate(), ...items.map((item) => store.put(item, item))]);
      if (store.isCheckpointUrgent()) await store.checkpoint();
      afterKey = lastKey;
    }
  }

  private readChunk(rows: Generator<Row>, fileNumbers: ReadonlySet<number>): { items: Item[]; lastKey?: ItemKey } {
    const items: Item[] = [];
    let [rowCount, byteCount] = [0, 0];
    for (const row of rows) {
      if (!row.pk.startsWith(this.store.externalPkPrefix)) break;
      const location = getValueLocation(row);
      if (location && fileNumbers.has(location.fileNumber)) {
        const value = this.journal.files.readValue(location);
        // The value of a truncated file keeps its location, so that restoring the file recovers it.
        if (value.length === location.length) items.push({ ...row, value });
        byteCount += value.length;
      }
      if (++rowCount === CHUNK_ROWS || byteCount >= CHUNK_BYTES) return { items, lastKey: row };
    }
    return { items };
  }
}
