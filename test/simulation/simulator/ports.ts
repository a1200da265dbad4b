import { mapConcurrently } from '../../../lib/common/async.ts';
import type { BlobStore, Item, ItemKey, ItemQuery, ItemStore, JobQueue, Page } from '../../../lib/common/ports.ts';
import type { Runtime } from '../../../lib/common/runtime.ts';
import { ENTRY_PREFIX } from '../../../lib/log/entry.ts';
import { checkCursorItem } from '../checks/cursor-invariants.ts';
import type { Environment } from './environment.ts';
import type { StorageCall } from './faults.ts';
import { MAX_REPLICA_LAG_MS } from './storage.ts';

const KEY_PATTERN = /^[\x20-\x7e]{1,700}$/;
const OBJECT_NAME_PATTERN = /^[\w.-]+(\/[\w.-]+)*$/;
const MAX_PAGE_SIZE = 1000;
const BATCH_CONCURRENCY = 32;
export const MAX_ITEM_BYTES = 390 * 1024;

/** The worker that sends the calls. */
interface Caller {
  readonly name: string;
  send<T>(call: StorageCall, apply: () => T, applyPartially?: () => void): Promise<T>;
}

/**
 * Creates the item store, blob store and job queue of `worker`. A call that violates a port's contract is recorded in
 * `environment.contractViolations`.
 */
