import { failedPrecondition, hasStatus } from '../../common/errors.ts';
import type { Runtime } from '../../common/runtime.ts';
import type { Log } from '../../log/log.ts';
import { listPartitions } from '../../log/log-metadata.ts';
import { PRIVATE_PARTITION } from '../../log/position.ts';
import { createContentionError } from '../../storage/record-store.ts';
import type { MetadataStore } from '../metadata/metadata-store.ts';
import type { SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { confirmDataLoss } from './attachment.ts';
import { StaleSubscriptionError } from './cursor-command.ts';
import type { SubscriptionPartition } from './subscription-partition.ts';

export interface SubscriptionReadDependencies {
  readonly runtime: Runtime;
  readonly log: Log;
  readonly subscriptions: MetadataStore<SubscriptionMetadata>;
}

/** Returns parent partitions before their children, and the private partition last. */
export async function listSubscriptionPartitions(
  { log }: Pick<SubscriptionReadDependencies, 'log'>,
  subscription: SubscriptionMetadata,
  maxAgeMs = 0,
): Promise<SubscriptionPartition[]> {
  const partitions = listPartitions(await log.metadata.get(subscription.topicUid, maxAgeMs));
  if (subscription.hasPrivateLog) partitions.push(PRIVATE_PARTITION);
  return partitions.map((partition) => ({ subscription, partition }));
}

export function assertNotDetached(subscription: SubscriptionMetadata): void {
  if (subscription.resource.detached)
    throw failedPrecondition('This method is not supported on detached subscriptions.');
}

const MAX_READS = 10;

/**
 * Runs `operation` with the subscription's current metadata. Rereads it and retries if a concurrent change, such as a
 * seek, makes it stale, or if the messages that `operation` reads have expired. The first attempt uses `leased`, a result
 * of `MetadataStore.getLeased`, if there is one.
 */
export async function withSubscription<T>(
  dependencies: Pick<SubscriptionReadDependencies, 'runtime' | 'subscriptions'>,
  subscriptionName: string,
  operation: (subscription: SubscriptionMetadata, isRetry: boolean) => Promise<T>,
  leased?: SubscriptionMetadata,
): Promise<T> {
  for (let readCount = 0; readCount < MAX_READS; readCount++) {
    const subscription = (readCount === 0 && leased) || (await dependencies.subscriptions.getOrThrow(subscriptionName));
    assertNotDetached(subscription);
    try {
      return await operation(subscription, readCount > 0);
    } catch (cause) {
      const error = await confirmDataLoss(dependencies.subscriptions, subscription, cause);
      if (!(error instanceof StaleSubscriptionError || hasStatus(error, 'OUT_OF_RANGE'))) throw error;
      dependencies.runtime.telemetry.markCoverage('subscription.overtaken');
    }
  }
  throw createContentionError(subscriptionName, MAX_READS);
}
