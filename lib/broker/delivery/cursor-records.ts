/**
 * Stores a cursor so that the size of a write follows the size of the change. A small cursor is one item. The item of a
 * large one references a chain of immutable delta pages, and holds only the changes since the last of them. Pages are
 * written first, so the conditional write of the item is the only commit.
 */

import { LRUCache } from 'lru-cache';
import { sumBy } from '../../common/collections.ts';
import type { ItemKey } from '../../common/ports.ts';
import type { Runtime } from '../../common/runtime.ts';
import { ignoreDataLoss } from '../../log/errors.ts';
import { RecordStore, type VersionedRecord } from '../../storage/record-store.ts';
import {
  applyDelta,
  type CursorCollections,
  type CursorDelta,
  computeDelta,
  EMPTY_COLLECTIONS,
  EMPTY_DELTA,
  estimateCollectionBytes,
  estimateDeltaBytes,
  getCollections,
  replaceCollections,
} from './cursor-delta.ts';
import { type CursorItem, cursorItemCodec, type DeltaChain, type DeltaPageRef } from './cursor-item.ts';
import { CursorPages, getPagesPk } from './cursor-pages.ts';
import { type CursorState, getLowestPendingPosition, getPageIds, redeliverFrom } from './cursor-state.ts';
import { type EntryReader, omitKeyHashes, restoreKeyHashes } from './omitted-key-hashes.ts';
import { createPageStores, type PageStores } from './page-stores.ts';
import { getCursorKey, getPartitionRef, type SubscriptionPartition } from './subscription-partition.ts';

/** A delta page, with the collections that result from the chain up to and including it. */
interface AppliedDeltaPage extends DeltaPageRef {
  readonly collections: CursorCollections;
}

export interface CursorRecord extends VersionedRecord<CursorState> {
  readonly item: VersionedRecord<CursorItem>;
  /** Empty if the item has no chain, or if one of its pages is lost. */
  readonly deltaPages: readonly AppliedDeltaPage[];
}

type CursorWriteResult =
  | { readonly written: true; readonly record: CursorRecord }
  | { readonly written: false; readonly current: CursorRecord | undefined };

interface CursorLayout {
  readonly item: CursorItem;
  readonly deltaPages: readonly AppliedDeltaPage[];
}

/** The limit on the sum of `countElements` over the cached cursors. */
const CACHE_ELEMENTS = 200_000;
/** A byte in a delta page is billed about this many times: it is written and deleted, and then again in a merge. */
const PAGE_WRITE_AMPLIFICATION = 4;
/** The lower bound of the rewrite debt, as a multiple of `config.inlineDeltaBytes`. */
const MIN_DEBT_FACTOR = -100;

export class CursorRecordStore {
  private readonly runtime: Runtime;
  private readonly entryReader: EntryReader;
  private readonly items: RecordStore<CursorItem>;
  private readonly pageStores: PageStores;
  /** The last version seen of each cursor that has a chain or omits key hashes, by `pk`. It need not be assembled again. */
  private readonly cache = new LRUCache<string, CursorRecord>({
    maxSize: CACHE_ELEMENTS,
    sizeCalculation: ({ value }) => Math.min(1 + countElements(value), CACHE_ELEMENTS / 2),
  });

  constructor(runtime: Runtime, entryReader: EntryReader) {
    this.entryReader = entryReader;
    this.runtime = runtime;
    this.items = new RecordStore(runtime, cursorItemCodec, { getDueAtMs: ({ state }) => state.dueAtMs });
    this.pageStores = createPageStores(runtime);
  }

  async get(key: ItemKey): Promise<CursorRecord | undefined> {
    return this.assemble(await this.items.get(key));
  }

  /** Writes `state` if the cursor is still `base`. `pages` must come from `createPages(key, base)`. */
  async write(
    subscriptionPartition: SubscriptionPartition,
    state: CursorState,
    base: CursorRecord | undefined,
    pages: CursorPages,
  ): Promise<CursorWriteResult> {
    const { item, deltaPages } = await this.layOutState(state, base, pages);
    const { config, telemetry } = this.runtime;
    const stored = omitKeyHashes(
      this.entryReader,
      getPartitionRef(subscriptionPartition),
      item,
      config.minOmittedKeyHashes,
    );
    if (stored !== item) telemetry.markCoverage('cursor.key-hashes-omitted');
    const result = await this.items.write(getCursorKey(subscriptionPartition), stored, base?.item);
    return result.written
      ? { written: true, record: this.createRecord(result.record, state, deltaPages) }
      : { written: false, current: await this.assemble(result.current) };
  }

