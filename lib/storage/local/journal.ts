import { setImmediate } from 'node:timers/promises';
import { MIB } from '../../common/bytes.ts';
import { hasStatus } from '../../common/errors.ts';
import type { Item, WriteCondition, WriteResult } from '../../common/ports.ts';
import { meetsCondition } from '../item-operations.ts';
import type { Checkpoint, PerJournal } from './checkpoint.ts';
import type { ItemWrite, JournalPosition } from './commit-encoding.ts';
import type { DiskReserve } from './disk-reserve.ts';
import type { ItemFile } from './item-file.ts';
import type { ItemIndex } from './item-index.ts';
import type { JournalFiles } from './journal-files.ts';
import { assertPeerCommitsExist, type ReplayOptions, type ReplayResult, replayJournal } from './journal-recovery.ts';
import { JournalWriter } from './journal-writer.ts';
import type { Memtable } from './memtable.ts';
import { formatKey, getValueLocation, type Row } from './row-encoding.ts';

/** A commit takes no further write once its values have this size. */
const COMMIT_BYTES = 16 * MIB;
const WRITTEN: WriteResult = { written: true };

/** What the journals of one store share. */
export interface JournalDependencies extends Pick<ReplayOptions, 'reportDamage'> {
  readonly index: ItemIndex;
  readonly memtable: Memtable;
  readonly reserve: DiskReserve;
}

export interface PendingWrite extends ItemWrite {
  /** Undefined for an unconditional put or delete. */
  readonly condition: WriteCondition | undefined;
  /** If true, the write may not use the space of the disk reserve. */
  readonly needsReserve: boolean;
  resolve(result: WriteResult): void;
  reject(error: unknown): void;
}

/**
 * A write-ahead log. It commits the writes that arrive during one commit together in the next (group commit), and applies
 * them to the memtable once they are flushed. Every write of a key must go to the same journal.
 */
export class Journal {
  readonly files: JournalFiles;
  lastCheckpoint: Checkpoint;
  /** The end of the commits that the memtable or the index contains. Its file exists. */
  position: JournalPosition;
  private readonly dependencies: JournalDependencies;
  private readonly writer: JournalWriter;
  private readonly pendingWrites: PendingWrite[] = [];
  private pendingRotation: PromiseWithResolvers<void> | undefined;
  /** Set while `runCommitLoop` runs. */
  private commitLoop: Promise<void> | undefined;
  /** The store's other journal. */
  private peer: Journal = this;

  private constructor(dependencies: JournalDependencies, checkpoint: Checkpoint, { files, end }: ReplayResult) {
    this.dependencies = dependencies;
    this.files = files;
    this.lastCheckpoint = checkpoint;
    this.writer = new JournalWriter(files, Buffer.from(checkpoint.journalId, 'hex'), end);
    this.position = end;
  }

  /** Replays the commits that follow `checkpoints` into the memtable. The caller closes `files` and the journals. */
  static async recoverAll(
    dependencies: JournalDependencies,
    files: PerJournal<JournalFiles>,
    checkpoints: PerJournal<Checkpoint>,
  ): Promise<PerJournal<Journal>> {
    const { memtable, reportDamage } = dependencies;
    const apply = memtable.apply.bind(memtable);
    const replay = (name: keyof typeof files): Promise<ReplayResult> => {
      const journalId = Buffer.from(checkpoints[name].journalId, 'hex');
      return replayJournal({ files: files[name], journalId, apply, reportDamage }, checkpoints[name]);
    };
    const [entryReplay, recordReplay] = [await replay('entries'), await replay('records')];
    assertPeerCommitsExist(entryReplay, recordReplay);
    assertPeerCommitsExist(recordReplay, entryReplay);
    const entries = new Journal(dependencies, checkpoints.entries, entryReplay);
    const records = new Journal(dependencies, checkpoints.records, recordReplay);
    entries.peer = records;
    records.peer = entries;
    await entries.writer.prepareFile();
    await records.writer.prepareFile().catch((error: unknown) => entries.close().then(() => Promise.reject(error)));
    return { entries, records };
  }

