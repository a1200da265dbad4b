/** Cancels waiting messages. One write of the shard's record decides whether a cancellation or a release comes first. */

import { backOff, mapConcurrently } from '../../common/async.ts';
import { splitIntoChunks } from '../../common/collections.ts';
import { createContentionError, MAX_CONFLICTS } from '../../storage/record-store.ts';
import type { SchedulingDependencies } from './dependencies.ts';
import {
  formatScheduledId,
  getGroupDueAtMs,
  getStateKey,
  parseScheduledId,
  type ScheduledPosition,
  type ShardRef,
} from './keys.ts';
import { findReleasedGroups } from './lookup.ts';
import { findGroups, putCancellationMarkers } from './queue.ts';
import type { Cancellation, ReleasedGroup, ShardState } from './shard-state.ts';

/** The most groups that one range query looks for. Their items fit in DynamoDB's page of 1 MB. */
const GROUPS_PER_QUERY = 100;
const QUERY_CONCURRENCY = 4;

/** An id that is in neither list has entered the topic, is entering it, or is unknown. */
export interface CancelResult {
  readonly cancelledIds: string[];
  /** An earlier call cancelled these, which may be an attempt of this one whose response was lost. */
  readonly alreadyCancelledIds: string[];
}

/** `messageIds` must be distinct. Both lists of the result are in their order. */
export async function cancelScheduled(
  dependencies: SchedulingDependencies,
  topicUid: string,
  messageIds: readonly string[],
): Promise<CancelResult> {
  const positions = messageIds.flatMap((id) => parseScheduledId(topicUid, id) ?? []);
  const results = await mapConcurrently(
    Map.groupBy(positions, ({ shard }) => shard),
    ([shard, shardPositions]) => cancelInShard(dependencies, { topicUid, shard }, shardPositions),
  );
  const selectIds = (list: keyof ShardResult): string[] => {
    const ids = new Set(results.flatMap((result) => result[list].map((at) => formatScheduledId(topicUid, at))));
    return messageIds.filter((id) => ids.has(id));
  };
  return { cancelledIds: selectIds('cancelled'), alreadyCancelledIds: selectIds('alreadyCancelled') };
}

interface ShardResult {
  readonly cancelled: readonly ScheduledPosition[];
  readonly alreadyCancelled: readonly ScheduledPosition[];
}

async function cancelInShard(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  positions: readonly ScheduledPosition[],
): Promise<ShardResult> {
  const { runtime, scheduleShards } = dependencies;
  for (let conflictCount = 0; conflictCount < MAX_CONFLICTS; conflictCount++) {
    if (conflictCount > 0) await backOff(runtime, conflictCount + 2);
    const state = await scheduleShards.read(ref);
    const { waiting, alreadyCancelled } = await classifyPositions(dependencies, ref, state, positions);
    if (waiting.length === 0) return { cancelled: [], alreadyCancelled };
    // The record holds only one cancellation, so the previous one needs its markers first.
    if (state.lastCancellation) await putCancellationMarkers(runtime, ref, state.lastCancellation);
    const sequence = (state.lastCancellation?.sequence ?? 0) + 1;
    const selectUnsealed = ({ sealedUntilMs }: ShardState): ScheduledPosition[] =>
      waiting.filter(({ groupKey }) => getGroupDueAtMs(groupKey) > sealedUntilMs);
    const { before, after } = await scheduleShards.run(ref, (current) =>
      current.lastCancellation?.sequence === state.lastCancellation?.sequence
        ? applyCancellation(current, sequence, selectUnsealed(current))
        : undefined,
    );
    if (before === after) continue;
    await compactCancellation(dependencies, ref, after.lastCancellation as Cancellation);
    return { cancelled: selectUnsealed(before), alreadyCancelled };
  }
  throw createContentionError(getStateKey(ref));
}

/** Returns the queued or released group of each of `positions` that has one, by group key. */
async function readGroups(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  state: ShardState,
  positions: readonly ScheduledPosition[],
): Promise<Map<string, ReleasedGroup>> {
  const groupKeys = [...new Set(positions.map(({ groupKey }) => groupKey))].sort();
  const groups = await mapConcurrently(
    splitIntoChunks(groupKeys, GROUPS_PER_QUERY),
    async (keys) => [
      ...(await findReleasedGroups(
        dependencies,
        ref,
        keys.filter((key) => key <= state.releasedKey),
      )),
      ...(await findGroups(
        dependencies.runtime,
        ref,
        state,
        keys.filter((key) => key > state.releasedKey),
      )),
    ],
    QUERY_CONCURRENCY,
  );
  return new Map(groups.flat().map((group) => [group.key, group]));
}

async function classifyPositions(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  state: ShardState,
  positions: readonly ScheduledPosition[],
): Promise<{ waiting: ScheduledPosition[]; alreadyCancelled: ScheduledPosition[] }> {
  const groups = await readGroups(dependencies, ref, state, positions);
  const known = positions.filter(({ groupKey, index }) => index < (groups.get(groupKey)?.messageCount ?? 0));
  const isCancelled = ({ groupKey, index }: ScheduledPosition): boolean =>
    groups.get(groupKey)?.cancelledIndexes?.includes(index) ?? false;
  return {
    waiting: known.filter((at) => !isCancelled(at) && getGroupDueAtMs(at.groupKey) > state.sealedUntilMs),
    alreadyCancelled: known.filter(isCancelled),
  };
}

function applyCancellation(state: ShardState, sequence: number, positions: readonly ScheduledPosition[]): ShardState {
  const groups = [...Map.groupBy(positions, ({ groupKey }) => groupKey)].map(
    ([groupKey, groupPositions]) => [groupKey, groupPositions.map(({ index }) => index)] as const,
  );
  const waitingCount = state.waitingCount - positions.length;
  return { ...state, waitingCount, lastCancellation: { sequence, groups } };
}

/** Moves `cancellation` from the shard's record to marker items. Never rejects, because it is in effect already. */
async function compactCancellation(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  cancellation: Cancellation,
): Promise<void> {
  const { sequence } = cancellation;
  try {
    await putCancellationMarkers(dependencies.runtime, ref, cancellation);
    await dependencies.scheduleShards.run(ref, (state) =>
      state.lastCancellation?.sequence === sequence
        ? { ...state, lastCancellation: { sequence, groups: [] } }
        : undefined,
    );
  } catch (error) {
    dependencies.runtime.telemetry.error('storing the markers of a cancellation', error);
  }
}