  /** Returns the page accessor for one attempt to replace `base`. */
  createPages(key: ItemKey, base: VersionedRecord<unknown> | undefined): CursorPages {
    return new CursorPages(this.runtime, this.pageStores, getPagesPk(key.pk), (base?.revision ?? 0) + 1);
  }

  /** Unconditionally deletes the cursor with the partition key `pk`, and its pages. */
  async delete(pk: string): Promise<void> {
    await this.pageStores.records.ranges.deleteAll(getPagesPk(pk));
    await this.items.deleteAll(pk);
  }

  /** Returns the cursor that `item` and its chain describe, or a later version if the chain has been replaced. */
  async assemble(item: VersionedRecord<CursorItem> | undefined): Promise<CursorRecord | undefined> {
    if (!item) return undefined;
    const { chain, keyHashSource } = item.value;
    if (!chain && !keyHashSource) return this.createRecord(item, item.value.state, []);
    const cached = this.cache.get(item.key.pk);
    if (cached?.version === item.version) return cached;

    const state = await restoreKeyHashes(this.entryReader, item.value);
    if (state && !chain) return this.createRecord(item, state, []);
    const deltaPages = state && chain && (await this.readChain(item, chain, cached?.deltaPages ?? []));
    if (deltaPages) {
      const delta = { added: getCollections(state), removed: chain.removed };
      const collections = applyDelta(getLastCollections(deltaPages), delta);
      return this.createRecord(item, replaceCollections(state, collections), deltaPages);
    }
    // A page or entry is lost only if the current item references it. Otherwise it was deleted after a later write.
    const current = await this.items.get(item.key);
    if (current?.version === item.version) {
      const from = chain?.from ?? getLowestPendingPosition(item.value.state);
      return { ...item, value: redeliverFrom(item.value.state, from), item, deltaPages: [] };
    }
    this.runtime.telemetry.markCoverage('cursor.chain-replaced');
    return this.assemble(current);
  }

  /** Reads the pages of `chain` that are not in `cached`. Returns undefined if one is missing or damaged. */
  private async readChain(
    item: VersionedRecord<CursorItem>,
    chain: DeltaChain,
    cached: readonly AppliedDeltaPage[],
  ): Promise<AppliedDeltaPage[] | undefined> {
    // A page applies to one fixed predecessor, so two chains can share only a prefix.
    const applied = cached.filter(({ id }, index) => id === chain.pages[index]?.id);
    const uncached = chain.pages.slice(applied.length);
    const pages = this.createPages(item.key, item);
    const deltas = await Promise.all(uncached.map(({ id }) => pages.read('deltas', id).catch(ignoreDataLoss)));
    for (const [index, ref] of uncached.entries()) {
      const delta = deltas[index];
      if (!delta) return undefined;
      applied.push({ ...ref, collections: applyDelta(getLastCollections(applied), delta) });
    }
    return applied;
  }

  /** Divides `state` between the item and delta pages, and writes a new page if one is due. */
  private async layOutState(
    state: CursorState,
    base: CursorRecord | undefined,
    pages: CursorPages,
  ): Promise<CursorLayout> {
    const { inlineDeltaBytes } = this.runtime.config;
    const collections = getCollections(state);
    const totalBytes = estimateCollectionBytes(collections);
    if (totalBytes <= 2 * inlineDeltaBytes) return { item: { state }, deltaPages: [] };

    const basePages = base?.deltaPages ?? [];
    const inlineDelta = computeDelta(getLastCollections(basePages), collections);
    const deltaBytes = estimateDeltaBytes(inlineDelta);
    const deltaPages = deltaBytes < totalBytes ? basePages : [];
    const inlineBytes = Math.min(deltaBytes, totalBytes);
    if (inlineBytes <= inlineDeltaBytes) return createLayout(state, deltaPages, inlineDelta);
    const rewriteDebtBytes = getRewriteDebt(base, collections, inlineBytes, inlineDeltaBytes);
    if (2 * rewriteDebtBytes < inlineBytes) return createLayout(state, deltaPages, inlineDelta, rewriteDebtBytes);

    const retained = selectUnmergedPages(deltaPages, inlineBytes, totalBytes);
    this.runtime.telemetry.markCoverage(retained.length > 0 ? 'cursor.delta-written' : 'cursor.snapshot-written');
    const delta = computeDelta(getLastCollections(retained), collections);
    const id = await pages.write('deltas', delta);
    return createLayout(
      state,
      [...retained, { id, estimatedBytes: estimateDeltaBytes(delta), collections }],
      EMPTY_DELTA,
    );
  }

