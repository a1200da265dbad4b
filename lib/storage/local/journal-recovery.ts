/**
 * Replays the journal after a restart, and distinguishes its end from damage. The writer starts a commit only after the
 * previous one is durable, so only the last can be _torn_: incomplete and never acknowledged. An invalid commit is taken
 * for torn only if nothing shows that it was flushed, and if it looks like an interrupted write.
 */
import { BackspoolError } from '../../common/errors.ts';
import type { Checkpoint } from './checkpoint.ts';
import {
  type CommitHeader,
  decodeChanges,
  decodeHeader,
  HEADER_BYTES,
  isBodyIntact,
  type JournalPosition,
} from './commit-encoding.ts';
import type { JournalFiles } from './journal-files.ts';
import type { RowChange } from './row-encoding.ts';

const SECTOR_BYTES = 512;
const ZERO_SECTOR = Buffer.alloc(SECTOR_BYTES);

export interface ReplayOptions {
  readonly files: JournalFiles;
  readonly journalId: Buffer;
  apply(change: RowChange): void;
  /** Called for a commit whose keys are intact and whose external values are not. Reading such a value reports it too. */
  reportDamage(error: BackspoolError): void;
}

export interface ReplayedCommit extends Pick<CommitHeader, 'peerSequence'> {
  readonly position: JournalPosition;
}

export interface ReplayResult {
  readonly files: JournalFiles;
  readonly commits: readonly ReplayedCommit[];
  /** The position after the last commit. */
  readonly end: JournalPosition;
}

interface Replay extends ReplayOptions {
  readonly commits: ReplayedCommit[];
  readonly flushedSequence: number;
  readonly lastFileNumber: number;
}

function createDamageError(files: JournalFiles, { fileNumber, offset, sequence }: JournalPosition, detail: string) {
  const location = `The journal file ${files.getPath(fileNumber)} is damaged at byte ${offset}`;
  return new BackspoolError('DATA_LOSS', `${location}: commit ${sequence} ${detail}`);
}

function createUnusableCommitError(files: JournalFiles, position: JournalPosition, reason: string): BackspoolError {
  const recovery =
    'Restore the whole data directory from one backup. To discard the writes from that commit on instead, truncate the ' +
    `file to ${position.offset} bytes, and delete the later journal files and ${files.flushedPath}.`;
  return createDamageError(files, position, `${reason}. ${recovery}`);
}

/** True if the first `byteCount` of `bytes`, which start at the file offset `offset`, include a sector that was not written. */
function hasUnwrittenSector(bytes: Buffer, offset: number, byteCount: number): boolean {
  if (bytes.length < byteCount) return true;
  for (let start = 0, end = SECTOR_BYTES - (offset % SECTOR_BYTES); start < byteCount; end += SECTOR_BYTES) {
    const sector = bytes.subarray(start, end);
    if (sector.equals(ZERO_SECTOR.subarray(0, sector.length))) return true;
    start = end;
  }
  return false;
}

function hasLaterCommit(journalId: Buffer, bytes: Buffer, sequence: number): boolean {
  for (let index = bytes.indexOf(journalId); index >= 0; index = bytes.indexOf(journalId, index + 1)) {
    if ((decodeHeader(journalId, bytes.subarray(index))?.sequence ?? 0) > sequence) return true;
  }
  return false;
}

/** True if the invalid commit with which `bytes` starts is torn, or if `bytes` is only the unused end of a file. */
function isEndOfFile(replay: Replay, position: JournalPosition, bytes: Buffer): boolean {
  const header = decodeHeader(replay.journalId, bytes);
  // The next file normally continues with `position.sequence`. If it does not, the last file fails this check.
  const isKnownFlushed =
    position.fileNumber === replay.lastFileNumber ? position.sequence <= replay.flushedSequence : header !== undefined;
  return (
    !isKnownFlushed &&
    hasUnwrittenSector(bytes, position.offset, header?.byteCount ?? HEADER_BYTES) &&
    !hasLaterCommit(replay.journalId, bytes, position.sequence)
  );
}

