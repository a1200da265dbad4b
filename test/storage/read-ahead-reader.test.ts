import { expect, test, vi } from 'vitest';
import { MemoryItemStore } from '../../lib/storage/memory/memory-stores.ts';
import { ReadAheadReader } from '../../lib/storage/memory/read-ahead-reader.ts';
import { formatSortable } from '../../lib/storage/scan.ts';

test.each([
  [15, 15],
  [4000, 100],
])('%i reads of present and absent items take at most %i storage calls', async (readCount, maxCallCount) => {
  const store = new MemoryItemStore();
  const storedKeys = Array.from({ length: 2000 }, (_, index) => formatSortable(2 * index));
  await store.putAll(storedKeys.map((sk) => ({ pk: 'topics', sk, version: sk, value: new Uint8Array() })));
  const [getSpy, querySpy] = [vi.spyOn(store, 'get'), vi.spyOn(store, 'query')];
  const reader = new ReadAheadReader(store, 'topics');
  for (let readIndex = 0; readIndex < readCount; readIndex++) {
    const number = (readIndex * 1237) % 4000;
    const item = await reader.get(formatSortable(number));
    expect(item?.version).toBe(number % 2 === 0 ? formatSortable(number) : undefined);
  }
  expect(getSpy.mock.calls.length + querySpy.mock.calls.length).toBeLessThanOrEqual(maxCallCount);
  expect(querySpy.mock.calls.length > 0).toBe(readCount > 15);
});
