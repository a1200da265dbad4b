import { BackspoolError } from '../../common/errors.ts';
import { buildTextFrame, decodeFrame } from '../frame.ts';
import type { JournalPosition } from './commit-encoding.ts';
import { type ItemFile, readRow, writeChange } from './item-file.ts';
import type { ItemIndex } from './item-index.ts';
import { getValueLocation, type Row, type RowChange } from './row-encoding.ts';

const CHECKPOINT_KEY = { pk: 'journal', sk: 'checkpoints' };

/** Says how much of one journal the index contains. */
export interface Checkpoint {
  /** Random, in hexadecimal. Every commit starts with it. */
  readonly journalId: string;
  readonly position: JournalPosition;
  /** By journal file number, the total length of the values to which the index refers. A file without any is absent. */
  readonly liveBytes: ReadonlyMap<number, number>;
}

export type PerJournal<Value> = Readonly<Record<'entries' | 'records', Value>>;

/** One row of the index, which is committed together with the rows that it accounts for. */
export type Checkpoints = PerJournal<Checkpoint>;

type StoredCheckpoint = [journalId: string, fileNumber: number, offset: number, sequence: number, [number, number][]];

function encodeCheckpoint({ journalId, position, liveBytes }: Checkpoint): StoredCheckpoint {
  return [journalId, position.fileNumber, position.offset, position.sequence, [...liveBytes]];
}

function decodeCheckpoint([journalId, fileNumber, offset, sequence, liveBytes]: StoredCheckpoint): Checkpoint {
  return { journalId, position: { fileNumber, offset, sequence }, liveBytes: new Map(liveBytes) };
}

export function readCheckpoints(file: ItemFile): Checkpoints | undefined {
  const row = readRow(file, CHECKPOINT_KEY);
  if (!row) return undefined;
  const payload = decodeFrame(row.value as Uint8Array);
  if (!payload) {
    const message = 'The checkpoint in items/data.mdb is damaged. Restore the whole data directory from one backup.';
    throw new BackspoolError('DATA_LOSS', message);
  }
  const { entries, records }: PerJournal<StoredCheckpoint> = JSON.parse(payload.toString());
  return { entries: decodeCheckpoint(entries), records: decodeCheckpoint(records) };
}

function addLiveBytes(liveBytes: Map<number, number>, row: Row | undefined, sign: 1 | -1): void {
  const location = getValueLocation(row);
  if (!location) return;
  const total = (liveBytes.get(location.fileNumber) ?? 0) + sign * location.length;
  if (total === 0) liveBytes.delete(location.fileNumber);
  else liveBytes.set(location.fileNumber, total);
}

/** Writes `changes`, which are all those before the journals' positions that the index lacks, in one transaction. */
export function writeCheckpoints(
  index: ItemIndex,
  positions: PerJournal<Omit<Checkpoint, 'liveBytes'>>,
  changes: readonly RowChange[],
): Promise<Checkpoints> {
  return index.write(async (file) => {
    // Only log entries have external values.
    const liveBytes = new Map(readCheckpoints(file)?.entries.liveBytes);
    const storedRows = changes.map((change) => readRow(file, change));
    for (const [changeIndex, { row }] of changes.entries()) {
      addLiveBytes(liveBytes, storedRows[changeIndex], -1);
      addLiveBytes(liveBytes, row, 1);
    }
    const entries = { ...positions.entries, liveBytes };
    const records = { ...positions.records, liveBytes: new Map() };
    const stored = { entries: encodeCheckpoint(entries), records: encodeCheckpoint(records) };
    const row = { ...CHECKPOINT_KEY, version: '', value: buildTextFrame(JSON.stringify(stored)) };
    await file.root.batch(() => {
      for (const [changeIndex, change] of changes.entries()) writeChange(file, change, storedRows[changeIndex]);
      writeChange(file, { ...CHECKPOINT_KEY, row }, undefined);
    });
    index.deletedRowCount += changes.filter((change) => !change.row).length;
    return { entries, records };
  });
}
