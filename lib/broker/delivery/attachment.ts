/**
 * Deleting or detaching a subscription removes its cursors' pages, then its cursors, and then lets its logs be purged. All
 * of that follows the write of its metadata, so a reader that finds data missing reads the metadata to tell it from damage.
 */

import { hasStatus } from '../../common/errors.ts';
import type { MetadataReader } from '../metadata/metadata-reader.ts';
import { isAttached, type SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { StaleSubscriptionError } from './cursor-command.ts';

type SubscriptionReader = Pick<MetadataReader<SubscriptionMetadata>, 'readUnreconciled'>;

/** Throws StaleSubscriptionError if the subscription has been deleted or detached. */
export async function assertAttached(reader: SubscriptionReader, { name, uid }: SubscriptionMetadata): Promise<void> {
  if (!isAttached(await reader.readUnreconciled(name), uid)) throw new StaleSubscriptionError(name);
}

/**
 * Returns `error`, unless it is DATA_LOSS and `subscription` has been deleted or detached. It then returns
 * StaleSubscriptionError, or the error of the metadata read if that fails. Never rejects.
 */
export async function confirmDataLoss(
  reader: SubscriptionReader,
  subscription: SubscriptionMetadata,
  error: unknown,
): Promise<unknown> {
  try {
    if (hasStatus(error, 'DATA_LOSS')) await assertAttached(reader, subscription);
    return error;
  } catch (replacement) {
    return replacement;
  }
}
