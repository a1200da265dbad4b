/**
 * Returns the first index at which `predicate` is true, or `sorted.length`. This is a binary search, so `predicate` must
 * be false for a prefix of `sorted` and true for the rest.
 */
export function findFirstIndex<T>(sorted: readonly T[], predicate: (value: T) => boolean): number {
  let low = 0;
  let high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (predicate(sorted[middle] as T)) high = middle;
    else low = middle + 1;
  }
  return low;
}

export function sumBy<T>(values: Iterable<T>, getNumber: (value: T) => number): number {
  let sum = 0;
  for (const value of values) sum += getNumber(value);
  return sum;
}

/** Returns the lowest result of `getNumber`, or Infinity if `values` is empty. */
export function minBy<T>(values: Iterable<T>, getNumber: (value: T) => number): number {
  let minimum = Number.POSITIVE_INFINITY;
  for (const value of values) minimum = Math.min(minimum, getNumber(value));
  return minimum;
}

/** `Map.prototype.getOrInsertComputed`, which Node 24 lacks. */
export function getOrCreate<Key, Value>(map: Map<Key, Value>, key: Key, create: (key: Key) => Value): Value {
  const existing = map.get(key);
  if (existing !== undefined) return existing;
  const value = create(key);
  map.set(key, value);
  return value;
}

/** Splits `values` into consecutive arrays of `chunkSize` values. The last one may be shorter. */
export function splitIntoChunks<T>(values: readonly T[], chunkSize: number): T[][] {
  return Array.from({ length: Math.ceil(values.length / chunkSize) }, (_, index) =>
    values.slice(index * chunkSize, (index + 1) * chunkSize),
  );
}
