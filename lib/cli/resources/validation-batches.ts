/** Splits a plan's validation into requests that each finish within API Gateway's timeout. */

/** An update takes about 9 ms of a Lambda function, and a batch also repeats the changes that it depends on. */
export const MAX_BATCH_CHANGES = 1000;

interface ResourceChange {
  /** The resource that the change creates or updates. */
  readonly name: string;
  /** Includes the name of every resource to which that resource refers. */
  readonly references: readonly string[];
}

/**
 * Yields the consecutive batches of `changes`. The server stores nothing between requests, so each batch starts with the
 * earlier changes of its resources, and of those to which they refer directly or indirectly.
 */
export function* createValidationBatches<T extends ResourceChange>(changes: readonly T[]): Generator<T[]> {
  for (let startIndex = 0; startIndex < changes.length; startIndex += MAX_BATCH_CHANGES) {
    const batch = changes.slice(startIndex, startIndex + MAX_BATCH_CHANGES);
    const requiredNames = new Set(batch.flatMap(({ name, references }) => [name, ...references]));
    const prerequisites: T[] = [];
    // A change depends only on earlier ones, so one reverse pass finds the indirect prerequisites too.
    for (const change of changes.slice(0, startIndex).reverse()) {
      if (!requiredNames.has(change.name)) continue;
      prerequisites.push(change);
      for (const reference of change.references) requiredNames.add(reference);
    }
    yield [...prerequisites.reverse(), ...batch];
  }
}
