import { KIB, MIB } from './bytes.ts';
import { HOUR, MINUTE, SECOND } from './time.ts';

/** Sizes and intervals that differ between hosts. All workers on one store must use the same values. */
export interface BrokerConfig {
  /** The messages of a larger log entry are stored in a batch object, to which the entry refers. */
  readonly inlineBatchBytes: number;
  /** Tiering indexes a batch object of at least this size in place, instead of copying it, if it is incompressible. */
  readonly inPlaceBatchBytes: number;
  /** Concurrent appends share one log entry up to this size. */
  readonly entryBytes: number;
  /**
   * The longest that an append waits for others to share its write; see GroupCommit. AckPacer derives its delays from
   * it. With 0 nothing waits. Unlike the other values, it may differ between workers.
   */
  readonly maxBatchDelayMs: number;
  /** The size of a block, the unit in which objects are checksummed, compressed, fetched and cached. */
  readonly blockBytes: number;
  /** A shorter record is stored uncompressed. */
  readonly minCompressedRecordBytes: number;
  /** The uncompressed size at which a segment is full. */
  readonly segmentBytes: number;
  /** Entries of this age are tiered once they fill a quarter of a segment. */
  readonly tierAfterMs: number;
  /** The most that `tierAfterMs` is for a log with an export subscription, which reads segments more cheaply than items. */
  readonly exportTierAfterMs: number;
  /** Entries of this age are tiered regardless of their size. */
  readonly tierAllAfterMs: number;
  /** How long tiered entries stay in the item store. A quarter of it is the staleness bound of tails and watermarks. */
  readonly gracePeriodMs: number;
  /** The longest that expired messages of a topic without traffic wait for log maintenance. */
  readonly maxExpiryDelayMs: number;
  /** The rate limit for deleting tiered entries, which uses the same DynamoDB write capacity as publishing. */
  readonly pruneBytesPerSecond: number;
  /** The size of the protected segment of each PayloadCache. There is one for log entries and one for blocks. */
  readonly cacheBytes: number;
  /** The size of each probation segment. With 0, values enter the protected segment directly, which saves billed reads. */
  readonly probationCacheBytes: number;
  /** How long a worker may use its cached copy of a topic's metadata. */
  readonly topicCacheMs: number;
  /** How long pulls and acks may use cached subscription metadata. A change to it waits this long before it returns. */
  readonly subscriptionCacheMs: number;
  /** The load at which a partition with competing writers splits; see lib/log/append-rate.ts. */
  readonly splitAppendsPerSecond: number;
  /** A topic has at most 2 ** maxSplitDepth open partitions. Message ids allow a depth of at most 6. */
  readonly maxSplitDepth: number;
  /** How long a topic that has split must be quiet before its partitions merge; see lib/log/merge-policy.ts. */
  readonly mergeAfterMs: number;
  /** How long the cursors of a retired partition stay, for acks that clients repeat. */
  readonly retiredCursorTtlMs: number;
  /** The number of waiting ranges that a cursor holds before it spills them to a page. */
  readonly spillRanges: number;
  /** The number of ordering keys in backoff that a cursor holds before it spills them to a key page. */
  readonly spillKeys: number;
  /** The number of ranges, or of ordering keys, in a full cursor page. */
  readonly pageRanges: number;
  /** The estimated size of recent changes up to which a cursor item never moves them to a delta page. */
  readonly inlineDeltaBytes: number;
  /** A cursor item omits the key hashes of a log entry in which at least this many of its leased ranges start. */
  readonly minOmittedKeyHashes: number;
  /** The bytes of log that one pass of a pull scans before it stores its progress. */
  readonly scanBytes: number;
  /** The number of offsets in one stored chunk of a filtered subscription's match index. */
  readonly matchChunkMessages: number;
  /** The number of messages beyond the match index, in each partition, to which a stats call applies the filter. */
  readonly inlineScanMessages: number;
  /** Long polls take about one lease from a busy partition in this time; see LeasePacer. With 0 they are not paced. */
  readonly leaseIntervalMs: number;
  /** The interval at which a worker with waiting pulls checks a log for other workers' appends; see TailProbe. */
  readonly probeIntervalMs: number;
  /**
   * The first interval at which a waiting pull rereads its subscription and a cursor, for changes other than appends. It
   * doubles after each read, up to `maxPollMs`.
   */
  readonly minPollMs: number;
  readonly maxPollMs: number;
  /** The interval at which the host calls `enqueueDueJobs`. */
  readonly schedulerIntervalMs: number;
  /** The interval of log maintenance for a log that has new messages or a backlog. */
  readonly maintenanceIntervalMs: number;
  /** A job that has run this long stores its progress and enqueues a job that continues it. */
  readonly jobTimeBudgetMs: number;
  /** An export writes no file for this long after its subscription was created or updated. */
  readonly exportDelayMs: number;
  /** How many bytes of messages a list or search loads at once. */
  readonly searchReadBytes: number;
  /** Log maintenance extends the stored index of a partition's dead letters once this many are missing from it. */
  readonly minIndexedDeadLetters: number;
}

