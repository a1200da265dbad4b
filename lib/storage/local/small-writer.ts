import { writevSync } from 'node:fs';
import type { FileHandle } from 'node:fs/promises';
import { MINUTE } from '../../common/time.ts';

/** A write may block the event loop only if the previous one took less than this. */
const MAX_BLOCKING_MS = 1;
/** The bound of the idle balance in each direction, and so about how long it takes to follow a change of the load. */
const MAX_BALANCE_MS = 20;
/** After a write that took STALL_MS, none may block for STALL_COOLDOWN_MS: a disk that is fast on average can still stall. */
const STALL_MS = 20;
const STALL_COOLDOWN_MS = MINUTE;

/**
 * Makes small synchronized writes. On a fast disk the two wake-ups of a thread pool call take as long as the flush, so while
 * the event loop is mostly idle it makes the write itself. A busy server or a slow disk uses the thread pool.
 */
export class SmallWriter {
  /** The event loop's recent idle time minus its busy time. */
  private idleBalanceMs = 0;
  private lastUtilization = performance.eventLoopUtilization();
  private lastDurationMs = Number.POSITIVE_INFINITY;
  private cooldownEndMs = 0;

  /** Returns the number of bytes written. */
  async write(handle: FileHandle, buffers: Uint8Array[], offset: number): Promise<number> {
    const startMs = performance.now();
    const isBlocking = this.isMostlyIdle() && this.lastDurationMs < MAX_BLOCKING_MS && startMs >= this.cooldownEndMs;
    const byteCount = isBlocking
      ? writevSync(handle.fd, buffers, offset)
      : (await handle.writev(buffers, offset)).bytesWritten;
    this.lastDurationMs = performance.now() - startMs;
    if (this.lastDurationMs >= STALL_MS) this.cooldownEndMs = startMs + this.lastDurationMs + STALL_COOLDOWN_MS;
    return byteCount;
  }

  private isMostlyIdle(): boolean {
    const utilization = performance.eventLoopUtilization();
    const { idle, active } = performance.eventLoopUtilization(utilization, this.lastUtilization);
    this.lastUtilization = utilization;
    this.idleBalanceMs = Math.max(-MAX_BALANCE_MS, Math.min(this.idleBalanceMs + idle - active, MAX_BALANCE_MS));
    return this.idleBalanceMs > 0;
  }
}