  enqueueWrite(write: PendingWrite): void {
    this.pendingWrites.push(write);
    this.commitLoop ??= this.runCommitLoop();
  }

  /** Starts a new file, so that the current one can be deleted after a checkpoint. */
  rotate(): Promise<void> {
    this.pendingRotation ??= Promise.withResolvers();
    this.commitLoop ??= this.runCommitLoop();
    return this.pendingRotation.promise;
  }

  /** `row` must belong to this journal. */
  loadItem(row: Row): Item {
    const location = getValueLocation(row);
    return location ? { ...row, value: this.files.readValue(location) } : (row as Item);
  }

  /** Commits the writes that are already queued. */
  async close(): Promise<void> {
    await this.commitLoop;
    await this.writer.close();
  }

  private async runCommitLoop(): Promise<void> {
    while (this.pendingWrites.length > 0 || this.pendingRotation) {
      // The writes of all requests in this iteration of the event loop join the commit.
      await setImmediate();
      if (this.pendingRotation) await this.runRotation(this.pendingRotation);
      const writes = this.takePendingWrites();
      await this.commitWithReserve(writes).catch((error: unknown) => {
        for (const write of writes) write.reject(error);
      });
    }
    this.commitLoop = undefined;
  }

  private async runRotation({ resolve, reject }: PromiseWithResolvers<void>): Promise<void> {
    this.pendingRotation = undefined;
    await this.writer.rotate().then(() => {
      this.position = this.writer.getPosition();
      resolve();
    }, reject);
  }

  private takePendingWrites(): PendingWrite[] {
    let [writeCount, byteCount] = [0, 0];
    while (writeCount < this.pendingWrites.length && byteCount < COMMIT_BYTES) {
      byteCount += this.pendingWrites[writeCount++]?.item?.value.length ?? 0;
    }
    return this.pendingWrites.splice(0, writeCount);
  }

  /** If the disk is full, rejects the writes that need the reserve, and commits the others in its space. */
  private async commitWithReserve(writes: readonly PendingWrite[]): Promise<void> {
    const { reserve } = this.dependencies;
    try {
      if (writes.some(({ needsReserve }) => needsReserve)) await reserve.runWhileHeld(() => this.commit(writes));
      else await this.commit(writes);
    } catch (error) {
      if (!hasStatus(error, 'RESOURCE_EXHAUSTED')) throw error;
      await reserve.release();
      for (const write of writes) if (write.needsReserve) write.reject(error);
      await this.commit(writes.filter(({ needsReserve }) => !needsReserve));
    }
  }

  private async commit(writes: readonly PendingWrite[]): Promise<void> {
    const { index, memtable } = this.dependencies;
    const lastWrites = new Map<string, PendingWrite>();
    const results = await index.withFile((file) => writes.map((write) => this.evaluate(file, write, lastWrites)));
    if (lastWrites.size > 0) {
      const changes = await this.writer.append([...lastWrites.values()], this.peer.position.sequence);
      for (const change of changes) memtable.apply(change);
      this.position = this.writer.getPosition();
    }
    for (const [writeIndex, write] of writes.entries()) write.resolve(results[writeIndex] as WriteResult);
  }

  /**
   * Evaluates the condition of `write` against the commit's earlier `lastWrites`, or else against the stored row. Records
   * it in `lastWrites` if it changes the key, and returns the result that it has if the commit succeeds.
   */
  private evaluate(file: ItemFile, write: PendingWrite, lastWrites: Map<string, PendingWrite>): WriteResult {
    const keyText = formatKey(write);
    const lastWrite = lastWrites.get(keyText);
    const current = lastWrite ? lastWrite.item : this.dependencies.memtable.readRow(file, write);
    if (!meetsCondition(current, write.condition))
      return { written: false, current: current && this.loadItem(current) };
    if (current || write.item) lastWrites.set(keyText, write);
    return WRITTEN;
  }
}
