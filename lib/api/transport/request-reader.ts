import type { ServerHttp2Stream } from 'node:http2';
import type { Readable } from 'node:stream';
import { BackspoolError } from '../../common/errors.ts';
import { SECOND } from '../../common/time.ts';
import type { ByteBudget, Reservation } from './byte-budget.ts';
import type { Call } from './call.ts';
import { SMALL_REQUEST_BYTES, STREAM_WINDOW_BYTES } from './overload-limits.ts';
import { createRequestTooLargeError, decompress, tryDecompress } from './request-limits.ts';
import { CHECK_INTERVAL_MS, createOverloadedError, type PendingRequest, type RequestMemory } from './request-memory.ts';
import { createDeadlineExceededError, createServerStoppingError } from './status.ts';

/** The estimated memory of one call's stream, headers and promises. */
const CALL_OVERHEAD_BYTES = 16 * 1024;
/** A large request reserves memory only after this many bytes arrive, so headers alone cannot exhaust the budget. */
const RESERVE_AFTER_BYTES = 64 * 1024;
const DISCARD_TIMEOUT_MS = 10 * SECOND;
const REQUEST_CANCELLED = new BackspoolError('CANCELLED', 'The request was cancelled before it was read completely.');

/**
 * Reads and discards the rest of a request whose response has been written, because a client that is reset during its
 * upload never reads the response. Calls `onEnd` when `source` ends, or after `DISCARD_TIMEOUT_MS`.
 */
export function discardRequest(source: Readable, onEnd: () => void): void {
  if (source.readableEnded || source.destroyed) {
    onEnd();
    return;
  }
  const finish = (): void => {
    clearTimeout(timer);
    source.off('end', finish).off('close', finish);
    onEnd();
  };
  const timer = setTimeout(finish, DISCARD_TIMEOUT_MS).unref();
  source.on('end', finish).on('close', finish).resume();
}

/** Call after the response. Resets `stream` if the client does not end its request, since the stream would leak. */
export function closeAfterRequest(stream: ServerHttp2Stream): void {
  discardRequest(stream, () => {
    if (!stream.readableEnded) stream.close();
  });
}

export interface RequestReaderOptions {
  readonly call: Call;
  readonly methodPath: string;
  /** The size limit of one message, both before and after decompression. */
  readonly maxBytes: number;
}

/**
 * Reads a call's request messages within the limits of `RequestMemory`. It pauses the source while a chunk is unread, so TCP
 * or HTTP/2 flow control applies backpressure to a client that has to wait. For each message, call `readMessage`,
 * `admit` and `release`, in that order.
 */
export class RequestReader implements PendingRequest {
  private readonly smallBudget: ByteBudget;
  private unreadChunk: Buffer | undefined;
  private receivedBytes = 0;
  private reservation: Reservation | undefined;
  private isLarge = false;
  /** When the call started or the current message's first byte arrived. Undefined once the message is admitted. */
  private pendingSinceMs: number | undefined;
  /**
   * Defined during a large upload. A stall is measured in calls of `checkProgress` rather than in elapsed time, so that
   * a blocked event loop does not fail the upload.
   */
  private lastProgress: { readonly receivedBytes: number; checkCount: number } | undefined;
  private failure: BackspoolError | undefined;
  private resume: (() => void) | undefined;
  private readonly notify = (): void => this.resume?.();
  private readonly receiveChunk = (chunk: Buffer): void => {
    if (this.unreadChunk) this.source.pause().unshift(chunk);
    else this.unreadChunk = chunk;
    this.notify();
  };
  private readonly source: Readable;
  private readonly memory: RequestMemory;
  private readonly options: RequestReaderOptions;

  constructor(source: Readable, memory: RequestMemory, options: RequestReaderOptions) {
    this.source = source;
    this.memory = memory;
    this.options = options;
    this.smallBudget = memory.openCall(options.methodPath);
    source.on('data', this.receiveChunk).on('end', this.notify);
    source.on('aborted', () => this.fail(REQUEST_CANCELLED));
    this.track();
  }

