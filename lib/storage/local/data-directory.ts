import { randomBytes } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { ItemStore } from '../../common/ports.ts';
import type { Runtime, Telemetry } from '../../common/runtime.ts';
import { type Checkpoint, type Checkpoints, readCheckpoints, writeCheckpoints } from './checkpoint.ts';
import { JOURNAL_ID_BYTES } from './commit-encoding.ts';
import { CompactionLock } from './compaction-lock.ts';
import { Compactor } from './compactor.ts';
import { lockDirectory } from './directory-lock.ts';
import { DiskReserve } from './disk-reserve.ts';
import { FileBlobStore, syncDirectory } from './file-blob-store.ts';
import { DATA_FILE, scanRows } from './item-file.ts';
import { ItemIndex } from './item-index.ts';
import { Journal } from './journal.ts';
import { JournalFiles } from './journal-files.ts';
import { JournalItemStore, type JournalStoreOptions } from './journal-item-store.ts';
import { runMaintenanceLoop } from './maintenance-loop.ts';
import { Memtable } from './memtable.ts';
import {
  beginMigration,
  completeMigration,
  FIRST_KEY,
  findFormat1Log,
  hasRows,
  isMigrationBegun,
} from './migration.ts';
import { acquireReaderLock } from './reader-lock.ts';
import { SharedItemStore } from './shared-item-store.ts';

export interface DataDirectoryOptions extends Pick<JournalStoreOptions, 'externalPkPrefix' | 'hasMessages'> {
  readonly directory: string;
  /** Opens the directory without the server's exclusive lock. Only the items of `sharedPks` are then accessible. */
  readonly shared: boolean;
  readonly sharedPks: ReadonlySet<string>;
  readonly telemetry: Pick<Telemetry, 'error'>;
}

export interface DataDirectory {
  readonly items: ItemStore;
  readonly blobs: FileBlobStore;
  /** Runs checkpoints and reclaims disk space until `signal` aborts. Undefined in shared mode. */
  readonly runMaintenance?: (signal: AbortSignal, runtime: Pick<Runtime, 'clock' | 'telemetry'>) => Promise<void>;
  close(): Promise<void>;
}

function createMissingFileError(path: string): Error {
  return new Error(`${path} is missing. Restore the whole data directory from one backup.`);
}

/** With a new index, maintenance would treat every message as belonging to a deleted topic, and delete it. */
async function assertIndexExists(directory: string, files: JournalFiles): Promise<void> {
  if (existsSync(join(directory, 'items', DATA_FILE))) return;
  const format1Log = findFormat1Log(directory);
  if ((await files.listFileNumbers()).length > 0 || (format1Log && (await hasRows(format1Log)))) {
    throw createMissingFileError(join('items', DATA_FILE));
  }
}

async function assertJournalIsEmpty(files: JournalFiles): Promise<void> {
  for (const fileNumber of await files.listFileNumbers()) {
    if ((await files.readSize(fileNumber)) > 0)
      throw createMissingFileError(`The checkpoint in ${join('items', DATA_FILE)}`);
  }
}

async function createJournal(files: JournalFiles): Promise<Omit<Checkpoint, 'liveBytes'>> {
  const position = { fileNumber: 1, offset: 0, sequence: 1 };
  await mkdir(files.directory, { recursive: true });
  await writeFile(files.getPath(position.fileNumber), '', { flush: true, mode: 0o600 });
  await Promise.all([files.directory, dirname(files.directory)].map(syncDirectory));
  return { journalId: randomBytes(JOURNAL_ID_BYTES).toString('hex'), position };
}

/** Gives an index without a checkpoint, which is new or has format 1, empty journals. */
async function createJournals(
  options: DataDirectoryOptions,
  index: ItemIndex,
  entryFiles: JournalFiles,
  recordFiles: JournalFiles,
): Promise<Checkpoints> {
  const { directory, sharedPks } = options;
  await Promise.all([entryFiles, recordFiles].map(assertJournalIsEmpty));
  if (!findFormat1Log(directory)) {
    // A new log would reuse offsets that the existing cursors count as acknowledged.
    const hasState = await index.withFile((file) => scanRows(file, FIRST_KEY).some(({ pk }) => !sharedPks.has(pk)));
    if (hasState) throw createMissingFileError(join('log', DATA_FILE));
  } else if (!isMigrationBegun(directory)) await beginMigration(directory);
  const positions = { entries: await createJournal(entryFiles), records: await createJournal(recordFiles) };
  return writeCheckpoints(index, positions, []);
}

/** Opens `directory`, which is created, migrated or recovered as needed. */
export async function openDataDirectory(options: DataDirectoryOptions): Promise<DataDirectory> {
  const { directory, shared, sharedPks, telemetry } = options;
  await mkdir(directory, { recursive: true, mode: 0o700 });
  await using resources = new AsyncDisposableStack();
  if (!shared) resources.defer(await lockDirectory(directory));
  const compactionLock = resources.adopt(new CompactionLock(directory), (lock) => lock.close());
  if (shared) await compactionLock.acquireShared();
  const blobs = await FileBlobStore.open(directory);
  const openJournalFiles = (path: string): JournalFiles =>
    resources.adopt(new JournalFiles(join(directory, path)), (files) => files.close());
  const [entryFiles, recordFiles] = [openJournalFiles('journal'), openJournalFiles(join('journal', 'records'))];
  await assertIndexExists(directory, entryFiles);
  const index = resources.adopt(new ItemIndex(join(directory, 'items')), (itemIndex) => itemIndex.close());
  // The first read would report a pid conflict with the server as a TypeError.
  if (shared) await index.withFile(({ root }) => acquireReaderLock(root)());
  await Promise.all([index.directory, directory, dirname(directory)].map(syncDirectory));
  const sharedItems = new SharedItemStore(index, sharedPks);
  const transferResources = (): DataDirectory['close'] => {
    const owned = resources.move();
    return () => owned.disposeAsync();
  };
  if (shared) return { items: sharedItems, blobs, close: transferResources() };

  await blobs.discardUploads();
  const checkpoints =
    (await index.withFile(readCheckpoints)) ?? (await createJournals(options, index, entryFiles, recordFiles));
  const dependencies = {
    index,
    memtable: new Memtable(),
    reserve: new DiskReserve(join(entryFiles.directory, 'reserve')),
    reportDamage: (error: Error): void => telemetry.error('journal-recovery', error),
  };
  const journals = await Journal.recoverAll(dependencies, { entries: entryFiles, records: recordFiles }, checkpoints);
  const items = new JournalItemStore({ ...options, ...dependencies, journals, sharedItems });
  resources.defer(() => items.close());
  if (isMigrationBegun(directory)) await completeMigration(directory, items);
  const compactor = new Compactor(index, compactionLock);
  return {
    items,
    blobs,
    runMaintenance: (signal, runtime) => runMaintenanceLoop(signal, items, compactor, runtime),
    close: transferResources(),
  };
}
