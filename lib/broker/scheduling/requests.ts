/**
 * Stores a request that has scheduled messages, all or nothing:
 *
 * 1. The shard's record lists the request as open, with the intent of its immediate messages if it has any.
 * 2. Its groups are written.
 * 3. The immediate messages are appended under the intent.
 * 4. The shard's record commits the request.
 *
 * Any worker can resolve an abandoned request: it commits it if the log has the intent's batch, and otherwise aborts it.
 */

import { defineObjectCodec } from '../../common/codec.ts';
import { minBy } from '../../common/collections.ts';
import { notFound } from '../../common/errors.ts';
import { DAY } from '../../common/time.ts';
import type { AppendIntent } from '../../log/position.ts';
import type { TopicMetadata } from '../metadata/resource-metadata.ts';
import { getShardIndex } from '../streams/shards.ts';
import type { FilteredIds } from '../transforms/filtered-ids.ts';
import type { SchedulingDependencies } from './dependencies.ts';
import { createScheduledIdFormatter, formatGroupKey, getAbortKey, SHARD_COUNT, type ShardRef } from './keys.ts';
import { putGroups } from './queue.ts';
import { createCommitFilter, getReleaseAtMs, type OpenRequest, type ShardState } from './shard-state.ts';
import type { ShardCommand } from './shard-store.ts';

export interface PublishBatch {
  readonly messages: Uint8Array[];
  readonly orderingKey: string;
  /** For each of `messages`, its due time, or undefined to append it now. Undefined if no message has a due time. */
  readonly dueTimesMs?: readonly (number | undefined)[] | undefined;
  /** The request's other messages, which a transform filtered out. */
  readonly filteredIds?: FilteredIds | undefined;
}

export interface RequestRef extends ShardRef {
  readonly sequence: number;
}

/** A request whose groups are stored. */
export interface StagedRequest extends RequestRef {
  /** For each message of the request, its scheduled id, or '' if it is appended immediately. */
  readonly scheduledIds: readonly string[];
}

export const stagedRequestCodec = defineObjectCodec<StagedRequest>()({
  topicUid: 'topic',
  shard: 'shard',
  sequence: 'sequence',
  scheduledIds: 'ids',
});

/** What remains to be done for a batch: append `immediateMessages` under `intent`, and then commit `stagedRequest`. */
export interface PreparedBatch {
  readonly immediateMessages: Uint8Array[];
  /** Undefined if there are no immediate messages. */
  readonly intent: AppendIntent | undefined;
  /** Undefined if there are no scheduled messages. */
  readonly stagedRequest?: StagedRequest | undefined;
}

const COALESCING_WINDOW_MS = 100;

/**
 * Each distinct due time costs an item, and a publisher that adds a delay to its clock gives nearly every message its own.
 * Replaces the times within each window of COALESCING_WINDOW_MS with the latest of them, so none becomes earlier.
 */
function coalesceDueTimes(dueTimesMs: readonly (number | undefined)[]): (number | undefined)[] {
  const descendingTimesMs = [...new Set(dueTimesMs)].filter((timeMs) => timeMs !== undefined).sort((a, b) => b - a);
  const coalescedByTimeMs = new Map<number | undefined, number>();
  let windowEndMs = Infinity;
  for (const timeMs of descendingTimesMs) {
    if (windowEndMs - timeMs >= COALESCING_WINDOW_MS) windowEndMs = timeMs;
    coalescedByTimeMs.set(timeMs, windowEndMs);
  }
  return dueTimesMs.map((timeMs) => coalescedByTimeMs.get(timeMs));
}

/** Returns the id of each message of a request, given the ids of its immediate messages. */
export function mergeMessageIds(scheduledIds: readonly string[] | undefined, immediateIds: string[]): string[] {
  const remainingIds = immediateIds.values();
  return scheduledIds?.map((id) => id || (remainingIds.next().value as string)) ?? immediateIds;
}

export class ScheduleRequests {
  readonly #dependencies: SchedulingDependencies;
  /** The shard of this worker's messages without an ordering key. It is random, so that workers seldom conflict. */
  #stickyShard: number | undefined;

  constructor(dependencies: SchedulingDependencies) {
    this.#dependencies = dependencies;
  }

  /** Steps 1 and 2. For a batch without scheduled messages, it only creates the intent. */
  async prepare(topic: TopicMetadata, { messages, orderingKey, dueTimesMs }: PublishBatch): Promise<PreparedBatch> {
    const { log } = this.#dependencies;
    const immediateMessages = dueTimesMs ? messages.filter((_, index) => dueTimesMs[index] === undefined) : messages;
    const intent = immediateMessages.length > 0 ? await log.createIntent(topic.uid, orderingKey) : undefined;
    if (!dueTimesMs || immediateMessages.length === messages.length) return { immediateMessages, intent };
    // `topic` may be stale, and no seal stops a write to a shard.
    if (await log.metadata.isDeleted(topic.uid)) throw notFound(topic.name);

    const ref = { topicUid: topic.uid, shard: this.#selectShard(orderingKey) };
    // Another request's message with the same key could be due between two times that were coalesced.
    const groupTimesMs = orderingKey === '' ? coalesceDueTimes(dueTimesMs) : dueTimesMs;
    const scheduledTimesMs = groupTimesMs.filter((dueAtMs) => dueAtMs !== undefined);
    const { sequence, firstDueAtMs } = await this.#open(ref, scheduledTimesMs, intent);
    const formatId = createScheduledIdFormatter(topic.uid);
    const groups = new Map<string, Uint8Array[]>();
    const scheduledIds = groupTimesMs.map((dueAtMs, messageIndex) => {
      if (dueAtMs === undefined) return '';
      const groupKey = formatGroupKey(Math.max(dueAtMs, firstDueAtMs), sequence);
      const group = groups.get(groupKey) ?? [];
      groups.set(groupKey, group);
      const index = group.push(messages[messageIndex] as Uint8Array) - 1;
      return formatId({ shard: ref.shard, groupKey, index });
    });
    const stagedRequest = { ...ref, sequence, scheduledIds };
    await putGroups(this.#dependencies.runtime, ref, groups).catch(async (error: unknown) => {
      await this.abandon(stagedRequest);
      throw error;
    });
    return { immediateMessages, intent, stagedRequest };
  }

