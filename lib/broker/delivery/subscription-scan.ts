import { LRUCache } from 'lru-cache';
import { minBy } from '../../common/collections.ts';
import { reportDamage } from '../../common/damage-reporting.ts';
import { type BackspoolError, failedPrecondition, hasStatus } from '../../common/errors.ts';
import { HOUR } from '../../common/time.ts';
import { isPush, type SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { confirmDataLoss } from './attachment.ts';
import type { PrefetchedCursor } from './cursor-command.ts';
import { listUndrainedPartitions } from './drained-generations.ts';
import type { LongPollWaiter, LongPollWaiterDependencies, ScannedLog } from './long-poll-waiter.ts';
import type { PartitionPullDependencies } from './partition-pull.ts';
import { type Delivery, type PartitionPullResult, pullPartition } from './partition-pull.ts';
import { getMetricLabels } from './policy.ts';
import type { ScanOptions } from './pull-options.ts';
import {
  canContinueScan,
  createPartitionRequest,
  createScanProgress,
  getDeferralMs,
  getNextGroupSize,
  listOpenPartitions,
  type PartitionScanState,
  recordOutcomes,
  type ScanProgress,
} from './scan-progress.ts';
import type { SubscriptionPartition } from './subscription-partition.ts';
import { withSubscription } from './subscription-reads.ts';

export interface PullDependencies extends LongPollWaiterDependencies, PartitionPullDependencies {}

export interface PullResult {
  readonly subscription: SubscriptionMetadata;
  readonly deliveries: Delivery[];
  /** If `deliveries` is empty: the earliest time at which a message may become deliverable without a new publish. */
  readonly nextDueAtMs?: number | undefined;
}

export interface ScanResult extends PullResult, Partial<Pick<PartitionPullResult, 'hasMore' | 'isLeaseSkipped'>> {
  /** Undefined if a pause or the rate limit prevented the scan. */
  readonly scannedLog?: ScannedLog;
  /** The scan read every partition and stayed well within its limits, so it left no deliverable message. */
  readonly isExhaustive?: boolean;
  /** The earliest time at which a paced partition has its next lease. */
  readonly pacedUntilMs?: number | undefined;
  /** Pulls that wake at `pacedUntilMs` elect the one that scans, so they need not wake one after another. */
  readonly hasElection?: boolean | undefined;
  /** Another worker has leased from a partition since this one last read its cursor. */
  readonly isSharedWithOtherWorker?: boolean;
}

/** With at most this many partitions, a scan reads them one at a time until the response is full. */
const MAX_SEQUENTIAL_PARTITIONS = 4;
/** `SubscriptionMetadata.lastActiveAtMs` is written at most this often. */
export const ACTIVITY_RESOLUTION_MS = HOUR;

/** A _scan_ is one pass over a subscription's partitions. `pullPartition` does the work for each partition. */
export class SubscriptionScanner {
  private readonly dependencies: PullDependencies;
  /** By subscription uid. */
  private readonly scanStates = new LRUCache<string, PartitionScanState>({ maxSize: 20_000, sizeCalculation: () => 1 });

  constructor(dependencies: PullDependencies) {
    this.dependencies = dependencies;
  }

  /** Reads the subscription, applies its pause and rate limit, and scans its partitions once. */
  scanSubscription(subscriptionName: string, options: ScanOptions, waiter: LongPollWaiter): Promise<ScanResult> {
    const lastRead = this.dependencies.subscriptions.getLastRead(subscriptionName);
    waiter.reset(lastRead);
    const prefetched = this.prefetchNextCursor(lastRead);
    const scan = async (subscription: SubscriptionMetadata, isRetry: boolean): Promise<ScanResult> => {
      if (subscription.resource.cloudStorageConfig || isPush(subscription) !== (options.isPushDelivery ?? false)) {
        throw failedPrecondition('This method is not supported for this subscription type.');
      }
      waiter.watch(subscription);
      await recordActivity(this.dependencies, subscription);
      if (subscription.paused) return { subscription, deliveries: [] };
      const { tokens, nextAvailableAtMs } = await this.dependencies.rateLimiter.readAvailableTokens(subscription);
      if (tokens === 0) return { subscription, deliveries: [], nextDueAtMs: nextAvailableAtMs };

      const limitedOptions = { ...options, maxMessages: Math.min(options.maxMessages, tokens) };
      return this.scanPartitions(subscription, limitedOptions, isRetry ? undefined : prefetched);
    };
    return withSubscription(
      this.dependencies,
      subscriptionName,
      scan,
      this.dependencies.subscriptions.getLeased(subscriptionName),
    );
  }

  private async scanPartitions(
    subscription: SubscriptionMetadata,
    options: ScanOptions,
    prefetched: PrefetchedCursor | undefined,
  ): Promise<ScanResult> {
    const scanState = this.getScanState(subscription);
    const partitions = await this.listPartitionsInScanOrder(subscription, scanState);
    const progress = await this.pullInGroups(subscription, partitions, scanState, options, prefetched);
    const result = this.mergeResults(subscription, progress.results);
    const hasMessages = result.deliveries.length > 0;
    const error = await confirmDataLoss(this.dependencies.subscriptions, subscription, progress.firstError);
    if (hasStatus(error, 'DATA_LOSS')) await this.reportDataLoss(subscription, error);
    // Leased messages must reach the caller, so they take precedence. A persistent error recurs on the next pull.
    if (error && !hasMessages) throw error;

    const openPartitions = listOpenPartitions(partitions, scanState);
    const hasElection = partitions.length > MAX_SEQUENTIAL_PARTITIONS;
    const isCaughtUp = result.pacedUntilMs !== undefined && !hasMessages;
    if (options.pacer && hasElection && (isCaughtUp || result.isLeaseSkipped))
      scanState.nextPartition = openPartitions[0];
    const isWithinLimits = progress.remainingMessages > 0 && progress.remainingBytes > options.maxBytes / 2;
    return {
      ...result,
      pacedUntilMs: progress.deferredUntilMs ?? result.pacedUntilMs,
      hasElection,
      scannedLog: { logId: subscription.topicUid, openPartitions, tails: progress.tails },
      isSharedWithOtherWorker: progress.isSharedWithOtherWorker,
      isExhaustive: isWithinLimits && progress.results.length === partitions.length,
    };
  }

  /**
   * Pulls from `partitions` in order. With more than `MAX_SEQUENTIAL_PARTITIONS`, it reads concurrent groups of 1, 2, 4…
   * and stops at the first group with messages: a busy topic costs one partition's reads, and an idle topic few round trips.
   *
   * A paced scan continues with larger groups instead, so that one response holds every partition's lease. Paced pulls
   * wake together and start at the first open partition. Its lease elects one of them, and the others defer their scans.
   */
  private async pullInGroups(
    subscription: SubscriptionMetadata,
    partitions: readonly SubscriptionPartition[],
    scanState: PartitionScanState,
    options: ScanOptions,
    prefetched: PrefetchedCursor | undefined,
  ): Promise<ScanProgress> {
    const isSequential = partitions.length <= MAX_SEQUENTIAL_PARTITIONS;
    const startsElection = !isSequential && partitions[0]?.partition === listOpenPartitions(partitions, scanState)[0];
    const progress = createScanProgress(options, scanState);
    for (let index = 0, groupSize = 1; index < partitions.length && groupSize > 0 && canContinueScan(progress);) {
      const group = partitions.slice(index, index + Math.min(groupSize, progress.remainingMessages));
      index += group.length;
      scanState.nextPartition = partitions[(isSequential ? 1 : index) % partitions.length]?.partition;
      const request = createPartitionRequest(subscription, options, progress, group.length, prefetched);
      const outcomes = await Promise.allSettled(
        group.map((partition) => pullPartition(this.dependencies, partition, request)),
      );
      recordOutcomes(group, outcomes, progress, scanState);
      if (options.isPeriodic) break;
      if (startsElection && index === 1) progress.deferredUntilMs = getDeferralMs(options, progress);
      groupSize = isSequential ? 1 : getNextGroupSize(options, progress, groupSize);
    }
    return progress;
  }

  private mergeResults(subscription: SubscriptionMetadata, results: readonly PartitionPullResult[]): ScanResult {
    const { clock, telemetry } = this.dependencies.runtime;
    const deliveries =
      results.length === 1
        ? (results[0] as PartitionPullResult).deliveries
        : results.flatMap((result) => result.deliveries);
    if (deliveries.length > 0) telemetry.count('delivered', deliveries.length, getMetricLabels(subscription));
    const hasMore = results.some((result) => result.hasMore);
    const nextDueAtMs = hasMore ? clock.now() : minBy(results, (result) => result.nextDueAtMs);
    const pacedUntilMs = minBy(results, (result) => result.pacedUntilMs ?? Infinity);
    return {
      subscription,
      deliveries,
      hasMore,
      pacedUntilMs: Number.isFinite(pacedUntilMs) ? pacedUntilMs : undefined,
      isLeaseSkipped: results.some((result) => result.isLeaseSkipped),
      nextDueAtMs: Number.isFinite(nextDueAtMs) ? nextDueAtMs : undefined,
    };
  }

  /** Starts reading the cursor that the scan will probably need first, judging by the last metadata read. */
  private prefetchNextCursor(subscription: SubscriptionMetadata | undefined): PrefetchedCursor | undefined {
    if (!subscription) return undefined;
    const partition = this.scanStates.get(subscription.uid)?.nextPartition;
    if (partition === undefined || subscription.paused) return undefined;
    return this.dependencies.cursors.prefetch({ subscription, partition });
  }

  /** Returns the partitions that are not drained, starting at `scanState.nextPartition` or else at a random one. */
  private async listPartitionsInScanOrder(
    subscription: SubscriptionMetadata,
    scanState: PartitionScanState,
  ): Promise<SubscriptionPartition[]> {
    const { log, runtime } = this.dependencies;
    const partitions = (await listUndrainedPartitions(log, subscription, scanState.sealed)).filter(
      ({ partition }) => !scanState.drained.has(partition),
    );
    const nextIndex = partitions.findIndex(({ partition }) => partition === scanState.nextPartition);
    const firstIndex = nextIndex >= 0 ? nextIndex : Math.floor(runtime.random.nextFraction() * partitions.length);
    return [...partitions.slice(firstIndex), ...partitions.slice(0, firstIndex)];
  }

  private getScanState({ uid, epoch }: SubscriptionMetadata): PartitionScanState {
    const cached = this.scanStates.get(uid);
    if (cached?.epoch === epoch) return cached;
    const scanState: PartitionScanState = {
      epoch,
      sealed: new Set(),
      drained: new Set(),
      lastLeaseIds: new Map(),
      nextPartition: undefined,
    };
    this.scanStates.set(uid, scanState);
    return scanState;
  }

  /** Reports `error` to telemetry and stores it as the subscription's `lastError`. Never rejects. */
  private async reportDataLoss(subscription: SubscriptionMetadata, error: BackspoolError): Promise<void> {
    const { runtime, subscriptions } = this.dependencies;
    const lastError = reportDamage(runtime.telemetry, error, getMetricLabels(subscription)).message;
    if (subscription.lastError === lastError) return;
    await subscriptions
      .updateMetadata(
        subscription.name,
        ({ uid, epoch }) => (uid === subscription.uid && epoch === subscription.epoch ? { lastError } : undefined),
        { isAdvisory: true },
      )
      .catch((updateError: unknown) => runtime.telemetry.error('recording data loss on a subscription', updateError));
  }
}

/** Postpones the expiration of a subscription that has an expiration policy. */
export async function recordActivity(
  dependencies: Pick<PullDependencies, 'runtime' | 'subscriptions'>,
  { name, resource, lastActiveAtMs }: SubscriptionMetadata,
): Promise<void> {
  const nowMs = dependencies.runtime.clock.now();
  if (!resource.expirationPolicy?.ttl || nowMs < lastActiveAtMs + ACTIVITY_RESOLUTION_MS) return;
  await dependencies.subscriptions.updateMetadata(
    name,
    (current) => (current.lastActiveAtMs < nowMs ? { lastActiveAtMs: nowMs } : undefined),
    { isAdvisory: true },
  );
}
