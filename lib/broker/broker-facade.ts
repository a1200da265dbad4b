import { BackspoolError, notFound } from '../common/errors.ts';
import type { Job } from '../common/ports.ts';
import type { Runtime } from '../common/runtime.ts';
import type { SubscriptionStats, TopicStats, TopicVolume } from '../gen/backspool/v1/backspool_pb.ts';
import type { Log } from '../log/log.ts';
import { enqueueDueJobs } from '../storage/jobs.ts';
import type { LeaseAckIds } from './delivery/ack-ids.ts';
import type { AckOptions, AckProcessor, AckResult } from './delivery/acks.ts';
import type { CursorStore } from './delivery/cursor-store.ts';
import type { DamagedMessageDependencies } from './delivery/damaged-messages.ts';
import { type SkipRequest, skipDamaged } from './delivery/damaged-messages.ts';
import type { Puller } from './delivery/pull.ts';
import type { PullOptions } from './delivery/pull-options.ts';
import type { PullResult } from './delivery/subscription-scan.ts';
import type { ExtensionOptions, NackOptions } from './delivery/transitions.ts';
import type { ExportOptions, ExportService } from './export/export-service.ts';
import {
  type History,
  type HistoryDependencies,
  type HistoryQuery,
  readSubscriptionHistory,
} from './history/read-history.ts';
import type { LookupRequest } from './lookup/lookup.ts';
import type { LookupDependencies } from './lookup/lookup-context.ts';
import { describeMessage, type MessageDescription } from './lookup/scheduled-lookup.ts';
import { type JobHandlers, routeJob } from './maintenance/job-router.ts';
import type { SubscriptionMetadata, TopicMetadata } from './metadata/resource-metadata.ts';
import type { PushNotifier } from './push/notifier.ts';
import type { PushOptions } from './push/options.ts';
import type { PushService } from './push/push.ts';
import type { CopyIndexStore } from './redrive/copy-index-store.ts';
import type { DiscardDependencies } from './redrive/discard.ts';
import { type DiscardPage, type DiscardRequest, discardMessages, discardSelection } from './redrive/discard.ts';
import type { RedriveManager } from './redrive/redrive-manager.ts';
import type { SeekHistoryStore } from './redrive/seek-history.ts';
import type { BrowseDependencies } from './replay/browse.ts';
import { type BrowsePage, type BrowseQuery, browseBacklog, browseTopic } from './replay/browse.ts';
import type { SeekDependencies } from './replay/seek.ts';
import { type SeekRequest, type SeekResult, seekSubscription } from './replay/seek.ts';
import { readSubscriptionStats } from './replay/subscription-stats.ts';
import { readLogStats, readTopicVolume, type VolumeQuery } from './replay/topic-stats.ts';
import { listProjects } from './resources/projects.ts';
import type { SnapshotStore } from './resources/snapshot-store.ts';
import type { SubscriptionStore } from './resources/subscription-store.ts';
import type { InvalidMessageCounts, TopicStore } from './resources/topic-store.ts';
import type { ScheduledMessages } from './scheduling/scheduled-messages.ts';
import type { SchemaRegistry } from './schema/registry.ts';
import { type DeadLetterSummary, summarizeDeadLetters } from './search/dead-letter-summary.ts';
import type { ScanRequest } from './search/scan.ts';
import type { WriteStreams } from './streams/write-streams.ts';
import type { Sandbox } from './transforms/sandbox.ts';
import type { Transformer } from './transforms/transformer.ts';

export interface BrokerOptions {
  /** The largest encoded message that is accepted. The host must be able to deliver one of this size. */
  readonly maxMessageBytes: number;
  /** `PullOptions.leaseWithinMs` for long polls. Set by a host that can't detect a disconnected caller. */
  readonly leaseWithinMs?: number;
  readonly push: PushOptions;
  /** Runs the functions of message transforms. */
  readonly sandbox: Sandbox;
  /** By default only declared buckets can be named, and this worker runs no export jobs. */
  readonly export?: ExportOptions | undefined;
  /** If set, a field that only Google Cloud can act on is stored and reported here, instead of being rejected. */
  readonly onInactiveField?: ((resourceName: string, field: string) => void) | undefined;
}

interface BrokerDependencies
  extends SeekDependencies,
    BrowseDependencies,
    LookupDependencies,
    HistoryDependencies,
    DiscardDependencies,
    DamagedMessageDependencies {
  readonly options: BrokerOptions;
  readonly copyIndexes: CopyIndexStore;
  readonly seekHistories: SeekHistoryStore;
  readonly topics: TopicStore;
  readonly subscriptions: SubscriptionStore;
  readonly snapshots: SnapshotStore;
  readonly redrives: RedriveManager;
  readonly schemas: SchemaRegistry;
  readonly streams: WriteStreams;
  readonly scheduled: ScheduledMessages;
  readonly push: PushService;
  readonly transformer: Transformer;
  readonly exports: ExportService;
  readonly puller: Puller;
  readonly acks: AckProcessor;
  readonly pushNotifier: PushNotifier;
  readonly jobHandlers: JobHandlers;
}