  /**
   * Waits for the request's first chunk, and for its end if `isWhole` is true of that chunk. Resolves with the chunk if it
   * is the whole request, and otherwise with undefined. It consumes nothing, and takes one promise where `hasMore` takes four.
   */
  peekSingleChunk(isWhole: (chunk: Buffer) => boolean): Promise<Buffer | undefined> {
    return new Promise((resolve) => {
      this.resume = () => {
        const { source, unreadChunk, failure } = this;
        if (failure || source.isPaused() || (unreadChunk && !isWhole(unreadChunk))) resolve(undefined);
        else if (source.readableEnded) resolve(unreadChunk);
        else if (unreadChunk) this.track();
      };
      this.notify();
    });
  }

  /** Resolves to true when bytes are available, and to false when the request has ended. */
  async hasMore(): Promise<boolean> {
    for (;;) {
      if (this.failure) throw this.failure;
      if (this.unreadChunk) return true;
      if (this.source.readableEnded) return false;
      this.source.resume();
      await this.waitForEvent();
    }
  }

  /** Reads `length` bytes, or fewer if the request ends first. Without a `length`, reads to the end. */
  async readMessage(length: number | undefined, encoding = 'identity'): Promise<Buffer> {
    const { maxBytes } = this.options;
    if (length !== undefined && length > maxBytes) throw createRequestTooLargeError(maxBytes);
    const maxDecodedBytes = encoding === 'identity' ? (length ?? maxBytes) : maxBytes;
    const chunks: Buffer[] = [];
    this.receivedBytes = 0;
    while (this.receivedBytes !== length && (this.unreadChunk || (await this.hasMore()))) {
      chunks.push(this.takeChunk((length ?? Infinity) - this.receivedBytes));
      if (this.receivedBytes > maxBytes) throw createRequestTooLargeError(maxBytes);
      if (this.needsLargeBudget(length)) await this.reserve(this.memory.largeBudget, maxDecodedBytes);
    }
    return chunks.length === 1 ? (chunks[0] as Buffer) : Buffer.concat(chunks);
  }

  /**
   * The synchronous case of `readMessage`, which saves a promise per read: returns `length` bytes if the current chunk
   * has them all and they are too few to need a reservation yet, and otherwise undefined.
   */
  tryReadMessage(length: number): Buffer | undefined {
    const availableBytes = this.unreadChunk?.length ?? -1;
    if (length > Math.min(availableBytes, RESERVE_AFTER_BYTES, this.options.maxBytes)) return undefined;
    this.receivedBytes = 0;
    return this.takeChunk(length);
  }

  /** Waits until the message may be handled, and returns it decompressed. Its memory stays reserved until `release`. */
  async admit(bytes: Buffer, encoding: string): Promise<Uint8Array> {
    this.lastProgress = undefined;
    const isCompressed = encoding !== 'identity' && bytes.length > 0;
    if (!isCompressed && !this.isLarge && !this.requestReservation(this.smallBudget, bytes.length)) {
      await this.waitForReservation();
    }
    const message = isCompressed ? await this.decompressWithinBudget(bytes, encoding) : bytes;
    if (this.failure) throw this.failure;
    this.reservation?.resize(message.length);
    this.untrack();
    return message;
  }

  /** The synchronous case of `admit`, for an uncompressed message. If it returns false, call `admit`. */
  tryAdmit(bytes: Buffer): boolean {
    const maxBytes = Math.min(RESERVE_AFTER_BYTES, this.options.maxBytes);
    if (this.failure || bytes.length > maxBytes || this.smallBudget.isContended) return false;
    if (!this.requestReservation(this.smallBudget, bytes.length)) return false;
    this.untrack();
    return true;
  }

  /** Releases the current message's reservation. */
  release(): void {
    this.reservation?.release();
    this.reservation = undefined;
    this.isLarge = false;
    this.lastProgress = undefined;
    this.untrack();
  }

  /** Call exactly once, when the handler has returned or will not run. */
  close(): void {
    this.fail(REQUEST_CANCELLED);
    this.release();
    this.memory.closeCall(this.options.methodPath);
    this.unreadChunk = undefined;
    // Discard the rest of the request. Skipped after its end, because `off` and `resume` each schedule a callback.
    if (!this.source.readableEnded) this.source.off('data', this.receiveChunk).resume();
  }

  /** Makes the current and all later reads throw `error`. An admitted message keeps its reservation. */
  fail(error: BackspoolError): void {
    this.failure ??= error;
    this.untrack();
    this.notify();
  }

