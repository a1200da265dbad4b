import { randomBytes } from 'node:crypto';
import { afterAll, beforeAll, describe, expect, test, vi } from 'vitest';
import { mapConcurrently } from '../../lib/common/async.ts';
import { createProcessHost } from '../../lib/hosts/local/process-host.ts';
import { MemoryBlobStore, MemoryItemStore } from '../../lib/storage/memory/memory-stores.ts';
import { backends, noopTelemetry, type OpenBackend } from '../support/backends.ts';
import { readAllPages } from '../support/pages.ts';

let versionCounter = 0;
const createItem = (pk, sk, fields = {}) => ({
  pk,
  sk,
  version: `v${versionCounter++}`,
  value: Buffer.from(sk),
  ...fields,
});
const withBufferValue = (found) => found && { ...found, value: Buffer.from(found.value) };
const createSortedKeys = (count) => Array.from({ length: count }, (_, index) => String(index).padStart(4, '0'));

const memoryBackend = {
  name: 'memory',
  async open() {
    const stores = { items: new MemoryItemStore(), blobs: new MemoryBlobStore() };
    const host = createProcessHost({ ...stores, telemetry: noopTelemetry });
    return { ...stores, host, close: host.close };
  },
};

describe.each([...backends, memoryBackend])('$name', (backend) => {
  let openBackend: OpenBackend;
  let items: OpenBackend['items'];
  let blobs: OpenBackend['blobs'];
  beforeAll(async () => {
    openBackend = await backend.open();
    ({ items, blobs } = openBackend);
  });
  afterAll(() => openBackend.close());

  // Concurrency is limited as in the broker, because the SDK's timeout includes the wait for a free socket.
  const putAll = (list) => mapConcurrently(list, (item) => items.put(item, 'absent'));
  const querySortKeys = async (query) =>
    (await readAllPages((after) => items.query({ limit: 2, ...query, after: after ?? query.after }))).map(
      ({ sk }) => sk,
    );

  describe('ItemStore', () => {
    test('get returns the exact bytes that put stored', async () => {
      const list = [
        createItem('bytes', 'all', {
          value: Buffer.from(Array.from({ length: 256 }, (_, byte) => byte)),
          dueAtMs: 9e12,
        }),
        createItem('bytes', 'empty', { value: Buffer.alloc(0) }),
        createItem('bytes', 'view', { value: Buffer.from('0123456789').subarray(3, 6) }),
        createItem('p'.repeat(700), 's'.repeat(700), { value: randomBytes(Math.min(items.maxValueBytes, 11e6)) }),
      ];
      await putAll(list);
      for (const item of list) {
        const found = withBufferValue(await items.get(item));
        expect({ ...found, value: found.value.equals(item.value) }).toEqual({ ...item, value: true });
      }
      expect(await items.get({ pk: 'bytes', sk: 'missing' })).toBeUndefined();
    });

    test('a put or delete whose condition fails writes nothing and returns the current item', async () => {
      const first = createItem('condition', 'a');
      expect(await items.put(first, { version: 'none' })).toEqual({ written: false, current: undefined });
      expect(await items.put(first, 'absent')).toEqual({ written: true });
      for (const condition of ['absent', { version: 'stale' }]) {
        const result = await items.put(createItem('condition', 'a'), condition);
        expect([result.written, withBufferValue(result.current)]).toEqual([false, first]);
      }
      const second = createItem('condition', 'a', { value: Buffer.from('second') });
      expect(await items.put(second, first)).toEqual({ written: true });
      expect(withBufferValue((await items.delete(second, first)).current)).toEqual(second);
      expect(await items.delete(second, second)).toEqual({ written: true });
      expect(await items.delete(second, second)).toEqual({ written: false, current: undefined });
    });

    test('exactly one of concurrent puts for a key succeeds, and the others return its item', async () => {
      const competingItems = Array.from({ length: 20 }, () => createItem('race', 'slot'));
      const results = await Promise.all(competingItems.map((item) => items.put(item, 'absent')));
      const winners = competingItems.filter((_, index) => results[index].written);
      expect(winners).toHaveLength(1);
      const conflictingVersions = results.filter(({ written }) => !written).map(({ current }) => current.version);
      expect(conflictingVersions).toEqual(Array(19).fill(winners[0].version));
    });

    test('concurrent read-modify-write loops lose no update', async () => {
      await items.put(createItem('counter', 'n', { value: Buffer.from([0]) }), 'absent');
      async function increment() {
        for (let current = await items.get({ pk: 'counter', sk: 'n' }); current;) {
          const next = createItem('counter', 'n', { value: Buffer.from([current.value[0] + 1]) });
          current = (await items.put(next, current)).current;
        }
      }
      await Promise.all(Array.from({ length: 10 }, increment));
      expect((await items.get({ pk: 'counter', sk: 'n' })).value[0]).toBe(10);
    });

    test('a value that was read is not changed by later reads', async () => {
      await putAll([createItem('stable', 'first'), createItem('stable', 'other')]);
      const firstItem = await items.get({ pk: 'stable', sk: 'first' });
      const page = await items.query({ pk: 'stable', limit: 5 });
      await items.get({ pk: 'stable', sk: 'other' });
      expect([firstItem, ...page.items].map(({ value }) => Buffer.from(value).toString())).toEqual([
        'first',
        'first',
        'other',
      ]);
    });

    test('query returns exactly the requested range of one pk, in byte order', async () => {
      const keys = ['#', '0', 'A', 'a', 'a#', 'b', '~'];
      await putAll([
        ...keys.map((sk) => createItem('range', sk)),
        createItem('rang', 'e0'),
        createItem('range#', '0'),
        createItem('range0', '0'),
      ]);
      const bounds = [undefined, '', '0', 'B', 'a#'];
      for (const from of bounds) {
        for (const to of bounds) {
          const expected = keys.filter((sk) => sk >= (from ?? '') && (to === undefined || sk <= to));
          expect(await querySortKeys({ pk: 'range', from, to }), `${from}..${to}`).toEqual(expected);
          expect(await querySortKeys({ pk: 'range', from, to, reverse: true }), `${to}..${from}`).toEqual(
            expected.reverse(),
          );
        }
      }
    });

    test('query accepts any sort key as `after`, inside or outside the range', async () => {
      const keys = ['b', 'c', 'd'];
      await putAll(['a', ...keys, 'e'].map((sk) => createItem('after', sk)));
      for (const after of ['', 'a', 'b', 'bb', 'd', 'e']) {
        const query = { pk: 'after', from: 'b', to: 'd', after };
        expect(await querySortKeys(query)).toEqual(keys.filter((sk) => sk > after));
        expect(await querySortKeys({ ...query, reverse: true })).toEqual(keys.filter((sk) => sk < after).reverse());
      }
    });

    test('a query with allowStale eventually returns the same page as a consistent one', async () => {
      await putAll(['a', 'b', 'c'].map((sk) => createItem('stale', sk)));
      const query = { pk: 'stale', from: 'b', reverse: true, limit: 1 };
      await expect.poll(() => items.query({ ...query, allowStale: true })).toEqual(await items.query(query));
      expect((await items.query({ ...query, from: 'd', allowStale: true })).items).toEqual([]);
    });

    test('a query page ends at its limit or near 1 MB', async () => {
      await putAll(createSortedKeys(6).map((sk) => createItem('large', sk, { value: Buffer.alloc(390_000) })));
      expect((await items.query({ pk: 'large', limit: 1 })).items).toHaveLength(1);
      expect((await items.query({ pk: 'large', limit: 100 })).items.length).toBeLessThanOrEqual(3);
      expect(await querySortKeys({ pk: 'large', limit: 100 })).toEqual(createSortedKeys(6));
    });

    test('putAll stores any number of items, and replaces existing ones', async () => {
      const list = createSortedKeys(60).map((sk) => createItem('batch', sk));
      await items.put(createItem('batch', list[30].sk, { version: 'replaced', dueAtMs: 1 }), 'absent');
      await items.putAll([]);
      await items.putAll(list);
      const stored = await readAllPages((after) => items.query({ pk: 'batch', after, limit: 100 }));
      const toFields = ({ sk, version, value, dueAtMs }) => [sk, version, Buffer.from(value), dueAtMs];
      expect(stored.map(toFields)).toEqual(list.map(toFields));
    });

    test('deleteAll accepts any number of keys, including duplicate and missing ones', async () => {
      const list = createSortedKeys(60).map((sk) => createItem('purge', sk));
      const entry = createItem('entries#purge', 'a');
      await putAll([...list, entry]);
      await items.deleteAll([]);
      await items.deleteAll([list[1], entry, ...list.slice(1), { pk: 'purge', sk: 'missing' }]);
      expect([await querySortKeys({ pk: 'purge' }), await querySortKeys({ pk: entry.pk })]).toEqual([['0000'], []]);
    });

    test('listDue returns an item from its due time until it is rewritten or deleted', async () => {
      const listDue = async (untilMs) =>
        (await readAllPages((after) => items.listDue(untilMs, after)))
          .map(({ sk, dueAtMs }) => `${sk}@${dueAtMs}`)
          .sort();
      const list = [0, 100, 100, 100, 200].map((dueAtMs, index) => createItem('due', 'abcde'[index], { dueAtMs }));
      await putAll([...list, createItem('due', 'never')]);
      expect(await listDue(99)).toEqual(['a@0']);
      expect(await listDue(100)).toEqual(['a@0', 'b@100', 'c@100', 'd@100']);
      await Promise.all([
        items.put(createItem('due', 'a', { dueAtMs: 150 }), list[0]),
        items.put(createItem('due', 'b'), list[1]),
        items.delete(list[2], list[2]),
        items.deleteAll([list[3]]),
        items.put(createItem('due', 'e', { dueAtMs: 200 }), list[4]),
      ]);
      expect(await listDue(1000)).toEqual(['a@150', 'e@200']);
    });

    test('the pages of listDue together contain every due item', async () => {
      // The embedded store treats log entries separately.
      const pks = ['many-due', 'entries#many-due'];
      await putAll(pks.flatMap((pk) => createSortedKeys(1040).map((sk) => createItem(pk, sk, { dueAtMs: 5000 }))));
      expect((await items.listDue(5000)).next).toBeDefined();
      const found = await readAllPages((after) => items.listDue(5000, after));
      for (const expectedPk of pks) {
        expect(found.flatMap(({ pk, sk }) => (pk === expectedPk ? [sk] : [])).sort()).toEqual(createSortedKeys(1040));
      }
    });
  });

  describe('BlobStore', () => {
    const readText = async (name, range?) => {
      const bytes = await blobs.get(name, range);
      return bytes && Buffer.from(bytes).toString();
    };

    test('get returns whole objects and half-open byte ranges', async () => {
      await blobs.put('ranges/digits', Buffer.from('0123456789'));
      await blobs.put('ranges/digits', Buffer.from('0123456789'));
      expect(await readText('ranges/digits')).toBe('0123456789');
      for (const [start, end] of [
        [0, 1],
        [2, 5],
        [4, 4],
        [8, 99],
        [10, 12],
        [50, 60],
      ]) {
        expect(await readText('ranges/digits', { start, end })).toBe('0123456789'.slice(start, end));
      }
      expect(await readText('ranges/missing')).toBeUndefined();
      expect(await readText('nowhere/missing', { start: 0, end: 1 })).toBeUndefined();
    });

    test('get returns the exact bytes of an empty and of a large binary object', async () => {
      for (const size of [0, 3_000_000]) {
        const bytes = randomBytes(size);
        await blobs.put(`sizes/${size}`, bytes);
        expect(bytes.equals(await blobs.get(`sizes/${size}`))).toBe(true);
      }
    });

    test('list returns the names under a prefix in byte order, at any depth', async () => {
      const names = ['list/0', 'list/a/1', 'list/a/2/x', 'list/b'];
      await Promise.all([...names, 'list2/a'].map((name) => blobs.put(name, Buffer.from('x'))));
      expect(await readAllPages((after) => blobs.list('list/', after))).toEqual(names);
      for (const from of ['', 'a', 'list/', 'list/a/', 'list/a/1', 'list/a/10', 'list/b', 'm']) {
        expect(await readAllPages((after) => blobs.list('list/', after, from))).toEqual(
          names.filter((name) => name > from),
        );
      }
      expect(await readAllPages((after) => blobs.list('none/', after))).toEqual([]);
    });

    test('list and deleteAll handle more names than one page holds', async () => {
      const names = createSortedKeys(1005).map((name) => `pages/${name.slice(0, 2)}/${name}`);
      for (let start = 0; start < names.length; start += 67) {
        await Promise.all(names.slice(start, start + 67).map((name) => blobs.put(name, Buffer.from('x'))));
      }
      expect(await readAllPages((after) => blobs.list('pages/', after))).toEqual(names);
      expect(await readAllPages((after) => blobs.list('pages/', after, names[1]))).toEqual(names.slice(2));
      await blobs.deleteAll([]);
      await blobs.deleteAll([...names.slice(1), 'pages/missing']);
      expect(await readAllPages((after) => blobs.list('pages/', after))).toEqual([names[0]]);
    });
  });

  test('JobQueue runs every scheduled job with all its arguments, and none before its delay', async () => {
    const arrivals = new Map();
    openBackend.host.start({
      enqueueDueJobs: async () => {},
      runJob: async (job) => arrivals.set(job.n, { job, arrivedAtMs: Date.now() }),
    });
    const jobs = createSortedKeys(23).map((n, index) => ({
      job: { kind: 'k', n, flag: true, size: 1.5 },
      delayMs: index * 5,
    }));
    const scheduledAtMs = Date.now();
    await openBackend.host.runtime.jobs.schedule(jobs);
    await vi.waitFor(() => expect(arrivals.size).toBe(23), 10_000);
    for (const { job, delayMs } of jobs) {
      expect(arrivals.get(job.n).job).toEqual(job);
      expect(arrivals.get(job.n).arrivedAtMs).toBeGreaterThanOrEqual(scheduledAtMs + delayMs);
    }
  });
});