/** Applies the commits of one file from `start` on, and returns the position after the last. */
async function replayFile(replay: Replay, start: JournalPosition): Promise<JournalPosition> {
  const { files, journalId } = replay;
  const length = (await files.readSize(start.fileNumber)) - start.offset;
  const contents = files.readValue({ ...start, length });
  for (let position = start; ;) {
    const bytes = contents.subarray(position.offset - start.offset);
    const header = decodeHeader(journalId, bytes);
    const changes = header?.sequence === position.sequence && decodeChanges(bytes, header, position);
    if (!changes || !isBodyIntact(bytes, position.offset, changes)) {
      if (isEndOfFile(replay, position, bytes)) return position;
      if (!changes) throw createUnusableCommitError(files, position, 'is missing or unreadable');
      replay.reportDamage(createDamageError(files, position, 'has a log entry that fails its checksum.'));
    }
    for (const change of changes) replay.apply(change);
    replay.commits.push({ position, peerSequence: header.peerSequence });
    position = { ...position, offset: position.offset + header.byteCount, sequence: position.sequence + 1 };
  }
}

/**
 * Throws if the journal is older than the index, as in a copy that was taken while a server ran. The writer would otherwise
 * extend the file with zeros and append to it, after which no other copy of the file could be restored.
 */
async function assertCheckpointInFile(files: JournalFiles, { fileNumber, offset }: JournalPosition): Promise<void> {
  const fileBytes = await files.readSize(fileNumber);
  if (fileBytes >= offset) return;
  throw new BackspoolError(
    'DATA_LOSS',
    `The journal file ${files.getPath(fileNumber)} is damaged: it has ${fileBytes} bytes, but the index refers to ${offset}. ` +
      'Restore the whole data directory from one backup. To continue without the missing writes instead, extend the ' +
      `file to ${offset} bytes with \`truncate\`, and delete the later journal files and ${files.flushedPath}.`,
  );
}

/** Reports each file that precedes the checkpoint, holds live values and is not among `fileNumbers`. */
function reportMissingValues(options: ReplayOptions, checkpoint: Checkpoint, fileNumbers: readonly number[]): void {
  for (const [fileNumber, byteCount] of checkpoint.liveBytes) {
    if (fileNumber >= checkpoint.position.fileNumber || fileNumbers.includes(fileNumber)) continue;
    const message = `The journal file ${options.files.getPath(fileNumber)} is missing, with ${byteCount} bytes of log entries.`;
    options.reportDamage(new BackspoolError('DATA_LOSS', message));
  }
}

/** Applies the commits from `checkpoint` on. Throws `DATA_LOSS` if one is lost. */
export async function replayJournal(options: ReplayOptions, checkpoint: Checkpoint): Promise<ReplayResult> {
  const { files } = options;
  const start = checkpoint.position;
  const fileNumbers = await files.listFileNumbers();
  reportMissingValues(options, checkpoint, fileNumbers);
  if (fileNumbers.includes(start.fileNumber)) await assertCheckpointInFile(files, start);
  const lastFileNumber = Math.max(start.fileNumber, fileNumbers.at(-1) ?? 0);
  const replay: Replay = {
    ...options,
    commits: [],
    lastFileNumber,
    flushedSequence: await files.readFlushedSequence(),
  };
  for (let position = start; ; position = { ...position, fileNumber: position.fileNumber + 1, offset: 0 }) {
    if (!fileNumbers.includes(position.fileNumber)) {
      throw new Error(
        `${files.getPath(position.fileNumber)} is missing. Restore the whole data directory from one backup.`,
      );
    }
    position = await replayFile(replay, position);
    if (position.fileNumber === lastFileNumber) return { files, commits: replay.commits, end: position };
  }
}

/**
 * Throws if a commit of `journal` follows one that `peer` lacks, as after the truncation of `peer` alone. Keeping it could
 * remove a dead letter from its source, for example, although its append to the dead-letter topic is gone.
 */
export function assertPeerCommitsExist(journal: ReplayResult, peer: ReplayResult): void {
  const dependent = journal.commits.find(({ peerSequence }) => peerSequence > peer.end.sequence);
  if (!dependent) return;
  const reason = `follows commit ${peer.end.sequence} of the journal in ${peer.files.directory}, which is missing`;
  throw createUnusableCommitError(journal.files, dependent.position, reason);
}
