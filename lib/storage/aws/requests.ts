import { setTimeout } from 'node:timers/promises';
import { mapConcurrently } from '../../common/async.ts';
import { splitIntoChunks } from '../../common/collections.ts';
import { BackspoolError } from '../../common/errors.ts';

export type AwsService = 'DynamoDB' | 'S3' | 'SQS' | 'CloudFormation' | 'Secrets Manager';

const THROTTLING_ERROR_NAMES = /Throttl|ProvisionedThroughputExceeded|RequestLimitExceeded|SlowDown/;
/** Errors that are transient although they have a 4xx status. */
const TRANSIENT_CLIENT_ERROR_NAMES = /RequestTimeout|OperationAborted|TransactionConflict/;
const MAX_BATCH_ATTEMPTS = 6;
const BATCH_CONCURRENCY = 4;

/** The SDK has no default timeout, and without `throwOnRequestTimeout` a timeout only logs a warning. */
export function createTimeoutConfig(attemptTimeoutMs: number) {
  const requestHandler = { connectionTimeout: 2000, requestTimeout: attemptTimeoutMs, throwOnRequestTimeout: true };
  return { maxAttempts: 3, requestHandler };
}

function createThrottledError(service: AwsService, cause?: unknown): BackspoolError {
  return new BackspoolError('UNAVAILABLE', `${service} is throttling requests. Try again shortly.`, {
    info: { reason: 'THROTTLED' },
    cause,
  });
}

/** Converts the SDK's error after its last retry to the error that ports.ts specifies. Its text has ARNs, so it is only logged. */
export function toAwsError(service: AwsService, cause: unknown): BackspoolError {
  const { name, code, $metadata } = cause as Error & { code?: string; $metadata?: { httpStatusCode?: number } };
  if (THROTTLING_ERROR_NAMES.test(name)) return createThrottledError(service, cause);
  const status = $metadata?.httpStatusCode ?? 0;
  if (status >= 400 && status < 500 && !TRANSIENT_CLIENT_ERROR_NAMES.test(name)) {
    return new BackspoolError('INTERNAL', `${service} rejected a call (${name}).`, { cause });
  }
  return new BackspoolError('UNAVAILABLE', `A call to ${service} failed (${code ?? name}).`, { cause });
}

export async function translateAwsErrors<T>(service: AwsService, request: Promise<T>): Promise<T> {
  try {
    return await request;
  } catch (error) {
    throw toAwsError(service, error);
  }
}

export interface FailedEntry<T> {
  readonly entry: T;
  /** AWS's error code. */
  readonly code: string;
}

/**
 * Sends `entries` in concurrent batches of `batchSize`. AWS's batch calls respond with 200 even if some entries failed, so
 * `send` returns those, and they are retried with backoff.
 */
export async function sendInBatches<T>(
  { service, entries, batchSize }: { service: AwsService; entries: readonly T[]; batchSize: number },
  send: (batch: readonly T[]) => Promise<FailedEntry<T>[]>,
): Promise<void> {
  async function sendBatch(initialBatch: readonly T[]): Promise<void> {
    let batch = initialBatch;
    for (let attempt = 1; batch.length > 0; attempt++) {
      const failures = await translateAwsErrors(service, send(batch));
      // Only consecutive attempts in which every entry failed count towards the limit.
      if (failures.length < batch.length) attempt = 0;
      if (attempt === MAX_BATCH_ATTEMPTS) throw toAwsError(service, { name: failures[0]?.code });
      batch = failures.map(({ entry }) => entry);
      if (batch.length > 0) await setTimeout(Math.random() * 25 * 2 ** attempt);
    }
  }
  await mapConcurrently(splitIntoChunks(entries, batchSize), sendBatch, BATCH_CONCURRENCY);
}
