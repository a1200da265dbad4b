/**
 * Finds a message's dead letters. Dead-lettering stores the link only in the dead letter's broker metadata. Log
 * maintenance indexes those links in chunks (see link-store.ts), and a lookup reads the log only beyond the stored chunks.
 * It caches 4 bytes for each dead letter of the chunks that it has used, so a worker reads each one once.
 */

import { mapConcurrently, takeFirst } from '../../common/async.ts';
import { createLruCache } from '../../common/cache.ts';
import { type DeadLetterOrigin, getBrokerMetadata } from '../../common/message/broker-metadata.ts';
import { createBacklogFrom, type OffsetRange } from '../../log/backlog.ts';
import { findDivergence } from '../../log/divergence.ts';
import { ignoreDataLoss } from '../../log/errors.ts';
import type { Log } from '../../log/log.ts';
import { type LogMetadata, listPartitions } from '../../log/log-metadata.ts';
import { parseMessageOffset } from '../../log/message-ids.ts';
import { getPartitionCacheKey, MAX_OFFSET, maxPosition, type PartitionRef, type Position } from '../../log/position.ts';
import { readCopies } from '../redrive/private-log.ts';
import type { ScannedMessage } from '../search/scanned-message.ts';
import { CHUNK_OFFSETS, getChunkBase, type LinkStore, type OriginChunk } from './link-store.ts';
import { readMessageAt } from './read-message.ts';

export interface DeadLetter {
  readonly message: ScannedMessage;
  readonly origin: DeadLetterOrigin;
}

/** 16 MB, for 4 million dead letters. */
const MAX_CACHED_CHUNKS = 1024;

const getChunkCacheKey = (ref: PartitionRef, base: number): string => `${getPartitionCacheKey(ref)}#${base}`;
const getFingerprint = (messageId: string): number => (parseMessageOffset(messageId) % 0xffff_ffff) + 1;

/** The state of one lookup's searches. */
export interface SearchBudget {
  /** On the `getElapsedMs` clock. */
  readonly deadlineMs: number;
  /** A search has stopped at the deadline or at damage, so dead letters may be missing. */
  isIncomplete: boolean;
}

export class DeadLetterIndex {
  private readonly log: Log;
  private readonly links: LinkStore;
  private readonly chunks = createLruCache<OriginChunk>(MAX_CACHED_CHUNKS);

  constructor(log: Log, links: LinkStore) {
    this.links = links;
    this.log = log;
  }

  /** Returns the dead letters in the log `logId`, published from `startUs` on, whose original has the id `originalId`. */
  async findDeadLetters(
    logId: string,
    originalId: string,
    startUs: number,
    budget: SearchBudget,
  ): Promise<DeadLetter[]> {
    const deadLetters: DeadLetter[] = [];
    for (const partition of listPartitions(await this.log.metadata.get(logId))) {
      const ref = { logId, partition };
      const offsets = await this.findOffsets(ref, getFingerprint(originalId), startUs, budget).catch(ignoreDataLoss);
      budget.isIncomplete ||= !offsets;
      const messages = await mapConcurrently(offsets ?? [], (offset) => readMessageAt(this.log, { ...ref, offset }));
      for (const message of messages) {
        const { origin } = message ? getBrokerMetadata(message.storedBytes) : {};
        if (message && origin?.messageId === originalId) deadLetters.push({ message, origin });
      }
    }
    return deadLetters.sort((a, b) => a.message.publishTimeUs - b.message.publishTimeUs);
  }

  /**
   * Stores the chunks of the dead letters that have arrived since the last call, so that a lookup on any worker reads fewer
   * than `minIndexedDeadLetters` older ones. Returns false if its time limit left some for the next call.
   */
  async storeNewChunks(logId: string, logMetadata: LogMetadata): Promise<boolean> {
    const { clock, config } = this.log.runtime;
    const budget = { deadlineMs: clock.getElapsedMs() + config.jobTimeBudgetMs / 4, isIncomplete: false };
    for (const partition of listPartitions(logMetadata))
      if (!(await this.storePartition({ logId, partition }, budget))) return false;
    return true;
  }

  private async storePartition(ref: PartitionRef, budget: SearchBudget): Promise<boolean> {
    const { reader, watermarks, runtime } = this.log;
    const { minIndexedDeadLetters } = runtime.config;
    const tail = await reader.readTail(ref);
    if (tail.offset < minIndexedDeadLetters) return true;
    const [last] = await takeFirst(this.links.listSummaries(ref, { start: 0, end: MAX_OFFSET }, { reverse: true }), 1);
    if (last && (await findDivergence(this.log, ref, last.next))) {
      // A table restore has retained the chunk and lost some of its dead letters, whose offsets are reused.
      await this.links.deleteOrigins(ref, { start: last.base, end: MAX_OFFSET });
      return false;
    }
    const { logStart } = await watermarks.readConsistent(ref);
    const startOffset = Math.max(last?.next.offset ?? 0, logStart.offset);
    if (tail.offset - startOffset < minIndexedDeadLetters) return true;
    for (let base = getChunkBase(startOffset); base < tail.offset; base += CHUNK_OFFSETS) {
      if (runtime.clock.getElapsedMs() > budget.deadlineMs) return false;
      const chunk = await this.loadChunk(ref, base, logStart);
      await this.extendChunk(ref, chunk, Math.min(tail.offset, base + CHUNK_OFFSETS), budget).catch(ignoreDataLoss);
      await this.links.writeChunk(ref, base, chunk);
      runtime.telemetry.markCoverage('lookup.chunk-stored');
    }
    return true;
  }

