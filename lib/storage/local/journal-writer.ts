import { constants } from 'node:fs';
import { type FileHandle, open } from 'node:fs/promises';
import { KIB, MIB } from '../../common/bytes.ts';
import { sumBy } from '../../common/collections.ts';
import { BackspoolError } from '../../common/errors.ts';
import { encodeCommit, type ItemWrite, type JournalPosition } from './commit-encoding.ts';
import { toDiskError } from './disk-errors.ts';
import { syncDirectory } from './file-blob-store.ts';
import type { JournalFiles } from './journal-files.ts';
import type { RowChange } from './row-encoding.ts';
import { SmallWriter } from './small-writer.ts';

const FILE_BYTES = 32 * MIB;
/** On Linux, O_DSYNC writes and flushes in one call. On macOS only `datasync` flushes the drive's cache. */
const HAS_DURABLE_WRITES = process.platform === 'linux';
const OPEN_FLAGS = constants.O_WRONLY | constants.O_CREAT | (HAS_DURABLE_WRITES ? constants.O_DSYNC : 0);
/**
 * A write that extends a file also waits for the file system's own journal, which takes about as long again and has a
 * long tail. So a run of small commits extends the file with zeros in advance. For large ones that would double the I/O.
 */
const PREALLOCATION = { bytes: MIB, maxCommitBytes: 32 * KIB, minCommitCount: 32 };
let zeroBytes: Buffer | undefined;

/** Appends commits to the journal's last file. The caller awaits each call before it makes the next. */
export class JournalWriter {
  private readonly files: JournalFiles;
  private readonly journalId: Buffer;
  private readonly smallWriter = new SmallWriter();
  private position: JournalPosition;
  /** Undefined until `prepareFile` has made sure that the file ends at `position`. */
  private handle: FileHandle | undefined;
  private fileBytes = 0;
  private smallCommitCount = 0;

  constructor(files: JournalFiles, journalId: Buffer, position: JournalPosition) {
    this.files = files;
    this.journalId = journalId;
    this.position = position;
  }

  getPosition(): JournalPosition {
    return this.position;
  }

  /** Resolves once `writes` are durable. They are recovered together or not at all. */
  async append(writes: readonly ItemWrite[], peerSequence: number): Promise<RowChange[]> {
    if (this.position.offset >= FILE_BYTES) await this.rotate();
    const handle = this.handle ?? (await this.prepareFile());
    const { fileNumber, offset, sequence } = this.position;
    const { buffers, changes } = encodeCommit(this.journalId, this.position, peerSequence, writes);
    const byteCount = sumBy(buffers, ({ length }) => length);
    try {
      await this.writeDurably(handle, buffers, byteCount);
    } catch (cause) {
      await this.discardFailedCommit(cause);
      throw toDiskError(cause);
    }
    this.position = { fileNumber, offset: offset + byteCount, sequence: sequence + 1 };
    this.files.writeFlushedSequence(sequence);
    return changes;
  }

  /** Continues in a new file, unless the current one is empty. */
  async rotate(): Promise<void> {
    // A torn or failed commit must not remain in a file that has a successor.
    if (!this.handle) await this.prepareFile();
    if (this.position.offset === 0) return;
    await this.close();
    this.position = { ...this.position, fileNumber: this.position.fileNumber + 1, offset: 0 };
    await this.prepareFile();
  }

  /**
   * Creates or opens the current file, removes whatever follows the last commit, and flushes the file and its directory
   * entry. After a process crash, that also makes durable the commits which recovery has read from the page cache.
   */
  async prepareFile(): Promise<FileHandle> {
    const { fileNumber, offset } = this.position;
    let handle: FileHandle | undefined;
    try {
      handle = await open(this.files.getPath(fileNumber), OPEN_FLAGS, 0o600);
      await handle.truncate(offset);
      await handle.sync();
      await syncDirectory(this.files.directory);
    } catch (cause) {
      await handle?.close();
      throw toDiskError(cause);
    }
    this.fileBytes = offset;
    this.handle = handle;
    return handle;
  }

  async close(): Promise<void> {
    const { handle } = this;
    this.handle = undefined;
    await handle?.close();
  }

  private async writeDurably(handle: FileHandle, buffers: Uint8Array[], byteCount: number): Promise<void> {
    const { offset } = this.position;
    this.smallCommitCount = byteCount <= PREALLOCATION.maxCommitBytes ? this.smallCommitCount + 1 : 0;
    const isSmallRun = this.smallCommitCount >= PREALLOCATION.minCommitCount;
    const extendsFile = offset + byteCount > this.fileBytes;
    if (isSmallRun && extendsFile) {
      zeroBytes ??= Buffer.alloc(PREALLOCATION.bytes);
      buffers.push(zeroBytes);
    }
    let bytesWritten =
      isSmallRun && !extendsFile && HAS_DURABLE_WRITES
        ? await this.smallWriter.write(handle, buffers, offset)
        : (await handle.writev(buffers, offset)).bytesWritten;
    // A short write has no error. Writing the remainder completes it, or fails with the cause.
    while (bytesWritten < byteCount) {
      const remainder = Buffer.concat(buffers, byteCount).subarray(bytesWritten);
      bytesWritten += (await handle.writev([remainder], offset + bytesWritten)).bytesWritten;
    }
    if (!HAS_DURABLE_WRITES) await handle.datasync();
    this.fileBytes = Math.max(this.fileBytes, offset + bytesWritten);
  }

  /** After a failed flush any part of the commit may be on disk. If it cannot be removed now, the next append tries again. */
  private async discardFailedCommit(cause: unknown): Promise<void> {
    try {
      await this.close();
      await this.prepareFile();
    } catch {
      throw new BackspoolError('UNAVAILABLE', 'A write to the data directory failed, and may still take effect.', {
        cause,
      });
    }
  }
}
