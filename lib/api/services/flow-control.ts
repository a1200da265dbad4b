import type { Broker, Delivery } from '../../broker/broker.ts';
import { findFirstIndex } from '../../common/collections.ts';
import { SECOND } from '../../common/time.ts';

/** A number of messages and of bytes that a stream may have outstanding. */
export interface Permits {
  readonly messageCount: number;
  readonly byteCount: number;
}

/** The messages of one lease that a stream has sent. */
interface SentLease {
  /** In ascending order. */
  readonly offsets: number[];
  /** For each of `offsets`, the message's size, or ENDED. */
  readonly sizes: number[];
  outstandingCount: number;
}

const ENDED = -1;
/** A lease is small if the outstanding messages and the remaining permits are each at least this multiple of its size. */
const SMALL_LEASE_FACTOR = 4;
const OUTSTANDING_MESSAGES_PER_DELAY_MS = 50;
const MAX_LEASE_DELAY_MS = 10;
const MIN_LEASE_POLL_INTERVAL_MS = 100;
const MAX_LEASE_POLL_INTERVAL_MS = 2 * SECOND;

function findOffsetIndex(offsets: readonly number[], offset: number): number {
  return findFirstIndex(offsets, (candidate) => candidate >= offset);
}

/**
 * Enforces one stream's max_outstanding_messages and max_outstanding_bytes, by counting the messages that it has sent
 * and that are still leased. Acks and nacks in this process release permits immediately. Lease expiry, seeks and acks
 * in other processes are detected by polling storage, more often while a limit is reached.
 */
export class FlowControl {
  /** By ack ID prefix. `messageCount` is the number of their outstanding messages, and `byteCount` their total size. */
  private readonly leases = new Map<string, SentLease>();
  private messageCount = 0;
  private byteCount = 0;
  private polledAtMs: number;
  private sleepController: AbortController | undefined;
  private readonly unsubscribe: () => void;
  private readonly broker: Broker;
  private readonly subscriptionName: string;
  private readonly limits: Permits;
  private readonly signal: AbortSignal;

  /** A field of `limits` is Infinity if the client set no limit. */
  constructor(broker: Broker, subscriptionName: string, limits: Permits, signal: AbortSignal) {
    this.broker = broker;
    this.subscriptionName = subscriptionName;
    this.limits = limits;
    this.signal = signal;
    this.polledAtMs = broker.runtime.clock.getElapsedMs();
    signal.addEventListener('abort', () => this.sleepController?.abort(), { once: true });
    this.unsubscribe = broker.onLeasesEnded(subscriptionName, (leases) => {
      for (const { prefix, offsets } of leases) this.removeDeliveries(prefix, offsets);
    });
  }

  /** Waits until both counts are below their limits and returns the remainders, or undefined once `signal` aborts. */
  async waitForPermits(): Promise<Permits | undefined> {
    const { clock } = this.broker.runtime;
    if (clock.getElapsedMs() - this.polledAtMs >= MAX_LEASE_POLL_INTERVAL_MS) await this.pollLeases();
    for (
      let intervalMs = MIN_LEASE_POLL_INTERVAL_MS;
      this.isFull() && !this.signal.aborted;
      intervalMs = Math.min(2 * intervalMs, MAX_LEASE_POLL_INTERVAL_MS)
    ) {
      this.sleepController = new AbortController();
      await clock.sleep(intervalMs, this.sleepController.signal);
      if (!this.sleepController.signal.aborted) await this.pollLeases();
      this.sleepController = undefined;
    }
    if (this.signal.aborted) return undefined;
    return {
      messageCount: this.limits.messageCount - this.messageCount,
      byteCount: this.limits.byteCount - this.byteCount,
    };
  }

  /** `deliveries` are the result of one pull, in which each lease's messages are consecutive and ordered by offset. */
  addDeliveries(deliveries: readonly Delivery[]): void {
    if (!Number.isFinite(Math.min(this.limits.messageCount, this.limits.byteCount))) return;
    let prefix: string | undefined;
    let lease: SentLease | undefined;
    for (const { ackIdPrefix, offset, message } of deliveries) {
      if (!lease || ackIdPrefix !== prefix) {
        prefix = ackIdPrefix;
        lease = this.addLease(prefix);
      }
      lease.offsets.push(offset);
      lease.sizes.push(message.length);
      lease.outstandingCount++;
      this.messageCount++;
      this.byteCount += message.length;
    }
  }

  /**
   * Returns how long to wait after a lease of `leasedCount` messages, so that the next one is larger. A lease rewrites the
   * state of all outstanding messages, which is wasted on a few new ones. A stream near its limit never waits,
   * nor does a gateway's, where group commit already makes the leases large.
   */
  getLeaseDelayMs(leasedCount: number): number {
    if (this.broker.runtime.config.maxBatchDelayMs > 0) return 0;
    const { messageCount, byteCount, limits } = this;
    const threshold = SMALL_LEASE_FACTOR * leasedCount;
    const isNearLimit =
      limits.messageCount - messageCount < threshold ||
      (limits.byteCount - byteCount) * messageCount < threshold * byteCount;
    if (messageCount < threshold || isNearLimit) return 0;
    return Math.min(Math.floor(messageCount / OUTSTANDING_MESSAGES_PER_DELAY_MS), MAX_LEASE_DELAY_MS);
  }

  close(): void {
    this.unsubscribe();
  }

  private isFull(): boolean {
    return this.messageCount >= this.limits.messageCount || this.byteCount >= this.limits.byteCount;
  }

  private addLease(prefix: string): SentLease {
    // A restored cursor issues its lease ids again.
    this.removeDeliveries(prefix, this.leases.get(prefix)?.offsets ?? []);
    const lease: SentLease = { offsets: [], sizes: [], outstandingCount: 0 };
    this.leases.set(prefix, lease);
    return lease;
  }

  private removeDeliveries(prefix: string, offsets: readonly number[]): void {
    const lease = this.leases.get(prefix);
    if (!lease) return;
    let index = -1;
    for (const offset of offsets) {
      // Clients mostly acknowledge in the order of delivery.
      index = lease.offsets[index + 1] === offset ? index + 1 : findOffsetIndex(lease.offsets, offset);
      const size = lease.offsets[index] === offset ? (lease.sizes[index] as number) : ENDED;
      if (size === ENDED) continue;
      lease.sizes[index] = ENDED;
      lease.outstandingCount--;
      this.messageCount--;
      this.byteCount -= size;
    }
    if (lease.outstandingCount === 0) this.leases.delete(prefix);
    if (!this.isFull()) this.sleepController?.abort(null);
  }

  private async pollLeases(): Promise<void> {
    const outstanding = [...this.leases].map(([prefix, { offsets, sizes }]) => ({
      prefix,
      offsets: offsets.filter((_, index) => sizes[index] !== ENDED),
    }));
    if (outstanding.length > 0) {
      const ackIds = outstanding.flatMap(({ prefix, offsets }) => offsets.map((offset) => prefix + offset));
      const leasedAckIds = await this.broker.filterLeasedAckIds(this.subscriptionName, ackIds);
      for (const { prefix, offsets } of outstanding) {
        const endedOffsets = offsets.filter((offset) => !leasedAckIds.has(prefix + offset));
        this.removeDeliveries(prefix, endedOffsets);
      }
    }
    this.polledAtMs = this.broker.runtime.clock.getElapsedMs();
  }
}