/**
 * The broker of one worker. It holds only caches, so any number of workers can share the stores, and any of them can
 * crash at any point. Callers must have validated names, resources and messages. A message is an encoded PubsubMessage
 * without `message_id` and `publish_time`.
 */
export class Broker {
  readonly runtime: Runtime;
  readonly options: BrokerOptions;
  readonly log: Log;
  readonly cursors: CursorStore;
  readonly copyIndexes: CopyIndexStore;
  readonly seekHistories: SeekHistoryStore;
  readonly topics: TopicStore;
  readonly subscriptions: SubscriptionStore;
  readonly snapshots: SnapshotStore;
  readonly redrives: RedriveManager;
  readonly schemas: SchemaRegistry;
  readonly streams: WriteStreams;
  readonly scheduled: ScheduledMessages;
  readonly push: PushService;
  readonly transformer: Transformer;
  readonly exports: ExportService;
  private readonly dependencies: BrokerDependencies;

  constructor(dependencies: BrokerDependencies) {
    this.dependencies = dependencies;
    this.runtime = dependencies.runtime;
    this.options = dependencies.options;
    this.log = dependencies.log;
    this.cursors = dependencies.cursors;
    this.copyIndexes = dependencies.copyIndexes;
    this.seekHistories = dependencies.seekHistories;
    this.topics = dependencies.topics;
    this.subscriptions = dependencies.subscriptions;
    this.snapshots = dependencies.snapshots;
    this.redrives = dependencies.redrives;
    this.schemas = dependencies.schemas;
    this.streams = dependencies.streams;
    this.scheduled = dependencies.scheduled;
    this.push = dependencies.push;
    this.transformer = dependencies.transformer;
    this.exports = dependencies.exports;
  }

  /** Stores all the messages or none, and returns their ids once they are durable. */
  async publish(topic: TopicMetadata, messages: readonly Uint8Array[], orderingKey: string): Promise<string[]> {
    const { metadata } = this.log;
    const { topicCacheMs } = this.runtime.config;
    const appending = this.log.append(topic.uid, messages, orderingKey);
    // Fills the cache that `notifyAppended` reads, concurrently with the append.
    if (!metadata.isCached(topic.uid, topicCacheMs))
      await Promise.all([appending, metadata.get(topic.uid, topicCacheMs).catch(() => undefined)]);
    const ids = await appending;
    if (!ids) {
      // The log is sealed, so the topic has been deleted. It may have been re-created since.
      const current = await this.topics.getOrThrow(topic.name);
      if (current.uid === topic.uid) throw notFound(topic.name);
      // The messages were not validated against the re-created topic's schema, and had the deleted topic's transforms.
      const hasTransforms = [topic, current].some(({ resource }) => resource.messageTransforms.length > 0);
      if (current.resource.schemaSettings || hasTransforms)
        throw new BackspoolError('ABORTED', `The topic ${topic.name} was re-created during the call. Retry the call.`);
      return this.publish(current, messages, orderingKey);
    }
    this.runtime.telemetry.count('published', ids.length, { topic: topic.name });
    await this.notifyAppended(topic.uid);
    return ids;
  }

  /**
   * Call after an append to `logId`: enqueues a dispatch job for its push subscriptions. Never rejects, because log
   * maintenance enqueues the job again if a backlog remains.
   */
  notifyAppended(logId: string): Promise<void> {
    return this.dependencies.pushNotifier.notifyAppended(logId, this.subscriptions);
  }

  recordInvalidMessages(topic: TopicMetadata, counts: InvalidMessageCounts): Promise<void> {
    return this.topics.recordInvalidMessages(topic, counts);
  }

  pull(subscriptionName: string, options: PullOptions): Promise<PullResult> {
    return this.dependencies.puller.pull(subscriptionName, options);
  }

  acknowledge(subscriptionName: string, ackIds: readonly string[], options?: AckOptions): Promise<AckResult> {
    return this.dependencies.acks.acknowledge(subscriptionName, ackIds, options);
  }

  /** Makes the leases expire `durationMs` from now. A duration of 0 is a nack. */
  modifyAckDeadline(
    subscriptionName: string,
    ackIds: readonly string[],
    durationMs: number,
    options?: AckOptions & ExtensionOptions,
  ): Promise<AckResult> {
    return this.dependencies.acks.modifyDeadline(subscriptionName, ackIds, durationMs, options);
  }

