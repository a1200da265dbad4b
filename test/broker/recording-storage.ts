import type { BlobStore, ItemKey, ItemStore } from '../../lib/common/ports.ts';
import type { OpenBackend } from '../support/backends.ts';
import { readAllPages } from '../support/pages.ts';
import type { FakeClock } from './fake-clock.ts';

export interface StorageCall {
  readonly store: 'items' | 'blobs';
  readonly isWrite: boolean;
  readonly target: string;
  /** The bytes that a write sent or a read returned. */
  readonly byteCount: number;
}

const getByteCount = (result): number =>
  result?.byteLength ??
  result?.value?.byteLength ??
  result?.items?.reduce((sum, item) => sum + getByteCount(item), 0) ??
  0;

/** Wraps a real backend: isolates one test under a key prefix and records every call. */
export class RecordingStorage {
  readonly calls: StorageCall[] = [];
  readonly items: ItemStore;
  readonly blobs: BlobStore;
  private readonly writtenPks = new Set<string>();

  constructor({ items, blobs }: OpenBackend, prefix: string, clock: FakeClock) {
    const addPrefix = <T extends { pk: string }>(key: T): T => ({ ...key, pk: prefix + key.pk });
    const stripPrefix = (item) => item && { ...item, pk: item.pk.slice(prefix.length) };
    const filterOwnItems = (page) => ({
      ...page,
      items: page.items.filter(({ pk }) => pk.startsWith(prefix)).map(stripPrefix),
    });
    const stripResultPrefix = (result) =>
      result.written ? result : { ...result, current: stripPrefix(result.current) };
    const createRecorder = (store, isWrite: boolean) => async (target: string, call, sentBytes?: Uint8Array) => {
      const result = await clock.freezeDuring(call);
      this.calls.push({ store, isWrite, target, byteCount: getByteCount(isWrite ? sentBytes : result) });
      return result;
    };
    const [recordItemRead, recordItemWrite] = [createRecorder('items', false), createRecorder('items', true)];
    const [recordBlobRead, recordBlobWrite] = [createRecorder('blobs', false), createRecorder('blobs', true)];
    this.items = {
      maxValueBytes: items.maxValueBytes,
      get: (key) => recordItemRead(key.pk, items.get(addPrefix(key)).then(stripPrefix)),
      query: (query) => recordItemRead(query.pk, items.query(addPrefix(query)).then(filterOwnItems)),
      listDue: (untilMs, after) => recordItemRead('due', items.listDue(untilMs, after).then(filterOwnItems)),
      put: (item, expected) => {
        this.writtenPks.add(item.pk);
        return recordItemWrite(item.pk, items.put(addPrefix(item), expected).then(stripResultPrefix), item.value);
      },
      putAll: (batch) => {
        for (const { pk } of batch) this.writtenPks.add(pk);
        const sentBytes = Buffer.concat(batch.map(({ value }) => value));
        return recordItemWrite(batch[0]?.pk, items.putAll(batch.map(addPrefix)), sentBytes);
      },
      delete: (key, expected) =>
        recordItemWrite(key.pk, items.delete(addPrefix(key), expected).then(stripResultPrefix)),
      deleteAll: (keys) => recordItemWrite(keys[0]?.pk, items.deleteAll(keys.map(addPrefix))),
    };
    const stripNamePrefixes = (page) => ({ ...page, items: page.items.map((name) => name.slice(prefix.length)) });
    this.blobs = {
      get: (name, range) => recordBlobRead(name, blobs.get(prefix + name, range)),
      list: (namePrefix, after) =>
        recordBlobRead(namePrefix, blobs.list(prefix + namePrefix, after).then(stripNamePrefixes)),
      put: (name, bytes) => recordBlobWrite(name, blobs.put(prefix + name, bytes), bytes),
      deleteAll: (names) => recordBlobWrite(names[0], blobs.deleteAll(names.map((name) => prefix + name))),
    };
  }

  /** Returns the storage calls made while `operation` runs. */
  async recordCalls(operation: () => Promise<unknown>): Promise<StorageCall[]> {
    const firstIndex = this.calls.length;
    await operation();
    return this.calls.slice(firstIndex);
  }

  async listItems(): Promise<(ItemKey & { value: Uint8Array })[]> {
    return (
      await Promise.all(
        [...this.writtenPks].map((pk) => readAllPages((after) => this.items.query({ pk, after, limit: 1000 }))),
      )
    ).flat();
  }

  listBlobs(): Promise<string[]> {
    return readAllPages((after) => this.blobs.list('', after));
  }

  /** Returns the key of every item and the name of every blob, sorted. */
  async listKeys(): Promise<string[]> {
    return [...(await this.listItems()).map(({ pk, sk }) => `${pk} ${sk}`), ...(await this.listBlobs())].sort();
  }

  async countItemBytes(): Promise<number> {
    return getByteCount({ items: await this.listItems() });
  }

  async countBytes(): Promise<number> {
    const objects = await Promise.all((await this.listBlobs()).map((name) => this.blobs.get(name)));
    return (await this.countItemBytes()) + getByteCount({ items: objects });
  }
}

export const filterWrites = (calls: StorageCall[]) => calls.filter((call) => call.isWrite);
export const sumCallBytes = (calls: StorageCall[]) => calls.reduce((sum, call) => sum + call.byteCount, 0);
