import { AgeLimitedCache } from '../common/cache.ts';
import { createArrayCodec, createDictionaryCodec, defineObjectCodec } from '../common/codec.ts';
import type { BrokerConfig } from '../common/config.ts';
import type { ItemKey } from '../common/ports.ts';
import type { Runtime } from '../common/runtime.ts';
import { DAY } from '../common/time.ts';
import { RecordStore } from '../storage/record-store.ts';
import { getChildPartitions, getGeneration, getRootPartition, type Position, PRIVATE_PARTITION } from './position.ts';
import { positionCodec } from './position-codecs.ts';

/** Summarizes the generations below `belowGeneration`, which have expired; see retirement.ts. */
export interface RetiredGenerations {
  readonly belowGeneration: number;
  readonly messageCount: number;
  /** At or after the publish time of their last message, or 0 if they had none. */
  readonly lastPublishTimeUs: number;
  /** The retired partitions on which subscriptions may still have cursors. Those are deleted at `cursorsDueAtMs`. */
  readonly partitionsWithCursors: readonly number[];
  readonly cursorsDueAtMs: number;
  /** The partitions whose cursors have been deleted once, oldest first. A second deletion removes any late writes. */
  readonly secondDeletions?: readonly CursorDeletion[] | undefined;
}

export interface CursorDeletion {
  readonly partitions: readonly number[];
  readonly dueAtMs: number;
}

/**
 * The record of one log. It outlives a deleted topic for as long as subscriptions or snapshots need the messages. Its
 * absence means that the log has been _purged_: all its items and objects have been deleted.
 */
export interface LogMetadata {
  /** The name of the topic, or of the subscription whose private log this is. */
  readonly ownerName: string;
  readonly isPrivate?: boolean;
  /** A writer adds a partition here before it appends to a child, so `listPartitions` covers all stored entries. */
  readonly splitPartitions: readonly number[];
  /** The number of completed merges, absent for 0. Every partition of an earlier generation is sealed. */
  readonly generation?: number;
  /** retired.belowGeneration <= generation */
  readonly retired?: RetiredGenerations;
  /** Set once the owner has been deleted and every partition is sealed. */
  readonly deletedAtMs?: number;
  /** The subscriptions for which a publisher schedules a push dispatch job. */
  readonly pushSubscriptionNames?: readonly string[];
  /**
   * Set once the log receives dead letters: by partition, the position at which the topic's first subscription starts,
   * so that it receives the dead letters that arrived before it existed.
   */
  readonly firstSubscriptionStart?: Readonly<Record<number, Position>>;
  readonly maintenanceDueAtMs?: number;
}

export const logMetadataCodec = defineObjectCodec<LogMetadata>()({
  ownerName: 'owner',
  isPrivate: 'isPrivate',
  splitPartitions: 'split',
  generation: 'generation',
  retired: [
    'retired',
    defineObjectCodec<RetiredGenerations>()({
      belowGeneration: 'below',
      messageCount: 'messages',
      lastPublishTimeUs: 'lastPublishTime',
      partitionsWithCursors: 'cursors',
      cursorsDueAtMs: 'cursorsDueAt',
      secondDeletions: [
        'secondDeletions',
        createArrayCodec(defineObjectCodec<CursorDeletion>()({ partitions: 'partitions', dueAtMs: 'dueAt' })),
      ],
    }),
  ],
  deletedAtMs: 'deletedAt',
  pushSubscriptionNames: 'pushTo',
  firstSubscriptionStart: ['unclaimed', createDictionaryCodec(positionCodec)],
  maintenanceDueAtMs: 'dueAt',
});

export const LOG_METADATA_PREFIX = 'log';
export const getLogMetadataKey = (logId: string): ItemKey => ({ pk: `${LOG_METADATA_PREFIX}#${logId}`, sk: '-' });

export const getCurrentGeneration = (metadata: LogMetadata | undefined): number => metadata?.generation ?? 0;

export const getFirstGeneration = (metadata: LogMetadata | undefined): number =>
  metadata?.retired?.belowGeneration ?? 0;

export const isRetired = (metadata: LogMetadata | undefined, partition: number): boolean =>
  partition !== PRIVATE_PARTITION && getGeneration(partition) < getFirstGeneration(metadata);

/** Returns the partitions that are not retired, in ascending order, in which each follows its predecessors. */
export function listPartitions(metadata: LogMetadata | undefined): number[] {
  if (metadata?.isPrivate) return [PRIVATE_PARTITION];
  const partitions: number[] = [];
  for (let generation = getFirstGeneration(metadata); generation <= getCurrentGeneration(metadata); generation++)
    partitions.push(getRootPartition(generation));
  for (const parent of metadata?.splitPartitions ?? []) partitions.push(...getChildPartitions(parent));
  return partitions.sort((a, b) => a - b);
}

