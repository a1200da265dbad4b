import { crc32 } from 'node:zlib';
import { getGeneration, getNodeIndex, getRootPartition, type PartitionRef, PRIVATE_PARTITION } from './position.ts';

const OFFSET_DIGITS = 12;

const MIN_LOG_CODE = 1000;
const LOG_CODE_COUNT = 8000;
/** Covers a tree of depth 6, so `maxSplitDepth` must not exceed 6. */
const NODES_PER_GENERATION = 128;
/** GENERATIONS_PER_LOG_CODE * NODES_PER_GENERATION <= PRIVATE_PARTITION */
const GENERATIONS_PER_LOG_CODE = 7;
/** The number of generations of one log that have distinct message ids. */
export const MAX_GENERATIONS = LOG_CODE_COUNT * GENERATIONS_PER_LOG_CODE;

/**
 * A message id is a log code of 4 digits, a partition code of 3 and an offset of 12. It fits a signed 64-bit integer, as
 * Google's ids do. The log code starts at the hash of `logId`, so that a re-created topic is unlikely to repeat ids by
 * which consumers deduplicate, and it is incremented whenever the generations have used up the partition codes.
 */
export function formatMessageIdPrefix({ logId, partition }: PartitionRef): string {
  const generation = getGeneration(partition);
  const logCode = MIN_LOG_CODE + ((crc32(logId) + Math.floor(generation / GENERATIONS_PER_LOG_CODE)) % LOG_CODE_COUNT);
  const partitionCode = (generation % GENERATIONS_PER_LOG_CODE) * NODES_PER_GENERATION + getNodeIndex(partition);
  return `${logCode}${String(partitionCode).padStart(3, '0')}`;
}

/** Returns the ids of the offsets [start, end). */
export function formatMessageIds(ref: PartitionRef, start: number, end: number): string[] {
  const prefix = formatMessageIdPrefix(ref);
  const ids: string[] = [];
  // Offsets with the same number of digits share their padding, so an id takes one concatenation.
  for (let offset = start; offset < end;) {
    const digitCount = String(offset).length;
    const paddedPrefix = prefix + '0'.repeat(Math.max(0, OFFSET_DIGITS - digitCount));
    for (const limit = Math.min(end, 10 ** digitCount); offset < limit; offset++) ids.push(paddedPrefix + offset);
  }
  return ids;
}

export const isMessageId = (text: string): boolean => /^\d{19,22}$/.test(text);

export const parseMessageOffset = (messageId: string): number => Number(messageId.slice(7));

/** `messageId` must be from the log `logId`. Without `logId`, its generation must be below GENERATIONS_PER_LOG_CODE. */
export function parseMessageId(messageId: string, logId?: string): { partition: number; offset: number } {
  const offset = parseMessageOffset(messageId);
  const partitionCode = Number(messageId.slice(4, 7));
  if (partitionCode === PRIVATE_PARTITION) return { partition: PRIVATE_PARTITION, offset };
  const logCodeIndex = Number(messageId.slice(0, 4)) - MIN_LOG_CODE;
  const incrementCount =
    logId === undefined ? 0 : (logCodeIndex + LOG_CODE_COUNT - (crc32(logId) % LOG_CODE_COUNT)) % LOG_CODE_COUNT;
  const generation = incrementCount * GENERATIONS_PER_LOG_CODE + Math.floor(partitionCode / NODES_PER_GENERATION);
  return { partition: getRootPartition(generation) + (partitionCode % NODES_PER_GENERATION), offset };
}

/** Returns the sorted, distinct offsets of those `messageIds` that belong to the partition `ref`. */
export function getPartitionOffsets(ref: PartitionRef, messageIds: readonly string[]): number[] {
  const prefix = formatMessageIdPrefix(ref);
  const partitionIds = messageIds.filter((id) => isMessageId(id) && id.startsWith(prefix));
  return [...new Set(partitionIds.map(parseMessageOffset))].sort((a, b) => a - b);
}
