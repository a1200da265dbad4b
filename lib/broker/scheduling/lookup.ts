/** Finds a scheduled message by the id that its publish returned. */

import { takeFirst } from '../../common/async.ts';
import { sumBy } from '../../common/collections.ts';
import type { SchedulingDependencies } from './dependencies.ts';
import { getGroupDueAtMs, getReceiptsPk, parseScheduledId, type ShardRef } from './keys.ts';
import { countLiveMessages, findGroup, listLiveIndexes, loadGroup } from './queue.ts';
import type { Release, ReleasedGroup } from './shard-state.ts';

export type ScheduledStatus = { readonly dueAtMs: number } & (
  | { readonly state: 'waiting'; readonly message: Uint8Array }
  | { readonly state: 'published'; readonly messageId: string }
  /** A lost message's stored data is damaged. */
  | { readonly state: 'cancelled' | 'lost' }
);

/** Returns the only receipt that can hold `groupKey`. */
async function findReceipt(
  { scheduleShards }: SchedulingDependencies,
  ref: ShardRef,
  groupKey: string,
): Promise<Release | undefined> {
  const [record] = await takeFirst(scheduleShards.receipts.list(getReceiptsPk(ref), { from: groupKey, limit: 1 }), 1);
  return record?.value;
}

/** Returns those of the ascending `groupKeys` that are in a receipt. Reads each receipt once. */
export async function findReleasedGroups(
  dependencies: SchedulingDependencies,
  ref: ShardRef,
  groupKeys: readonly string[],
): Promise<ReleasedGroup[]> {
  const requestedKeys = new Set(groupKeys);
  const groups: ReleasedGroup[] = [];
  let readUntilKey = '';
  for (const groupKey of groupKeys) {
    if (groupKey <= readUntilKey) continue;
    const receipt = await findReceipt(dependencies, ref, groupKey);
    if (!receipt) break;
    groups.push(...receipt.groups.filter(({ key }) => requestedKeys.has(key)));
    readUntilKey = receipt.lastKey;
  }
  return groups;
}

/** Returns undefined if the topic has no such message, or if its receipt has expired. */
export async function findScheduled(
  dependencies: SchedulingDependencies,
  topicUid: string,
  scheduledId: string,
): Promise<ScheduledStatus | undefined> {
  const { runtime, scheduleShards } = dependencies;
  const position = parseScheduledId(topicUid, scheduledId);
  if (!position) return undefined;
  const { shard, groupKey, index } = position;
  const ref = { topicUid, shard };
  const dueAtMs = getGroupDueAtMs(groupKey);
  const queued = await findGroup(runtime, ref, await scheduleShards.read(ref), groupKey);
  const isLive = queued && listLiveIndexes(queued).includes(index);
  const block = isLive ? await loadGroup(runtime, ref, queued) : undefined;
  if (block) return { dueAtMs, state: 'waiting', message: block.at(index) };

  // A receipt is stored before its groups are deleted, so a group that is missing above is found here.
  const receipt = await findReceipt(dependencies, ref, groupKey);
  const released = receipt?.groups.find(({ key }) => key === groupKey);
  const group = released ?? queued;
  if (!group || index >= group.messageCount) return undefined;
  if (group.cancelledIndexes?.includes(index)) return { dueAtMs, state: 'cancelled' };
  const messageId = receipt && released && getPublishedId(receipt, group, index);
  return messageId ? { dueAtMs, state: 'published', messageId } : { dueAtMs, state: 'lost' };
}

/** Returns the message id of the message at `index` of `group`, or undefined if the group is in no part of `receipt`. */
function getPublishedId({ groups, parts }: Release, group: ReleasedGroup, index: number): string | undefined {
  const groupIndex = groups.indexOf(group);
  const part = parts.find(({ groupIndexes }) => groupIndexes.includes(groupIndex));
  if (part?.firstMessageId === undefined) return undefined;
  const earlierIndexes = part.groupIndexes.filter((other) => other < groupIndex);
  const earlierCount = sumBy(earlierIndexes, (other) => countLiveMessages(groups[other] as ReleasedGroup));
  return String(BigInt(part.firstMessageId) + BigInt(earlierCount + listLiveIndexes(group).indexOf(index)));
}
