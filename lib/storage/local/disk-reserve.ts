import { randomBytes } from 'node:crypto';
import { statSync } from 'node:fs';
import { rm, statfs, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import pLimit from 'p-limit';
import { MIB } from '../../common/bytes.ts';
import { toDiskError } from './disk-errors.ts';

const RESERVE_BYTES = 4 * MIB;

/**
 * A file that occupies disk space, and is deleted when the disk is full. In an append-only journal a delete needs space too,
 * so without it a full disk would reject the very calls that drain a backlog or delete a topic.
 */
export class DiskReserve {
  private isHeld: boolean;
  private readonly path: string;
  private readonly runSerially = pLimit(1);

  constructor(path: string) {
    this.path = path;
    this.isHeld = statSync(path, { throwIfNoEntry: false })?.size === RESERVE_BYTES;
  }

  /** Runs `write` while the file exists, so that it cannot use the reserve's space. Creates the file if necessary. */
  runWhileHeld(write: () => Promise<void>): Promise<void> {
    return this.runSerially(() => (this.isHeld ? write() : this.createFile().then(write)));
  }

  /** Waits for the calls of `runWhileHeld` that have started. */
  release(): Promise<void> {
    return this.runSerially(() => this.deleteFile());
  }

  /** Throws `RESOURCE_EXHAUSTED` unless as much space again remains free. */
  private async createFile(): Promise<void> {
    try {
      const { bavail, bsize } = await statfs(dirname(this.path));
      if (bavail * bsize < 2 * RESERVE_BYTES)
        throw Object.assign(new Error('No space for the reserve.'), { code: 'ENOSPC' });
      // A file system that compresses would store zeros in no space.
      await writeFile(this.path, randomBytes(RESERVE_BYTES), { flush: true, mode: 0o600 });
      this.isHeld = true;
    } catch (cause) {
      await this.deleteFile();
      throw toDiskError(cause);
    }
  }

  private async deleteFile(): Promise<void> {
    this.isHeld = false;
    await rm(this.path, { force: true });
  }
}
