import type { Broker } from '../../broker/broker.ts';
import { hasStatus } from '../../common/errors.ts';
import type { DeliveryBatch } from './message-responses.ts';

/** Tracks the leases granted to one stream whose initial deadline has not passed. */
export class StreamLeases {
  /** Initial deadlines by ack ID prefix, oldest lease first. */
  private readonly deadlinesMs = new Map<string, number>();
  private readonly broker: Broker;
  private readonly subscriptionName: string;

  constructor(broker: Broker, subscriptionName: string) {
    this.broker = broker;
    this.subscriptionName = subscriptionName;
  }

  addDeliveries({ subscription, deliveries }: DeliveryBatch): void {
    if (subscription.resource.enableExactlyOnceDelivery) return;
    const nowMs = this.broker.runtime.clock.now();
    for (const [prefix, deadlineMs] of this.deadlinesMs) {
      if (deadlineMs > nowMs) break;
      this.deadlinesMs.delete(prefix);
    }
    let lastPrefix: string | undefined;
    for (const { ackIdPrefix, deadlineMs } of deliveries) {
      if (ackIdPrefix !== lastPrefix) this.deadlinesMs.set(ackIdPrefix, deadlineMs);
      lastPrefix = ackIdPrefix;
    }
  }

  /**
   * Releases the leases that the client never extended. Call it when the stream closes. Never rejects: after a failure
   * the leases expire at their deadlines.
   */
  async releaseUnextended(): Promise<void> {
    if (this.deadlinesMs.size === 0) return;
    try {
      await this.broker.releaseUnextended(this.subscriptionName, [...this.deadlinesMs.keys()]);
    } catch (error) {
      // These statuses mean that the subscription was deleted, detached or re-created, so its leases no longer exist.
      if (hasStatus(error, 'NOT_FOUND', 'FAILED_PRECONDITION', 'INVALID_ARGUMENT')) return;
      this.broker.runtime.telemetry.error("releasing a closed stream's leases", error);
    }
  }
}