/** Returns the partitions on which subscriptions may have cursors, in ascending order. */
export function listCursorPartitions(metadata: LogMetadata | undefined): number[] {
  const { secondDeletions = [], partitionsWithCursors = [] } = metadata?.retired ?? {};
  return [
    ...secondDeletions.flatMap(({ partitions }) => partitions),
    ...partitionsWithCursors,
    ...listPartitions(metadata),
  ];
}

/** Returns the seal that `partition` has according to `metadata`, apart from a deletion. Undefined if it is open. */
export function getRecordedSeal(metadata: LogMetadata | undefined, partition: number): 'split' | 'merged' | undefined {
  if (metadata?.splitPartitions.includes(partition)) return 'split';
  return getGeneration(partition) < getCurrentGeneration(metadata) ? 'merged' : undefined;
}

/** Returns the leaves of the current generation. */
export function listOpenPartitions(metadata: LogMetadata): number[] {
  return listPartitions(metadata).filter((partition) => !getRecordedSeal(metadata, partition));
}

/** Returns every partition that `generation` can have, for the cleanup of a log whose metadata no longer exists. */
export function listPossiblePartitions({ maxSplitDepth }: BrokerConfig, generation = 0): number[] {
  return Array.from({ length: 2 ** (maxSplitDepth + 1) - 1 }, (_, node) => getRootPartition(generation) + node);
}

export class LogMetadataStore {
  readonly records: RecordStore<LogMetadata>;
  private readonly runtime: Runtime;
  private readonly cache: AgeLimitedCache<LogMetadata | undefined>;

  constructor(runtime: Runtime) {
    this.runtime = runtime;
    this.records = new RecordStore(runtime, logMetadataCodec, {
      getDueAtMs: (metadata) => metadata.maintenanceDueAtMs,
    });
    this.cache = new AgeLimitedCache(runtime.clock);
  }

  /** Returns undefined if the log has been purged. The result may come from a read that started up to `maxAgeMs` ago. */
  async get(logId: string, maxAgeMs = 0): Promise<LogMetadata | undefined> {
    const cached = this.cache.get(logId, maxAgeMs);
    if (cached) return cached.value;
    const readAtMs = this.runtime.clock.getElapsedMs();
    const metadata = (await this.records.get(getLogMetadataKey(logId)))?.value;
    this.cache.set(logId, metadata, readAtMs);
    return metadata;
  }

  /** True if `get` with the same arguments would read nothing. */
  isCached(logId: string, maxAgeMs: number): boolean {
    return this.cache.get(logId, maxAgeMs) !== undefined;
  }

  /** True once the owner has been deleted. From then on a purge may delete any of the log's items and objects. */
  async isDeleted(logId: string): Promise<boolean> {
    const metadata = await this.get(logId);
    return !metadata || metadata.deletedAtMs !== undefined;
  }

  /** Does not change an existing record. */
  async create(logId: string, fields: Pick<LogMetadata, 'ownerName' | 'isPrivate'>): Promise<void> {
    const initial: LogMetadata = { ...fields, splitPartitions: [], maintenanceDueAtMs: this.runtime.clock.now() + DAY };
    await this.records.update(getLogMetadataKey(logId), (current) => (current ? undefined : initial));
    this.cache.delete(logId);
  }

  /** Returns undefined if the log has been purged. `change` returns the fields to set, or undefined to skip the write. */
  async update(
    logId: string,
    change: (metadata: LogMetadata) => Partial<LogMetadata> | undefined,
  ): Promise<LogMetadata | undefined> {
    const readAtMs = this.runtime.clock.getElapsedMs();
    const record = await this.records.update(getLogMetadataKey(logId), (metadata) => {
      const fields = metadata && change(metadata);
      return metadata && fields && { ...metadata, ...fields };
    });
    this.cache.set(logId, record?.value, readAtMs);
    return record?.value;
  }

  /**
   * Guarantees that log maintenance is due within `maintenanceIntervalMs`. It writes the record even if the due time
   * needs no change: the new version fails the conditional write with which a running maintenance job would postpone the
   * next one. After a conflict another caller has changed the version, so only the due time is checked again.
   */
  async requestMaintenance(logId: string): Promise<LogMetadata | undefined> {
    const { clock, config } = this.runtime;
    const nowMs = clock.now();
    const isDueSoon = ({ maintenanceDueAtMs }: LogMetadata): boolean =>
      maintenanceDueAtMs !== undefined && maintenanceDueAtMs <= nowMs + config.maintenanceIntervalMs;
    const readAtMs = clock.getElapsedMs();
    const record = await this.records.get(getLogMetadataKey(logId));
    this.cache.set(logId, record?.value, readAtMs);
    if (!record) return undefined;
    const updated = isDueSoon(record.value) ? record.value : { ...record.value, maintenanceDueAtMs: nowMs };
    const result = await this.records.write(record.key, updated, record);
    if (result.written) return result.record.value;
    return this.update(logId, (current) => (isDueSoon(current) ? undefined : { maintenanceDueAtMs: nowMs }));
  }
}