  /** Step 4. The request's intent, if it has one, must be stored. Returns false if the request has been aborted. */
  commit(request: RequestRef): Promise<boolean> {
    return this.#close(request, true);
  }

  /** Decides a request that is still open, so that its writer can no longer commit it. Returns whether it is committed. */
  async resolve(request: RequestRef): Promise<boolean> {
    const state = await this.#dependencies.scheduleShards.read(request);
    const open = state.openRequests.find(({ sequence }) => sequence === request.sequence);
    if (!open) return this.#isCommitted(request, state);
    this.#dependencies.runtime.telemetry.markCoverage('schedule.request-resolved');
    return this.#close(request, open.intent !== undefined && (await this.#resolveIntent(open.intent)));
  }

  /** Commits `request` if `mayCommit`: the caller is its writer, or has found its intent stored. Otherwise resolves it. */
  decide(request: RequestRef, mayCommit: boolean): Promise<boolean> {
    return mayCommit ? this.commit(request) : this.resolve(request);
  }

  /** For a writer that gives up `request`. Never rejects, because the shard's job would resolve the request too. */
  async abandon(request: RequestRef | undefined): Promise<void> {
    if (!request) return;
    await this.resolve(request).catch((error: unknown) =>
      this.#dependencies.runtime.telemetry.error('aborting a scheduled publish', error),
    );
  }

  /** An ordering key always has the same shard, so its messages are released in the order of their due times. */
  #selectShard(orderingKey: string): number {
    if (orderingKey !== '') return getShardIndex(orderingKey, SHARD_COUNT);
    this.#stickyShard ??= Math.floor(this.#dependencies.runtime.random.nextFraction() * SHARD_COUNT);
    return this.#stickyShard;
  }

  async #open(ref: ShardRef, dueTimesMs: readonly number[], intent: AppendIntent | undefined): Promise<OpenRequest> {
    const { runtime, scheduleShards } = this.#dependencies;
    const token = runtime.random.nextToken();
    const openedAtMs = Math.floor(runtime.clock.now());
    const findRequest = (state: ShardState): OpenRequest | undefined =>
      state.openRequests.find((request) => request.token === token);
    const { after } = await scheduleShards.run(ref, (state) => {
      if (findRequest(state)) return undefined;
      // A due time that a release has already sealed moves to the first millisecond after the seal.
      const firstDueAtMs = Math.max(Math.min(...dueTimesMs), state.sealedUntilMs + 1);
      const lastDueAtMs = Math.max(firstDueAtMs, ...dueTimesMs);
      const sequence = state.nextSequence;
      const request = {
        token,
        sequence,
        messageCount: dueTimesMs.length,
        firstDueAtMs,
        lastDueAtMs,
        openedAtMs,
        intent,
      };
      return { ...state, nextSequence: sequence + 1, openRequests: [...state.openRequests, request] };
    });
    return findRequest(after) as OpenRequest;
  }

  /** Returns whether the log has the intent's batch. If not, it never will. The open request pins the log. */
  async #resolveIntent(intent: AppendIntent): Promise<boolean> {
    const result = await this.#dependencies.log.appendOnce(intent, [], '');
    return result.outcome === 'expired' ? this.#resolveIntent(result.renewedIntent) : result.outcome === 'stored';
  }

  async #close(request: RequestRef, shouldCommit: boolean): Promise<boolean> {
    const { runtime, scheduleShards } = this.#dependencies;
    const command = createCloseCommand(request.sequence, shouldCommit, runtime.clock.now());
    const { before, after } = await scheduleShards.run(request, command);
    if (before === after) return this.#isCommitted(request, after);
    const releaseAtMs = getReleaseAtMs(after);
    if (releaseAtMs < getReleaseAtMs(before)) await scheduleShards.scheduleJob(request, releaseAtMs);
    return shouldCommit;
  }

  /** For a request that is not open in `state`. Cleanup writes an abort's marker before it removes it from the state. */
  async #isCommitted(request: RequestRef, state: ShardState): Promise<boolean> {
    if (!createCommitFilter(state)(request.sequence)) return false;
    return !(await this.#dependencies.scheduleShards.abortMarkers.get(getAbortKey(request, request.sequence)));
  }
}

function createCloseCommand(sequence: number, shouldCommit: boolean, nowMs: number): ShardCommand {
  return (state) => {
    const request = state.openRequests.find((open) => open.sequence === sequence);
    if (!request) return undefined;
    const openRequests = state.openRequests.filter((open) => open !== request);
    // The groups of an aborted request are deleted like any others, once a release has passed them.
    const nextDueAtMs = minBy([state.nextDueAtMs, request.firstDueAtMs], (timeMs) => timeMs ?? Infinity);
    if (shouldCommit)
      return { ...state, openRequests, nextDueAtMs, waitingCount: state.waitingCount + request.messageCount };
    const abortedRequests = [...state.abortedRequests, { sequence, lastDueAtMs: request.lastDueAtMs }];
    return { ...state, openRequests, nextDueAtMs, abortedRequests, cleanupAtMs: state.cleanupAtMs ?? nowMs + DAY };
  };
}
