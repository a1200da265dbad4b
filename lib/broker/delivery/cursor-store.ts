import type { ItemKey } from '../../common/ports.ts';
import type { Runtime } from '../../common/runtime.ts';
import type { Log } from '../../log/log.ts';
import { createContentionError, MAX_CONFLICTS } from '../../storage/record-store.ts';
import type { MetadataReader } from '../metadata/metadata-reader.ts';
import type { SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { assertAttached } from './attachment.ts';
import { CommandQueue } from './command-queue.ts';
import { type BacklogQuery, type PartialBacklog, readCursorBacklog } from './cursor-backlog.ts';
import { type CommandOptions, type CursorCommand, getStateInEpoch, type PrefetchedCursor } from './cursor-command.ts';
import { CursorCommitter, type QueuedCommand } from './cursor-committer.ts';
import type { CursorPages } from './cursor-pages.ts';
import { type CursorRecord, CursorRecordStore } from './cursor-records.ts';
import { CursorRepairer } from './cursor-repairs.ts';
import type { CursorState } from './cursor-state.ts';
import type { SubscriptionPartition } from './subscription-partition.ts';
import { CURSOR_PREFIX, getCursorKey } from './subscription-partition.ts';

/** Stores one cursor for each subscription partition. Commands that queue in this process share one write (group commit). */
export class CursorStore {
  private readonly subscriptionReader: MetadataReader<SubscriptionMetadata>;
  private readonly records: CursorRecordStore;
  private readonly repairer: CursorRepairer;
  private readonly committer: CursorCommitter;
  private readonly queue: CommandQueue<QueuedCommand>;

  constructor(runtime: Runtime, subscriptionReader: MetadataReader<SubscriptionMetadata>, log: Log) {
    this.subscriptionReader = subscriptionReader;
    this.records = new CursorRecordStore(runtime, log.reader);
    this.repairer = new CursorRepairer(log, subscriptionReader);
    this.committer = new CursorCommitter(runtime, subscriptionReader, this.records, this.repairer);
    this.queue = new CommandQueue(runtime, (key, commands, isImmediate) =>
      this.committer.commitBatch(key, commands, isImmediate),
    );
  }

  /** Queues `command`, and resolves with its result once its change is durable. */
  run<R>(
    subscriptionPartition: SubscriptionPartition,
    command: CursorCommand<R>,
    options: CommandOptions = {},
  ): Promise<R> {
    const key = getCursorKey(subscriptionPartition);
    return new Promise<R>((resolve, reject) => {
      const queued = { subscriptionPartition, command, options, resolve, reject } as QueuedCommand;
      this.queue.add(key, queued, options);
    });
  }

  /**
   * Starts reading a cursor, so that the read overlaps the caller's read of the subscription. Pass the result to `run`.
   * Returns undefined while a commit is in progress, which would outdate the read.
   */
  prefetch(subscriptionPartition: SubscriptionPartition): PrefetchedCursor | undefined {
    const key = getCursorKey(subscriptionPartition);
    if (this.queue.isActive(key)) return undefined;
    const read = this.records.get(key);
    // The caller may never await it, which would be an unhandled rejection.
    read.catch(() => undefined);
    return { pk: key.pk, read };
  }

  /** Returns the cursor as stored, in whichever epoch it is. */
  async readStored(key: ItemKey): Promise<CursorState | undefined> {
    return (await this.records.get(key))?.value;
  }

  /** Returns the cursor's state in the subscription's epoch. */
  async read(subscriptionPartition: SubscriptionPartition): Promise<CursorState> {
    return getStateInEpoch((await this.readRecord(subscriptionPartition))?.value, subscriptionPartition);
  }

  /** Returns the unacknowledged messages, delivered or not: all, or at least those that `query` selects. */
  async readBacklog(subscriptionPartition: SubscriptionPartition, query?: BacklogQuery): Promise<PartialBacklog> {
    await this.verify(subscriptionPartition);
    return this.readWithPages(subscriptionPartition, (state, pages) => readCursorBacklog(state, pages, query));
  }

  /** Returns the result of `read` for the cursor's state. Retries if the cursor changes while its pages are read. */
  async readWithPages<R>(
    subscriptionPartition: SubscriptionPartition,
    read: (state: CursorState, pages: CursorPages) => Promise<R>,
  ): Promise<R> {
    const key = getCursorKey(subscriptionPartition);
    let record = await this.readRecord(subscriptionPartition);
    while (true) {
      try {
        const state = getStateInEpoch(record?.value, subscriptionPartition);
        return await read(state, this.records.createPages(key, record));
      } catch (error) {
        await this.committer.repairIfInconsistent(subscriptionPartition, record, error);
        const current = await this.readRecord(subscriptionPartition);
        if (current?.version === record?.version) throw error;
        record = current;
      }
    }
  }

  /** Repairs the cursor if it is ahead of its log. Makes no storage call once this process has verified it. */
  async verify(subscriptionPartition: SubscriptionPartition): Promise<void> {
    const key = getCursorKey(subscriptionPartition);
    for (let retryCount = 0; retryCount < MAX_CONFLICTS; retryCount++) {
      if (this.repairer.isVerified(subscriptionPartition)) return;
      if (!(await this.committer.repairIfInconsistent(subscriptionPartition, await this.records.get(key)))) return;
    }
    throw createContentionError(subscriptionPartition.subscription.name);
  }

  async delete(subscriptionUid: string, partition: number): Promise<void> {
    await this.records.delete(`${CURSOR_PREFIX}#${subscriptionUid}#${partition}`);
  }

  /** A deleted cursor, or one whose delta pages are deleted, would read as a backlog that includes acknowledged messages. */
  private async readRecord(subscriptionPartition: SubscriptionPartition): Promise<CursorRecord | undefined> {
    const record = await this.records.get(getCursorKey(subscriptionPartition));
    if (!record || record.value.lostFromOffset !== undefined)
      await assertAttached(this.subscriptionReader, subscriptionPartition.subscription);
    return record;
  }
}
