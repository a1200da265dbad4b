import { createLruCache } from '../common/cache.ts';
import { hasStatus } from '../common/errors.ts';
import { createResourceEmitter } from '../common/events.ts';
import type { Runtime } from '../common/runtime.ts';
import { MINUTE } from '../common/time.ts';
import type { RecordStore } from '../storage/record-store.ts';
import type { AppendBatch, AppendResult } from './append-request.ts';
import { BatchObjectCache } from './batch-object-cache.ts';
import { BodyLoader } from './body-loader.ts';
import { createDamageReporter, type DamageReporter } from './errors.ts';
import { GroupCommit } from './group-commit.ts';
import { getRoutingHash, hashKey, type KeyHash, type KeyRun, NO_KEY_HASH } from './key-hash.ts';
import { getCurrentGeneration, type LogMetadata, LogMetadataStore } from './log-metadata.ts';
import { formatMessageIds } from './message-ids.ts';
import {
  type AppendIntent,
  getPartitionCacheKey,
  getPartitionDepth,
  getRootPartition,
  type PartitionRef,
  PRIVATE_PARTITION,
  routeToPartition,
} from './position.ts';
import { LogReader } from './reader.ts';
import { LogRepairs } from './repairs.ts';
import { LogSealer } from './sealer.ts';
import { SegmentStore } from './segments.ts';
import { createManifestStore, type Manifest } from './shared-objects/manifest.ts';
import { SharedObjectUploader } from './shared-objects/uploader.ts';
import { TailProbe } from './tail-probe.ts';
import { WatermarkStore } from './watermarks.ts';
import { PartitionWriter } from './writer.ts';

export type AppendOnceResult =
  /** This call or an earlier one appended the batch. */
  | { readonly outcome: 'stored'; readonly messageIds: string[] }
  /**
   * The batch is not in the log and never will be: an empty batch has the token, the partition is sealed, or another
   * entry is at `from` of an exclusive intent.
   */
  | { readonly outcome: 'aborted' }
  /**
   * Entries from `from` on have expired, so the search is incomplete. If the intent is still open and a pin protected it,
   * they expired before the intent was stored, so they did not hold the token. The caller can then retry with
   * `renewedIntent`, which starts at the log start.
   */
  | { readonly outcome: 'expired'; readonly renewedIntent: AppendIntent };

/**
 * How long routing may use cached log metadata. A stale copy only sends an append to a sealed partition,
 * and that refreshes the cache.
 */
export const LOG_METADATA_MAX_AGE_MS = 5 * MINUTE;
/** How often one append without an ordering key responds to a conflict by selecting a partition again. */
const MAX_REROUTES = 3;
const MAX_CACHED_WRITERS = 256;

/** One worker's access to all logs. It routes each append to a PartitionWriter, and holds the readers and their caches. */
export class Log {
  readonly runtime: Runtime;
  readonly metadata: LogMetadataStore;
  readonly watermarks: WatermarkStore;
  readonly segments: SegmentStore;
  readonly reader: LogReader;
  readonly bodies: BodyLoader;
  readonly tailProbe: TailProbe;
  readonly reportDamage: DamageReporter;
  readonly repairs: LogRepairs;
  readonly sealer: LogSealer;
  readonly groupCommit: GroupCommit;
  readonly objectCache: BatchObjectCache;
  readonly manifests: RecordStore<Manifest>;
  readonly sharedObjects: SharedObjectUploader;
  /** Emits the log's id after each append by this worker. `tailProbe` detects the appends of other workers. */
  readonly messagesAppended = createResourceEmitter();
  /** Evicting an active writer is safe: its replacement competes with it as a writer on another worker would. */
  private readonly writers = createLruCache<PartitionWriter>(MAX_CACHED_WRITERS);
  /** The random routing hash of messages without an ordering key. A conflict resets it, so that workers spread out. */
  private stickyPartitionHash: number | undefined;