  nack(subscriptionName: string, ackIds: readonly string[], options: NackOptions = {}): Promise<AckResult> {
    return this.dependencies.acks.nack(subscriptionName, ackIds, options);
  }

  /** For messages that were never sent: makes them deliverable at once, without counting an attempt. */
  release(subscriptionName: string, ackIds: readonly string[]): Promise<AckResult> {
    return this.dependencies.acks.release(subscriptionName, ackIds);
  }

  /** For a streaming pull that has closed: its leases expire within seconds and count no attempt, unless extended. */
  releaseUnextended(subscriptionName: string, ackIdPrefixes: readonly string[]): Promise<void> {
    return this.dependencies.acks.releaseUnextended(subscriptionName, ackIdPrefixes);
  }

  /**
   * Calls `listener` for each ack, nack and release that this process receives. Returns the function that removes it.
   */
  onLeasesEnded(subscriptionName: string, listener: (leases: readonly LeaseAckIds[]) => void): () => void {
    const { leasesEnded } = this.dependencies.acks;
    leasesEnded.on(subscriptionName, listener);
    return () => leasesEnded.off(subscriptionName, listener);
  }

  /** Returns the `ackIds` that are still leased. Reads storage, so it reflects acks that other workers received. */
  filterLeasedAckIds(subscriptionName: string, ackIds: readonly string[]): Promise<Set<string>> {
    return this.dependencies.acks.filterLeasedAckIds(subscriptionName, ackIds);
  }

  seek(subscriptionName: string, request: SeekRequest): Promise<SeekResult> {
    return seekSubscription(this.dependencies, subscriptionName, request);
  }

  browseTopic(topicName: string, query: BrowseQuery): Promise<BrowsePage> {
    return browseTopic(this.dependencies, topicName, query);
  }

  browseBacklog(subscriptionName: string, query: BrowseQuery): Promise<BrowsePage> {
    return browseBacklog(this.dependencies, subscriptionName, query);
  }

  lookUpMessage(topicName: string, request: LookupRequest): Promise<MessageDescription> {
    return describeMessage(this.dependencies, topicName, request);
  }

  summarizeDeadLetters(subscriptionName: string, request: ScanRequest): Promise<DeadLetterSummary> {
    return summarizeDeadLetters(this.dependencies, subscriptionName, request);
  }

  discard(subscriptionName: string, messageIds: readonly string[], options?: { dryRun?: boolean }): Promise<number> {
    return discardMessages(this.dependencies, subscriptionName, messageIds, options);
  }

  discardSelection(subscriptionName: string, request: DiscardRequest): Promise<DiscardPage> {
    return discardSelection(this.dependencies, subscriptionName, request);
  }

  skipDamaged(subscriptionName: string, request: SkipRequest): Promise<number> {
    return skipDamaged(this.dependencies, subscriptionName, request);
  }

  readSubscriptionStats(subscription: SubscriptionMetadata): Promise<SubscriptionStats> {
    return readSubscriptionStats(this.dependencies, subscription);
  }

  readSubscriptionHistory(subscription: SubscriptionMetadata, query: HistoryQuery): Promise<History> {
    return readSubscriptionHistory(this.dependencies, subscription, query);
  }

  async readTopicStats(name: string): Promise<TopicStats> {
    const { uid } = await this.topics.getOrThrow(name);
    const [stats, { rejected, quarantined }, scheduledCount] = await Promise.all([
      readLogStats(this.dependencies, name, uid),
      this.topics.getInvalidMessageCounts(uid),
      this.scheduled.countWaiting(uid),
    ]);
    return {
      ...stats,
      rejected: BigInt(rejected),
      quarantined: BigInt(quarantined),
      scheduled: BigInt(scheduledCount),
    };
  }

  readTopicVolume(name: string, query: VolumeQuery): Promise<TopicVolume> {
    return readTopicVolume(this.dependencies, name, query);
  }

  setLastError(subscriptionName: string, errorMessage: string): Promise<void> {
    return this.subscriptions.setLastError(subscriptionName, errorMessage);
  }

  listProjects(): Promise<string[]> {
    return listProjects(this.runtime);
  }

  /** The host calls this every `config.schedulerIntervalMs`. */
  enqueueDueJobs(): Promise<void> {
    return enqueueDueJobs(this.runtime);
  }

  /** The host calls this for each job that it dequeues. */
  runJob(job: Job): Promise<void> {
    return routeJob(this.dependencies.jobHandlers, this.runtime.telemetry, job);
  }
}