  checkProgress(nowMs: number): void {
    const { call } = this.options;
    const { admissionTimeoutMs, uploadStallTimeoutMs } = this.memory.limits;
    const deadlineMs = Math.min(call.deadlineMs ?? Infinity, (this.pendingSinceMs ?? nowMs) + admissionTimeoutMs);
    if (nowMs >= deadlineMs) this.fail(createDeadlineExceededError());
    // A call is also aborted when its client disconnects, but then no client reads this status.
    else if (call.isAborted) this.fail(createServerStoppingError());
    else if (this.isStalled() && this.memory.largeBudget.isContended) {
      this.fail(
        createOverloadedError(`this upload sent less than ${SMALL_REQUEST_BYTES} bytes in ${uploadStallTimeoutMs} ms`),
      );
    } else this.track();
  }

  private isStalled(): boolean {
    if (!this.lastProgress) return false;
    if (this.receivedBytes - this.lastProgress.receivedBytes >= SMALL_REQUEST_BYTES) this.recordProgress();
    return this.lastProgress.checkCount++ * CHECK_INTERVAL_MS > this.memory.limits.uploadStallTimeoutMs;
  }

  private recordProgress(): void {
    this.lastProgress = { receivedBytes: this.receivedBytes, checkCount: 0 };
  }

  private takeChunk(maxLength: number): Buffer {
    const chunk = this.unreadChunk as Buffer;
    const isSplit = chunk.length > maxLength;
    this.unreadChunk = isSplit ? chunk.subarray(maxLength) : undefined;
    this.receivedBytes += Math.min(chunk.length, maxLength);
    this.track();
    return isSplit ? chunk.subarray(0, maxLength) : chunk;
  }

  private needsLargeBudget(length: number | undefined): boolean {
    const isLarge = (length ?? this.receivedBytes) > SMALL_REQUEST_BYTES;
    return isLarge && !this.isLarge && this.receivedBytes > RESERVE_AFTER_BYTES;
  }

  /**
   * The decompressed size is unknown in advance, so each attempt reserves its maximum output: first
   * `SMALL_REQUEST_BYTES` from the small budget, then `maxBytes` from the large one.
   */
  private async decompressWithinBudget(bytes: Buffer, encoding: string): Promise<Uint8Array> {
    const { maxBytes } = this.options;
    if (!this.isLarge) {
      await this.reserve(this.smallBudget, SMALL_REQUEST_BYTES);
      const message = await tryDecompress(bytes, encoding, Math.min(SMALL_REQUEST_BYTES, maxBytes));
      if (message) return message;
      await this.reserve(this.memory.largeBudget, maxBytes);
      this.lastProgress = undefined;
    }
    return decompress(bytes, encoding, maxBytes);
  }

  private async reserve(budget: ByteBudget, bytes: number): Promise<void> {
    this.requestReservation(budget, bytes);
    await this.waitForReservation();
    if (this.isLarge) this.recordProgress();
  }

  /** Replaces the current reservation with one of `bytes` from `budget`. Returns whether it was granted immediately. */
  private requestReservation(budget: ByteBudget, bytes: number): boolean {
    this.reservation?.release();
    this.isLarge = budget === this.memory.largeBudget;
    this.reservation = budget.reserve(bytes, this.notify);
    this.track();
    return this.reservation.isGranted;
  }

  private async waitForReservation(): Promise<void> {
    while (!this.reservation?.isGranted && !this.failure) await this.waitForEvent();
    if (this.failure) throw this.failure;
  }

  private waitForEvent(): Promise<void> {
    return new Promise((resolve) => {
      this.resume = resolve;
    });
  }

  /** Reports to `memory` the bytes that this request holds without a reservation. */
  private track(): void {
    if (this.failure) return;
    this.pendingSinceMs ??= Date.now();
    const inTransitBytes = this.isLarge
      ? STREAM_WINDOW_BYTES
      : this.source.readableLength + (this.unreadChunk?.length ?? 0);
    this.memory.track(
      this,
      this.reservation?.isGranted ? 0 : CALL_OVERHEAD_BYTES + this.receivedBytes + inTransitBytes,
    );
  }

  private untrack(): void {
    this.pendingSinceMs = undefined;
    this.memory.untrack(this);
  }
}