/** For DynamoDB, S3 and SQS, where every call is billed and a worker detects other workers' writes only by polling. */
export const awsConfig: BrokerConfig = {
  inlineBatchBytes: 8 * KIB,
  inPlaceBatchBytes: 64 * KIB,
  entryBytes: 4 * MIB,
  maxBatchDelayMs: 0,
  blockBytes: 64 * KIB,
  // DynamoDB bills a write by the item's size rounded up to 1 KB, so compressing a smaller value saves nothing.
  minCompressedRecordBytes: 768,
  segmentBytes: 32 * MIB,
  tierAfterMs: 5 * MINUTE,
  exportTierAfterMs: 40 * SECOND,
  tierAllAfterMs: HOUR,
  gracePeriodMs: 5 * MINUTE,
  maxExpiryDelayMs: HOUR,
  pruneBytesPerSecond: 400 * KIB,
  cacheBytes: 32 * MIB,
  probationCacheBytes: 0,
  topicCacheMs: SECOND,
  splitAppendsPerSecond: 55,
  subscriptionCacheMs: 250,
  maxSplitDepth: 6,
  mergeAfterMs: 10 * MINUTE,
  retiredCursorTtlMs: HOUR,
  spillRanges: 64,
  spillKeys: 256,
  pageRanges: 8192,
  inlineDeltaBytes: 300,
  minOmittedKeyHashes: 8,
  scanBytes: 32 * MIB,
  matchChunkMessages: 32_768,
  inlineScanMessages: 2000,
  leaseIntervalMs: 310,
  probeIntervalMs: 75,
  minPollMs: 100,
  maxPollMs: SECOND,
  schedulerIntervalMs: MINUTE,
  maintenanceIntervalMs: MINUTE,
  jobTimeBudgetMs: 20 * SECOND,
  exportDelayMs: 10 * SECOND,
  searchReadBytes: 4 * MIB,
  minIndexedDeadLetters: 256,
};

/** A stopping gateway waits 5 seconds for its open calls, which must cover `maxBatchDelayMs` and the write. */
export const MAX_BATCH_DELAY_LIMIT_MS = 2000;

/** Overrides `awsConfig` on a gateway, which unlike a Lambda instance serves concurrent calls that can share a write. */
export const gatewayOverrides = {
  maxBatchDelayMs: 250,
  leaseIntervalMs: 0,
  // An object costs as much as writing and deleting this much in DynamoDB. Lambda inlines more, to respond sooner.
  inlineBatchBytes: 5 * KIB,
} satisfies Partial<BrokerConfig>;

/** For the embedded store, where one process makes every write and notifies its own waiting pulls. */
export const localConfig: BrokerConfig = {
  ...awsConfig,
  inlineBatchBytes: 32 * MIB,
  minCompressedRecordBytes: 32 * KIB,
  segmentBytes: 8 * MIB,
  probationCacheBytes: 16 * MIB,
  tierAfterMs: 2 * MINUTE,
  exportTierAfterMs: Number.POSITIVE_INFINITY,
  // A segment is deleted when its last message expires, which has to be within 5 minutes of its first.
  tierAllAfterMs: 4 * MINUTE,
  gracePeriodMs: 30 * SECOND,
  maxExpiryDelayMs: MINUTE,
  pruneBytesPerSecond: Number.POSITIVE_INFINITY,
  inlineDeltaBytes: 4 * KIB,
  minOmittedKeyHashes: Number.POSITIVE_INFINITY,
  scanBytes: 16 * MIB,
  subscriptionCacheMs: 0,
  leaseIntervalMs: 0,
  probeIntervalMs: Number.POSITIVE_INFINITY,
  minPollMs: 30 * SECOND,
  maxPollMs: 2 * MINUTE,
  schedulerIntervalMs: SECOND,
  maintenanceIntervalMs: 10 * SECOND,
  jobTimeBudgetMs: 2 * SECOND,
  exportDelayMs: SECOND,
  searchReadBytes: MIB,
};
