import { createLruCache } from '../../common/cache.ts';
import { markerCodec } from '../../common/codec.ts';
import type { ItemKey } from '../../common/ports.ts';
import type { Runtime } from '../../common/runtime.ts';
import type { Log } from '../../log/log.ts';
import type { AppendIntent } from '../../log/position.ts';
import { RecordStore, type VersionedRecord } from '../../storage/record-store.ts';
import { TombstonedRecordStore } from '../../storage/tombstoned-record-store.ts';
import type { MetadataStore } from '../metadata/metadata-store.ts';
import type { SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import type { PushNotifier } from '../push/notifier.ts';
import type { ScheduleRequests } from '../scheduling/requests.ts';
import { type MessageIdRange, toMessageIdRange } from './message-id-range.ts';
import { getShardIndex } from './shards.ts';
import {
  applyAppendOutcome,
  type IntentOutcome,
  type PendingAppend,
  type StreamState,
  streamCodec,
} from './stream-state.ts';

export interface StreamStoreDependencies {
  readonly runtime: Runtime;
  readonly log: Log;
  readonly subscriptions: MetadataStore<SubscriptionMetadata>;
  readonly pushNotifier: PushNotifier;
  readonly scheduleRequests: ScheduleRequests;
}

export const STREAM_PREFIX = 'stream';

const SHARD_COUNT = 4;

const getShardPartitionKey = (topicUid: string, shardIndex: number): string =>
  `${STREAM_PREFIX}#${topicUid}#${shardIndex}`;
const listShardPartitionKeys = (topicUid: string): string[] =>
  Array.from({ length: SHARD_COUNT }, (_, shardIndex) => getShardPartitionKey(topicUid, shardIndex));
const getSourcesPartitionKey = (quarantineTopicUid: string): string => `quarantine-sources#${quarantineTopicUid}`;

export function getStreamKey(topicUid: string, streamId: string): ItemKey {
  return { pk: getShardPartitionKey(topicUid, getShardIndex(streamId, SHARD_COUNT)), sk: streamId };
}

export interface ResolvedStream {
  readonly record: VersionedRecord<StreamState>;
  /** `record.value` with the outcome of its pending append applied. It has no `pendingAppend`. */
  readonly state: StreamState;
  /**
   * False if an intent was found aborted. That outcome is reliable only if `record` is still current, and so still pins
   * the log: the caller must first store `state` with a write that is conditional on `record`.
   */
  readonly isDefinitive: boolean;
}

/**
 * Stores the state of write streams. An append leaves its intent pending, and the next append records that outcome in the
 * same write that stores its own intent, so a busy stream costs one write for each append. A background job resolves the
 * last append. A pending intent pins its part of the log against expiry.
 */
export class StreamStore {
  readonly records: TombstonedRecordStore<StreamState>;
  readonly #dependencies: StreamStoreDependencies;
  /** For each quarantine topic, the topics whose streams may have intents on its log. */
  readonly #quarantineSources: RecordStore<true>;
  /** By intent token. It saves the next append from searching the log for a batch that this worker has seen commit. */
  readonly #committedIntents = createLruCache<MessageIdRange>(10_000);

  constructor(dependencies: StreamStoreDependencies) {
    const { runtime } = dependencies;
    this.#dependencies = dependencies;
    this.records = new TombstonedRecordStore(runtime, streamCodec, {
      getDueAtMs: (state) => state.pendingAppend?.dueAtMs,
    });
    this.#quarantineSources = new RecordStore(runtime, markerCodec);
  }

  /**
   * Appends `messages` under `intent`, unless the intent already has an outcome. Without `messages`, finds the intent's
   * batch in the log or aborts the intent, so that the batch can never be stored.
   */
  async commitIntent(
    intent: AppendIntent | undefined,
    messages: Uint8Array[] = [],
    orderingKeys: string | readonly string[] = '',
  ): Promise<IntentOutcome> {
    if (!intent) return toMessageIdRange([]);
    const cached = this.#committedIntents.get(intent.token);
    if (cached) return cached;
    const { log, pushNotifier, subscriptions } = this.#dependencies;
    const result = await log.appendOnce(intent, messages, orderingKeys);
    // Expiry can pass the intent's start position just before the intent is stored. From then on the pin retains the rest
    // of the log, including any batch of this intent, so a search may resume there. A writer must not resume: its intent
    // may have been aborted long ago by a log entry that has since expired.
    if (result.outcome === 'expired' && messages.length === 0) return this.commitIntent(result.renewedIntent);
    if (result.outcome !== 'stored') return 'aborted';
    const messageIds = toMessageIdRange(result.messageIds);
    this.#committedIntents.set(intent.token, messageIds);
    if (messages.length > 0) await pushNotifier.notifyAppended(intent.logId, subscriptions);
    return messageIds;
  }

  /** Like `commitIntent`, for the immediate and the scheduled messages together. Only the append's writer passes `batch`. */
  async commitValidMessages(
    { mainIntent, stagedRequest }: PendingAppend,
    batch?: { readonly immediateMessages: Uint8Array[]; readonly orderingKeys: string | readonly string[] },
  ): Promise<IntentOutcome> {
    const { scheduleRequests } = this.#dependencies;
    const outcome = await this.commitIntent(mainIntent, batch?.immediateMessages, batch?.orderingKeys);
    if (outcome === 'aborted') await scheduleRequests.abandon(stagedRequest);
    if (outcome === 'aborted' || !stagedRequest) return outcome;
    const isCommitted = await scheduleRequests.decide(stagedRequest, Boolean(mainIntent ?? batch));
    return isCommitted ? { ...outcome, scheduledIds: stagedRequest.scheduledIds } : 'aborted';
  }

  /**
   * Determines the outcome of the pending append in `record`, if any, without writing the record. An append that another
   * worker has not yet committed is aborted, and that worker retries it.
   */
  async resolvePendingAppend(record: VersionedRecord<StreamState>): Promise<ResolvedStream> {
    const { pendingAppend } = record.value;
    if (!pendingAppend) return { record, state: record.value, isDefinitive: true };
    const quarantine = await this.commitIntent(pendingAppend.quarantineIntent);
    const main = await this.commitValidMessages(pendingAppend);
    const state = applyAppendOutcome(record.value, pendingAppend, { quarantine, main });
    return { record, state, isDefinitive: quarantine !== 'aborted' && main !== 'aborted' };
  }

  /**
   * Call before a stream of `topicUid` stores an intent on the log of `quarantineTopicUid`. Otherwise `listPendingIntents`
   * would not find the intent, and it would not pin that log.
   */
  async registerQuarantineSource(topicUid: string, quarantineTopicUid: string): Promise<void> {
    const key = { pk: getSourcesPartitionKey(quarantineTopicUid), sk: topicUid };
    await this.#quarantineSources.update(key, (isRegistered) => (isRegistered ? undefined : true));
  }

  /** Handles a due stream record: deletes an expired tombstone, or stores the outcome of the pending append. */
  async resolveIfDue(key: ItemKey): Promise<void> {
    const record = await this.records.deleteExpiredTombstone(key);
    if (!record?.value.pendingAppend || record.value.pendingAppend.dueAtMs > this.#dependencies.runtime.clock.now())
      return;
    await this.records.write(key, (await this.resolvePendingAppend(record)).state, record);
  }

  /** Returns the pending intents on the log of `topicUid`. Log maintenance retains the log from the start of each. */
  async listPendingIntents(topicUid: string): Promise<AppendIntent[]> {
    const sources = await Array.fromAsync(this.#quarantineSources.list(getSourcesPartitionKey(topicUid)));
    const sourceTopicUids = sources.map(({ key }) => key.sk);
    const intents: AppendIntent[] = [];
    for (const pk of [topicUid, ...sourceTopicUids].flatMap(listShardPartitionKeys)) {
      for await (const { value } of this.records.list(pk)) {
        for (const intent of [value.pendingAppend?.mainIntent, value.pendingAppend?.quarantineIntent]) {
          if (intent?.logId === topicUid) intents.push(intent);
        }
      }
    }
    return intents;
  }

  /** Deletes the streams of a deleted topic. Idempotent. */
  async purgeTopic(topicUid: string): Promise<void> {
    for (const pk of listShardPartitionKeys(topicUid)) await this.records.deleteAll(pk);
    await this.#quarantineSources.deleteAll(getSourcesPartitionKey(topicUid));
  }
}
