import type { Item, ItemStore } from '../../common/ports.ts';

const MISSES_PER_PAGE = 16;
const PAGE_ITEMS = 500;

/**
 * Reads single items of one partition, and after every MISSES_PER_PAGE reads from the store, the partition's next page. Many
 * reads then take few requests, and a few reads never scan a large partition. It never refreshes a page that it has read.
 */
export class ReadAheadReader {
  readonly #store: ItemStore;
  readonly #pk: string;
  readonly #itemsBySk = new Map<string, Item>();
  /** The `next` of the last page. */
  #readUntilSk: string | undefined;
  #isComplete = false;
  #missCount = 0;
  #pendingPage: Promise<void> | undefined;

  constructor(store: ItemStore, pk: string) {
    this.#store = store;
    this.#pk = pk;
  }

  async get(sk: string): Promise<Item | undefined> {
    if (!this.#isCovered(sk) && ++this.#missCount % MISSES_PER_PAGE === 0) this.#pendingPage ??= this.#readNextPage();
    await this.#pendingPage;
    return this.#isCovered(sk) ? this.#itemsBySk.get(sk) : this.#store.get({ pk: this.#pk, sk });
  }

  #isCovered(sk: string): boolean {
    return this.#isComplete || (this.#readUntilSk !== undefined && sk <= this.#readUntilSk);
  }

  async #readNextPage(): Promise<void> {
    try {
      const { items, next } = await this.#store.query({ pk: this.#pk, after: this.#readUntilSk, limit: PAGE_ITEMS });
      for (const item of items) this.#itemsBySk.set(item.sk, item);
      this.#readUntilSk = next;
      this.#isComplete = next === undefined;
    } finally {
      this.#pendingPage = undefined;
    }
  }
}
