import type { Item, ItemKey } from '../../lib/common/ports.ts';
import type { Runtime } from '../../lib/common/runtime.ts';
import { DUE_SHARDS } from '../../lib/storage/aws/table-layout.ts';
import { createEmptyUsage, type Usage } from './prices.ts';

export type Ports = Pick<Runtime, 'items' | 'blobs' | 'jobs'>;

/** One completed request to AWS. */
export interface MeteredCall {
  readonly op: keyof Ports['items'] | `blob.${keyof Ports['blobs']}` | 'schedule';
  /** The partition key or the object's name. */
  readonly target: string;
  /** The number of object bytes transferred. */
  readonly bytes?: number;
  readonly usage: Partial<Usage>;
}

/**
 * Returns the billed size of an item. DynamoDB counts attribute names, here one letter each, and about one byte per two
 * digits of a number.
 */
export function getItemBytes({ pk, sk, version, value, dueAtMs }: Item): number {
  return 4 + pk.length + sk.length + version.length + value.length + (dueAtMs === undefined ? 0 : 12);
}

const toWriteUnits = (bytes: number): number => Math.max(1, Math.ceil(bytes / 1024));
const toReadUnits = (bytes: number): number => Math.max(1, Math.ceil(bytes / 4096));
const sum = (values: readonly number[]): number => values.reduce((total, value) => total + value, 0);

/**
 * Counts the usage that DynamoDB, S3 and SQS would bill. Every write must pass through it, because it tracks item
 * sizes.
 */
export class Meter {
  usage = createEmptyUsage();
  calls: MeteredCall[] = [];
  readonly #stored = new Map<string, { bytes: number; dueAt: number | undefined }>();

  /** Returns metered versions of the ports. `observe` is called after each call. */
  wrap({ items, blobs, jobs }: Ports, observe?: (call: MeteredCall) => void): Ports {
    const meterCall = async <T>(result: Promise<T>, describe: (result: T) => MeteredCall): Promise<T> => {
      const call = describe(await result);
      this.add(call.usage);
      this.calls.push(call);
      observe?.(call);
      return result;
    };
    const describeRead = (op: MeteredCall['op'], target: string, units: number): MeteredCall => ({
      op,
      target,
      usage: { 'DynamoDB reads': units },
    });
    const describeWrite = (op: MeteredCall['op'], target: string, units: number): MeteredCall => ({
      op,
      target,
      usage: { 'DynamoDB writes': units },
    });
    return {
      items: {
        maxValueBytes: items.maxValueBytes,
        get: (key) =>
          meterCall(items.get(key), (item) => describeRead('get', key.pk, toReadUnits(item ? getItemBytes(item) : 0))),
        query: (query) =>
          meterCall(items.query(query), (page) =>
            describeRead(
              'query',
              query.pk,
              toReadUnits(sum(page.items.map(getItemBytes))) / (query.allowStale ? 2 : 1),
            ),
          ),
        put: (item, expected) =>
          meterCall(items.put(item, expected), ({ written }) =>
            describeWrite('put', item.pk, this.#meterWrite(item, item, written)),
          ),
        putAll: (batch) =>
          meterCall(items.putAll(batch), () =>
            describeWrite('putAll', batch[0]?.pk ?? '', sum(batch.map((item) => this.#meterWrite(item, item, true)))),
          ),
        delete: (key, expected) =>
          meterCall(items.delete(key, expected), ({ written }) =>
            describeWrite('delete', key.pk, this.#meterWrite(key, undefined, written)),
          ),
        deleteAll: (keys) =>
          meterCall(items.deleteAll(keys), () =>
            describeWrite(
              'deleteAll',
              keys[0]?.pk ?? '',
              sum(keys.map((key) => this.#meterWrite(key, undefined, true))),
            ),
          ),
        // One query for each shard of the index, eventually consistent and so at half price.
        listDue: (untilMs, after) =>
          meterCall(items.listDue(untilMs, after), (page) => {
            const bytes = sum(page.items.map(({ pk, sk }) => pk.length + sk.length + 14));
            return describeRead('listDue', '', (DUE_SHARDS * toReadUnits(bytes / DUE_SHARDS)) / 2);
          }),
      },
      blobs: {
        put: (target, content) =>
          meterCall(blobs.put(target, content), () => ({
            op: 'blob.put',
            target,
            bytes: content.length,
            usage: { 'S3 puts and lists': 1 },
          })),
        get: (target, range) =>
          meterCall(blobs.get(target, range), (content) => ({
            op: 'blob.get',
            target,
            bytes: content?.length,
            usage: { 'S3 gets': 1 },
          })),
        list: (target, after, from) =>
          meterCall(blobs.list(target, after, from), () => ({
            op: 'blob.list',
            target,
            usage: { 'S3 puts and lists': 1 },
          })),
        deleteAll: (names) =>
          meterCall(blobs.deleteAll(names), () => ({ op: 'blob.deleteAll', target: names[0] ?? '', usage: {} })),
      },
      jobs: {
        // Each job is also received and deleted, in the worst case with one request each.
        schedule: (scheduled) =>
          meterCall(jobs.schedule(scheduled), () => ({
            op: 'schedule',
            target: scheduled[0]?.job.kind ?? '',
            usage: { SQS: Math.ceil(scheduled.length / 10) + 2 * scheduled.length },
          })),
      },
    };
  }

  add(usage: Partial<Usage>): void {
    for (const [item, amount] of Object.entries(usage)) this.usage[item as keyof Usage] += amount;
  }

  /** Returns and resets the usage and calls recorded so far. */
  take(): { usage: Usage; calls: MeteredCall[] } {
    const { usage, calls } = this;
    this.usage = createEmptyUsage();
    this.calls = [];
    return { usage, calls };
  }

  /** Returns the write units. DynamoDB bills the larger of the old and the new item, even if the condition fails. */
  #meterWrite({ pk, sk }: ItemKey, item: Item | undefined, written: boolean): number {
    const name = `${pk}\n${sk}`;
    const previous = this.#stored.get(name);
    const bytes = item ? getItemBytes(item) : 0;
    const units = toWriteUnits(Math.max(bytes, previous?.bytes ?? 0));
    if (!written) return units;
    if (item) this.#stored.set(name, { bytes, dueAt: item.dueAtMs });
    else this.#stored.delete(name);
    // A changed due time deletes one entry of the due-time index and inserts another.
    const indexWriteCount = [previous?.dueAt, item?.dueAtMs].filter((dueAt) => dueAt !== undefined).length;
    return units + (previous?.dueAt === item?.dueAtMs ? 0 : indexWriteCount);
  }
}