  constructor(runtime: Runtime) {
    this.runtime = runtime;
    this.groupCommit = new GroupCommit(runtime);
    this.objectCache = new BatchObjectCache(runtime);
    this.manifests = createManifestStore(runtime);
    this.sharedObjects = new SharedObjectUploader(this);
    this.metadata = new LogMetadataStore(runtime);
    this.watermarks = new WatermarkStore(runtime);
    this.segments = new SegmentStore(runtime);
    this.reportDamage = createDamageReporter(runtime.telemetry, this.metadata);
    this.reader = new LogReader(runtime, this.watermarks, this.segments, this.reportDamage);
    this.bodies = new BodyLoader(runtime, this.watermarks, this.reader, this.reportDamage, this.objectCache);
    this.tailProbe = new TailProbe(runtime);
    const { metadata, watermarks, segments, reader } = this;
    this.repairs = new LogRepairs({ runtime, metadata, watermarks, segments, reader });
    this.sealer = new LogSealer(runtime, metadata, (ref, batch) => this.appendToPartition(ref, batch));
  }

  /** Appends `messages` atomically and returns their ids, or undefined if the log has been deleted. */
  append(logId: string, messages: readonly Uint8Array[], orderingKey: string): Promise<string[] | undefined> {
    return this.groupCommit.schedule(logId, messages, () => this.routeAndAppend(logId, messages, orderingKey));
  }

  private async routeAndAppend(
    logId: string,
    messages: readonly Uint8Array[],
    orderingKey: string,
  ): Promise<string[] | undefined> {
    const keyHash = hashKey(orderingKey);
    let metadata = await this.metadata.get(logId, LOG_METADATA_MAX_AGE_MS);
    let rerouteCount = 0;
    while (metadata && metadata.deletedAtMs === undefined) {
      const ref = { logId, partition: this.selectPartition(metadata, keyHash) };
      const canReroute =
        keyHash === NO_KEY_HASH &&
        getPartitionDepth(ref.partition) > 0 &&
        !metadata.isPrivate &&
        rerouteCount < MAX_REROUTES;
      const result = await this.appendToPartition(ref, { messages, keyRuns: [[messages.length, keyHash]], canReroute });
      if (result.outcome === 'stored') return formatMessageIds(ref, result.start, result.end);
      if (result.outcome === 'sealed') {
        metadata = await this.sealer.recordSeal(ref, result.seal);
      } else {
        rerouteCount++;
        this.stickyPartitionHash = undefined;
      }
    }
    return undefined;
  }

  /** Returns the open partition for `keyHash`, according to `metadata`. */
  selectPartition(metadata: LogMetadata | undefined, keyHash: KeyHash): number {
    if (metadata?.isPrivate) return PRIVATE_PARTITION;
    const root = getRootPartition(getCurrentGeneration(metadata));
    if (!metadata?.splitPartitions.includes(root)) return root;
    this.stickyPartitionHash ??= Math.floor(this.runtime.random.nextFraction() * 2 ** 32);
    const routingHash = keyHash === NO_KEY_HASH ? this.stickyPartitionHash : getRoutingHash(keyHash);
    return routeToPartition(root, metadata.splitPartitions, routingHash);
  }

  /** Creates an intent for the partition of `orderingKey`. It writes nothing: the caller stores the intent. */
  async createIntent(logId: string, orderingKey: string): Promise<AppendIntent> {
    const metadata = await this.metadata.get(logId, LOG_METADATA_MAX_AGE_MS);
    return this.createPartitionIntent({ logId, partition: this.selectPartition(metadata, hashKey(orderingKey)) });
  }

  async createPartitionIntent({ logId, partition }: PartitionRef): Promise<AppendIntent> {
    const { entryKey, offset } = await this.getWriter({ logId, partition }).getRecentTail();
    return { logId, partition, token: this.runtime.random.nextToken(), from: { entryKey, offset } };
  }