export function createSimulatedPorts(
  environment: Environment,
  worker: Caller,
): Pick<Runtime, 'items' | 'blobs' | 'jobs'> {
  const { table, bucket, random } = environment;
  const describeRead = (op: StorageCall['op'], target: string, sk?: string): StorageCall => ({
    worker: worker.name,
    op,
    isWrite: false,
    target,
    sk,
  });
  const describeWrite = (op: StorageCall['op'], target: string, sk?: string, bytes = 0): StorageCall => ({
    worker: worker.name,
    op,
    isWrite: true,
    target,
    sk,
    bytes,
  });
  const checkContract = (condition: boolean, rule: string, target: string): void => {
    if (!condition) environment.contractViolations.push(`${rule}: ${target}`);
  };
  const drawPageSize = (): number =>
    random.chance(environment.faultRates.shortPage) ? random.int(1, 3) : MAX_PAGE_SIZE;

  function removeEach<T>(call: StorageCall, targets: readonly T[], remove: (target: T) => void): Promise<void> {
    if (targets.length === 0) return Promise.resolve();
    const copy = [...targets];
    return worker.send(
      call,
      () => copy.forEach(remove),
      () => copy.filter(() => random.chance(0.5)).forEach(remove),
    );
  }

  /** Reads one page. Given `earlier`, the same query's result at send time, it takes the first items from that. */
  function readPage(query: ItemQuery, earlier: Page<Item> | undefined): Page<Item> {
    const limit = random.chance(environment.faultRates.shortPage)
      ? Math.min(query.limit, random.int(0, 2))
      : query.limit;
    if (limit === 0) return { items: [], next: query.after ?? (query.reverse ? '\x7f' : '\x1f') };
    const page = table.query({ ...query, limit });
    if (!earlier || earlier.next !== undefined || page.items.length === 0) return page;
    const splitIndex = random.int(0, page.items.length - 1);
    const splitKey = (page.items[splitIndex] as Item).sk;
    const staleItems = earlier.items.filter(({ sk }) => (query.reverse ? sk > splitKey : sk < splitKey));
    const items = [...staleItems, ...page.items.slice(splitIndex)];
    return items.length > limit ? earlier : { items, next: page.next };
  }

  function sendPut<T>({ pk, sk, version, value, dueAtMs }: Item, apply: (copy: Item) => T): Promise<T> {
    checkContract(
      KEY_PATTERN.test(pk) && KEY_PATTERN.test(sk),
      'pk and sk must be 1 to 700 printable ASCII characters',
      `${pk} ${sk}`,
    );
    // A small maxValueBytes forces records to overflow. Log entries are exempt, because their headers are bounded by
    // fixed counts that do not scale with maxValueBytes.
    const limit = pk.startsWith(ENTRY_PREFIX) ? MAX_ITEM_BYTES : environment.maxValueBytes;
    checkContract(
      value.length <= limit,
      `A value of ${value.length} bytes exceeds the limit of ${limit}`,
      `${pk} ${sk}`,
    );
    checkContract(
      dueAtMs === undefined || Number.isFinite(dueAtMs),
      `dueAtMs must be finite, not ${dueAtMs}`,
      `${pk} ${sk}`,
    );
    const item = { pk, sk, version, value: new Uint8Array(value), dueAtMs };
    checkCursorItem(environment, item);
    return worker.send(describeWrite('put', pk, sk, value.length), () => apply(item));
  }

  const items: ItemStore = {
    maxValueBytes: environment.maxValueBytes,
    get: (key) => worker.send(describeRead('get', key.pk, key.sk), () => table.get(key)),
    query(query) {
      checkContract(
        Number.isInteger(query.limit) && query.limit > 0,
        `limit must be a positive integer, not ${query.limit}`,
        query.pk,
      );
      if (query.allowStale && random.chance(environment.faultRates.staleRead)) {
        const lagMs = random.int(1, MAX_REPLICA_LAG_MS);
        return worker.send(describeRead('query', query.pk, query.from), () => table.queryStale(query, lagMs));
      }
      const earlier = random.chance(environment.faultRates.tornQuery) ? table.query(query) : undefined;
      return worker.send(describeRead('query', query.pk, query.after ?? query.from), () => readPage(query, earlier));
    },
    put: (item, expected) => sendPut(item, (copy) => table.put(copy, expected)),
    // A batch is not atomic, so each of its items has its own latency and faults.
    async putAll(batch) {
      await mapConcurrently(batch, (item) => sendPut(item, (copy) => table.replace(copy, copy)), BATCH_CONCURRENCY);
    },
    delete: (key, expected) => worker.send(describeWrite('delete', key.pk, key.sk), () => table.delete(key, expected)),
    deleteAll: (keys) =>
      removeEach(describeWrite('deleteAll', keys[0]?.pk ?? '', keys[0]?.sk), keys, (key: ItemKey) =>
        table.replace(key, undefined),
      ),
    listDue: (untilMs, after) =>
      worker.send(describeRead('listDue', ''), () => table.listDue(untilMs, after, drawPageSize())),
  };

  const blobs: BlobStore = {
    put(name, bytes) {
      const copy = new Uint8Array(bytes);
      checkContract(OBJECT_NAME_PATTERN.test(name), 'An object name must match OBJECT_NAME_PATTERN', name);
      return worker.send(describeWrite('blob.put', name, undefined, bytes.length), () => {
        checkContract(
          Buffer.compare(bucket.get(name) ?? copy, copy) === 0,
          'An object must not be overwritten with different bytes',
          name,
        );
        bucket.objects.set(name, copy);
      });
    },
    get: (name, range) => worker.send(describeRead('blob.get', name), () => bucket.get(name, range)),
    list: (prefix, after, from) =>
      worker.send(describeRead('blob.list', prefix), () => bucket.list(prefix, after ?? from, drawPageSize())),
    deleteAll: (names) =>
      removeEach(describeWrite('blob.deleteAll', names[0] ?? ''), names, (name) => bucket.objects.delete(name)),
  };

  const jobs: JobQueue = {
    schedule(scheduled) {
      if (scheduled.length === 0) return Promise.resolve();
      for (const { job, delayMs } of scheduled)
        checkContract(delayMs <= 900_000, `delayMs ${delayMs} exceeds the limit of 900000`, job.kind);
      return worker.send(describeWrite('schedule', scheduled[0]?.job.kind ?? ''), () => {
        for (const { job, delayMs } of scheduled) environment.background.enqueue(job, delayMs);
      });
    },
  };

  return { items, blobs, jobs };
}