  /** Returns the stored chunk, or else an empty one. */
  private async loadChunk(ref: PartitionRef, base: number, logStart: Position): Promise<OriginChunk> {
    const stored = await this.links.readChunk(ref, base).catch(ignoreDataLoss);
    const chunk = stored ?? {
      fingerprints: new Uint32Array(CHUNK_OFFSETS),
      next: await this.log.reader.locateOffset(ref, base),
    };
    chunk.next = maxPosition(chunk.next, logStart);
    return chunk;
  }

  /** Returns the cached chunk of `offsets`, unless it lacks many of them and the stored one has more. */
  private async getNewestChunk(ref: PartitionRef, offsets: OffsetRange, logStart: Position): Promise<OriginChunk> {
    const key = getChunkCacheKey(ref, offsets.start);
    const cached = this.chunks.get(key);
    if (cached) cached.next = maxPosition(cached.next, logStart);
    if (cached && offsets.end - cached.next.offset < this.log.runtime.config.minIndexedDeadLetters) return cached;
    const loaded = await this.loadChunk(ref, offsets.start, logStart);
    if (cached && cached.next.offset >= loaded.next.offset) return cached;
    this.chunks.set(key, loaded);
    return loaded;
  }

  /** Returns the bases of the complete chunks in `bases` that do not have `fingerprint`, according to their summaries. */
  private async findExcludedChunks(ref: PartitionRef, bases: OffsetRange, fingerprint: number): Promise<Set<number>> {
    const excludedBases = new Set<number>();
    if (bases.end - bases.start < CHUNK_OFFSETS) return excludedBases;
    const summaries = await Array.fromAsync(this.links.listSummaries(ref, bases)).catch(ignoreDataLoss);
    for (const { base, next, intervals } of summaries ?? []) {
      const mayContain = intervals.some(([min, max]) => min <= fingerprint && fingerprint <= max);
      if (!mayContain && next.offset >= base + CHUNK_OFFSETS) excludedBases.add(base);
    }
    return excludedBases;
  }

  private async findOffsets(
    ref: PartitionRef,
    fingerprint: number,
    startUs: number,
    budget: SearchBudget,
  ): Promise<number[]> {
    const { reader, watermarks, runtime } = this.log;
    const { logStart } = await watermarks.readConsistent(ref);
    const [start, tail] = await Promise.all([reader.locateTime(ref, startUs), reader.readTail(ref)]);
    if (start.offset >= tail.offset) return [];
    const bases = { start: getChunkBase(start.offset), end: tail.offset };
    const excludedBases = await this.findExcludedChunks(ref, bases, fingerprint);
    const offsets: number[] = [];
    for (let base = bases.start; base < bases.end; base += CHUNK_OFFSETS) {
      if (excludedBases.has(base)) continue;
      const end = Math.min(tail.offset, base + CHUNK_OFFSETS);
      const wasCached = this.chunks.get(getChunkCacheKey(ref, base))?.next.offset === end;
      const chunk = await this.getNewestChunk(ref, { start: base, end }, logStart);
      if (chunk.next.offset < end) await this.extendChunk(ref, chunk, end, budget);
      offsets.push(...findIndexes(chunk.fingerprints, fingerprint).map((index) => base + index));
      if (!wasCached && end < tail.offset && runtime.clock.getElapsedMs() > budget.deadlineMs) {
        budget.isIncomplete = true;
        break;
      }
    }
    return offsets;
  }

  /** Concurrent calls store the same values. `chunk.next` never passes a damaged message, which may be restored. */
  private async extendChunk(ref: PartitionRef, chunk: OriginChunk, end: number, budget: SearchBudget): Promise<void> {
    let hasDamage = false;
    for await (const { messages, damageError } of readCopies(this.log, ref, createBacklogFrom(chunk.next), { end })) {
      for (const { storedBytes, offset } of messages) {
        const { origin } = getBrokerMetadata(storedBytes);
        if (origin) chunk.fingerprints[offset % CHUNK_OFFSETS] = getFingerprint(origin.messageId);
      }
      const last = messages.at(-1);
      if (last && !hasDamage)
        chunk.next = maxPosition(chunk.next, { entryKey: last.entryKey, offset: last.offset + 1 });
      hasDamage ||= damageError !== undefined;
    }
    budget.isIncomplete ||= hasDamage;
  }
}

function findIndexes(fingerprints: Uint32Array, fingerprint: number): number[] {
  const indexes: number[] = [];
  for (let index = fingerprints.indexOf(fingerprint); index >= 0; index = fingerprints.indexOf(fingerprint, index + 1))
    indexes.push(index);
  return indexes;
}