  /**
   * Appends `messages` unless the log already holds `intent.token`. `orderingKeys` is one key for all messages, or one
   * for each. With `intent.isExclusive` it appends only directly at `intent.from`.
   *
   * With empty `messages` the call resolves an open intent. It either finds the batch, or appends an empty batch with the
   * token, which aborts the intent: a stalled writer then finds the token and appends nothing.
   */
  appendOnce(
    intent: AppendIntent & { readonly isExclusive?: boolean },
    messages: readonly Uint8Array[],
    orderingKeys: string | readonly string[],
  ): Promise<AppendOnceResult> {
    const append = (): Promise<AppendOnceResult> => this.appendUnderIntent(intent, messages, orderingKeys);
    // A delay would only make an exclusive intent fail more often, and an abort hold up the call that needs its outcome.
    return intent.isExclusive || messages.length === 0
      ? append()
      : this.groupCommit.schedule(intent.logId, messages, append);
  }

  private async appendUnderIntent(
    intent: AppendIntent & { readonly isExclusive?: boolean },
    messages: readonly Uint8Array[],
    orderingKeys: string | readonly string[],
  ): Promise<AppendOnceResult> {
    const ref = { logId: intent.logId, partition: intent.partition };
    // A purge deletes the seals too, so only the missing metadata stops an append to a purged log.
    if (!(await this.metadata.get(ref.logId, this.watermarks.stalenessBoundMs))) return { outcome: 'aborted' };
    const batch = { messages, keyRuns: createKeyRuns(messages.length, orderingKeys), intent };
    const result = await this.appendToPartition(ref, batch).catch(async (error: unknown): Promise<AppendResult> => {
      if (await this.isCausedByPurge(ref.logId, error)) return { outcome: 'sealed', seal: 'deleted' };
      throw error;
    });
    if (result.outcome === 'stored' && result.end > result.start) {
      return { outcome: 'stored', messageIds: formatMessageIds(ref, result.start, result.end) };
    }
    if (result.outcome === 'expired') {
      const { entryKey, offset } = (await this.watermarks.readConsistent(ref)).logStart;
      this.runtime.telemetry.markCoverage('log.intent-expired');
      return { outcome: 'expired', renewedIntent: { ...intent, from: { entryKey, offset } } };
    }
    if (result.outcome === 'sealed') await this.sealer.recordSeal(ref, result.seal);
    return { outcome: 'aborted' };
  }

  /** True if `error` is DATA_LOSS in a deleted log, where a running purge leaves gaps that are not damage. */
  async isCausedByPurge(logId: string, error: unknown): Promise<boolean> {
    return hasStatus(error, 'DATA_LOSS') && this.metadata.isDeleted(logId);
  }

  /**
   * Seals every partition, which stops all writers however stale their caches are. It then marks the log as deleted, so
   * that log maintenance purges it once it has no pins.
   */
  async close(logId: string): Promise<void> {
    const metadata = await this.metadata.get(logId);
    if (!metadata || metadata.deletedAtMs !== undefined) return;
    await this.sealer.sealForDeletion(logId, metadata);
    const nowMs = this.runtime.clock.now();
    await this.metadata.update(logId, ({ deletedAtMs }) =>
      deletedAtMs === undefined ? { deletedAtMs: nowMs, maintenanceDueAtMs: nowMs } : undefined,
    );
  }

  /** Repairs what a table restore left inconsistent in the partitions of the log. */
  verifyLog(logId: string, metadata: LogMetadata): Promise<void> {
    return this.repairs.verifyLog(logId, metadata, this.sealer);
  }

  private async appendToPartition(ref: PartitionRef, batch: AppendBatch): Promise<AppendResult> {
    const result = await this.getWriter(ref).append(batch);
    if (result.outcome === 'stored') this.messagesAppended.emit(ref.logId);
    return result;
  }

  private getWriter(ref: PartitionRef): PartitionWriter {
    const cacheKey = getPartitionCacheKey(ref);
    const cachedWriter = this.writers.get(cacheKey);
    if (cachedWriter) return cachedWriter;
    const writer = new PartitionWriter(this, ref);
    this.writers.set(cacheKey, writer);
    return writer;
  }
}

function createKeyRuns(messageCount: number, orderingKeys: string | readonly string[]): KeyRun[] {
  if (messageCount === 0) return [];
  if (typeof orderingKeys === 'string') return [[messageCount, hashKey(orderingKeys)]];
  return orderingKeys.map((orderingKey) => [1, hashKey(orderingKey)]);
}
