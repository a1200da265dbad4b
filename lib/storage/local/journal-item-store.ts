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
import { readPage } from '../item-operations.ts';
import { type PerJournal, writeCheckpoints } from './checkpoint.ts';
import { createClosedError, type ItemIndex } from './item-index.ts';
import type { Journal } from './journal.ts';
import type { Memtable } from './memtable.ts';
import { assertEncodable } from './row-encoding.ts';
import type { SharedItemStore } from './shared-item-store.ts';

/** A shorter value is copied to the index, so that the header of an idle partition's last entry retains no journal file. */
const MIN_EXTERNAL_BYTES = 512;
const URGENT_MEMTABLE_BYTES = MIB;
/** At this size of the memtable, writes wait for a checkpoint. */
const MAX_MEMTABLE_BYTES = 64 * MIB;

export interface JournalStoreOptions {
  readonly index: ItemIndex;
  /** Holds what the journals have replayed. */
  readonly memtable: Memtable;
  readonly journals: PerJournal<Journal>;
  readonly sharedItems: SharedItemStore;
  /**
   * Selects the items of `journals.entries`. Their values stay in it, and the index holds their location. They must be
   * checksummed frames.
   */
  readonly externalPkPrefix: string;
  /** True if `item` is a log entry with messages, and so a frame. A full disk rejects new ones before any other write. */
  hasMessages(item: Item): boolean;
}

/**
 * The server's item store. A write is appended to a _journal_ and flushed before it resolves. Log entries have a journal of
 * their own, so that a lease or an ack does not wait for the flush of megabytes of messages. Committed changes wait in the
 * memtable until a checkpoint writes them to the index, which no caller waits for.
 */
export class JournalItemStore implements ItemStore {
  readonly maxValueBytes = 64 * MIB;
  readonly index: ItemIndex;
  readonly journals: readonly [entryJournal: Journal, recordJournal: Journal];
  readonly externalPkPrefix: string;
  private readonly options: JournalStoreOptions;
  private readonly memtable: Memtable;
  /** Resolves when the last queued checkpoint or compaction has ended. */
  private indexQueue: Promise<unknown> = Promise.resolve();
  /** The checkpoint that writes wait for while the memtable is full. */
  private blockingCheckpoint: Promise<void> | undefined;
  private isClosed = false;

  /** The caller closes `options.index`. */
  constructor(options: JournalStoreOptions) {
    this.options = options;
    this.index = options.index;
    this.journals = [options.journals.entries, options.journals.records];
    this.externalPkPrefix = options.externalPkPrefix;
    this.memtable = options.memtable;
  }

  get(key: ItemKey): Promise<Item | undefined> {
    const { sharedItems } = this.options;
    if (sharedItems.isShared(key.pk)) return sharedItems.get(key);
    return this.index.withFile((file) => {
      const row = this.memtable.readRow(file, key);
      return row && this.getJournal(key.pk).loadItem(row);
    });
  }

  query(query: ItemQuery): Promise<Page<Item>> {
    const journal = this.getJournal(query.pk);
    return this.index.withFile((file) => {
      const items = this.memtable.queryRows(file, query).map((row) => journal.loadItem(row));
      return readPage(items, query.limit);
    });
  }

  put(item: Item, condition: WriteCondition): Promise<WriteResult> {
    return this.write(item, item, condition);
  }

  delete(key: ItemKey, condition: { readonly version: string }): Promise<WriteResult> {
    return this.write(key, undefined, condition);
  }

  async putAll(items: readonly Item[]): Promise<void> {
    await Promise.all(items.map((item) => this.write(item, item, undefined)));
  }

  async deleteAll(keys: readonly ItemKey[]): Promise<void> {
    await Promise.all(keys.map((key) => this.write(key, undefined, undefined)));
  }

  listDue(untilMs: number, after?: string): Promise<Page<DueItem>> {
    return this.index.withFile((file) => this.memtable.listDue(file, untilMs, after));
  }

  getJournal(pk: string): Journal {
    return pk.startsWith(this.externalPkPrefix) ? this.options.journals.entries : this.options.journals.records;
  }

  /** True if delaying the next checkpoint would make it, or the replay after a crash, take long. */
  isCheckpointUrgent(): boolean {
    const hasRotated = ({ position, lastCheckpoint }: Journal): boolean =>
      position.fileNumber > lastCheckpoint.position.fileNumber;
    return this.journals.some(hasRotated) || this.memtable.byteCount >= URGENT_MEMTABLE_BYTES;
  }

  /** Writes the memtable to the index. Commits continue meanwhile. */
  checkpoint(): Promise<void> {
    return this.runBetweenCheckpoints(async () => {
      const [entryJournal, recordJournal] = this.journals;
      if (this.journals.every(({ position, lastCheckpoint }) => position === lastCheckpoint.position)) return;
      const changes = this.memtable.listChanges();
      const { entries, records } = await writeCheckpoints(
        this.index,
        {
          entries: { ...entryJournal.lastCheckpoint, position: entryJournal.position },
          records: { ...recordJournal.lastCheckpoint, position: recordJournal.position },
        },
        changes,
      );
      entryJournal.lastCheckpoint = entries;
      recordJournal.lastCheckpoint = records;
      this.memtable.removeAll(changes);
    });
  }

  runBetweenCheckpoints<T>(operation: () => Promise<T>): Promise<T> {
    const result = this.indexQueue.then(operation);
    this.indexQueue = result.catch(() => undefined);
    return result;
  }

  /** Commits the writes that are already queued. Later writes fail with `UNAVAILABLE`. */
  async close(): Promise<void> {
    this.isClosed = true;
    await Promise.all(this.journals.map((journal) => journal.close()));
    // If the checkpoint fails, as on a full disk, the next start replays the journals.
    await this.checkpoint().catch(() => undefined);
  }

  private write(key: ItemKey, item: Item | undefined, condition?: WriteCondition): Promise<WriteResult> {
    const { pk, sk } = key;
    const { sharedItems, journals, hasMessages } = this.options;
    // Such a write would abort a running compaction, so it waits for that.
    if (sharedItems.isShared(pk))
      return this.indexQueue.then(() => sharedItems.write({ pk, sk, row: item }, condition));
    if (this.memtable.byteCount >= MAX_MEMTABLE_BYTES && !this.isClosed) {
      this.blockingCheckpoint ??= this.checkpoint().finally(() => (this.blockingCheckpoint = undefined));
      return this.blockingCheckpoint.then(() => this.write(key, item, condition));
    }
    return new Promise((resolve, reject) => {
      if (this.isClosed) throw createClosedError();
      assertEncodable(key, item?.version);
      const journal = this.getJournal(pk);
      const isExternal = (item?.value.length ?? 0) >= MIN_EXTERNAL_BYTES && journal === journals.entries;
      const isNewFrame = condition === 'absent' && item !== undefined && hasMessages(item);
      const needsReserve = isExternal || isNewFrame;
      journal.enqueueWrite({ pk, sk, item, isExternal, isNewFrame, needsReserve, condition, resolve, reject });
    });
  }
}