  private createRecord(
    item: VersionedRecord<CursorItem>,
    value: CursorState,
    deltaPages: readonly AppliedDeltaPage[],
  ): CursorRecord {
    const record = { key: item.key, version: item.version, revision: item.revision, value, item, deltaPages };
    if (deltaPages.length > 0 || item.value.keyHashSource) this.cache.set(item.key.pk, record);
    else this.cache.delete(item.key.pk);
    return record;
  }
}

/** Returns the ids of all pages that `record` references, including its delta pages. */
export function getReferencedPageIds(record: CursorRecord | undefined): string[] {
  return [...getPageIds(record?.value), ...(record?.item.value.chain?.pages ?? []).map(({ id }) => id)];
}

/** A quick test that may be false although both records reference the same pages. */
export function haveSamePages(a: CursorRecord, b: CursorRecord): boolean {
  return (
    a.value.pages === b.value.pages &&
    a.value.keyPages === b.value.keyPages &&
    a.value.leaseHistory.pages === b.value.leaseHistory.pages &&
    a.item.value.chain?.pages.at(-1)?.id === b.item.value.chain?.pages.at(-1)?.id
  );
}

/** A cached state retains the indexes of its key pages, in which a key takes about a tenth of a range's memory. */
function countElements({ ranges, undelivered, keyPages }: CursorState): number {
  return ranges.length + undelivered.byKeyHash.size + Math.ceil(sumBy(keyPages, ({ keyCount }) => keyCount) / 10);
}

function getLastCollections(deltaPages: readonly AppliedDeltaPage[]): CursorCollections {
  return deltaPages.at(-1)?.collections ?? EMPTY_COLLECTIONS;
}

/** `added` and `removed` lead from the last of `deltaPages`, if there is one, to `state`. */
function createLayout(
  state: CursorState,
  deltaPages: readonly AppliedDeltaPage[],
  { added, removed }: CursorDelta,
  rewriteDebtBytes?: number,
): CursorLayout {
  if (deltaPages.length === 0) return { item: { state, rewriteDebtBytes }, deltaPages };
  const pages = deltaPages.map(({ id, estimatedBytes }) => ({ id, estimatedBytes }));
  const chain = { pages, removed, from: getLowestPendingPosition(state) };
  return { item: { state: replaceCollections(state, added), chain, rewriteDebtBytes }, deltaPages };
}

/**
 * Returns how many more bytes the writes since the last delta page have cost than they would have cost with pages. It
 * stays negative if each write replaces much of the item, as when a fast consumer holds few messages. Such a cursor
 * remains one item, so workers that take turns at it read no pages.
 */
function getRewriteDebt(
  base: CursorRecord | undefined,
  collections: CursorCollections,
  inlineBytes: number,
  inlineDeltaBytes: number,
): number {
  const changedBytes = estimateDeltaBytes(
    computeDelta(base ? getCollections(base.value) : EMPTY_COLLECTIONS, collections),
  );
  const debt = (base?.item.value.rewriteDebtBytes ?? 0) - PAGE_WRITE_AMPLIFICATION * changedBytes;
  return Math.max(debt, MIN_DEBT_FACTOR * inlineDeltaBytes) + inlineBytes - inlineDeltaBytes;
}

/**
 * Returns the prefix of `deltaPages` that a new page of `addedBytes` does not replace. Merging pages of similar size
 * keeps their number logarithmic. A chain that is mostly obsolete is replaced whole.
 */
function selectUnmergedPages(
  deltaPages: readonly AppliedDeltaPage[],
  addedBytes: number,
  totalBytes: number,
): AppliedDeltaPage[] {
  if (sumBy(deltaPages, ({ estimatedBytes }) => estimatedBytes) > 3 * totalBytes) return [];
  const retained = [...deltaPages];
  let mergedBytes = addedBytes;
  while ((retained.at(-1)?.estimatedBytes ?? Infinity) <= 2 * mergedBytes) {
    mergedBytes += retained.pop()?.estimatedBytes ?? 0;
  }
  return retained;
}
