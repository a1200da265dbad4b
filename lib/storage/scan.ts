import type { BlobStore, Item, ItemQuery, ItemStore } from '../common/ports.ts';

const DELETE_PAGE_ITEMS = 1000;

/** Yields each page of `query`. The page size starts at `firstLimit`, and grows fourfold up to `query.limit`. */
export async function* scanItemPages(
  items: ItemStore,
  query: ItemQuery,
  firstLimit: number = query.limit,
): AsyncGenerator<readonly Item[]> {
  let after = query.after;
  let limit = Math.min(firstLimit, query.limit);
  do {
    const page = await items.query({ ...query, after, limit });
    yield page.items;
    after = page.next;
    limit = Math.min(4 * limit, query.limit);
  } while (after !== undefined);
}

/** Yields the items of all pages of `query`. */
export async function* scanItems(items: ItemStore, query: ItemQuery): AsyncGenerator<Item> {
  for await (const page of scanItemPages(items, query)) yield* page;
}

/** Returns the first non-empty page of `query`. The result is empty only if no item matches. */
export async function queryFirstPage(items: ItemStore, query: ItemQuery): Promise<readonly Item[]> {
  let page = await items.query(query);
  while (page.items.length === 0 && page.next !== undefined) page = await items.query({ ...query, after: page.next });
  return page.items;
}

/**
 * Deletes the objects whose name starts with `prefix + formatSortable(n)` for an n in [from, to). If `selectNames` is
 * given, it receives each non-empty page of those names and returns the ones to delete.
 */
export async function deleteBlobs(
  blobs: BlobStore,
  prefix: string,
  { from = 0, to }: { readonly from?: number; readonly to?: number } = {},
  selectNames?: (names: readonly string[]) => Promise<readonly string[]>,
): Promise<void> {
  const startAfter = from > 0 ? prefix + formatSortable(from) : undefined;
  const endName = to === undefined ? undefined : prefix + formatSortable(Math.max(0, to));
  let after: string | undefined;
  do {
    const page = await blobs.list(prefix, after, startAfter, endName);
    const namesInRange = page.items.filter((name) => endName === undefined || name < endName);
    const namesToDelete = selectNames && namesInRange.length > 0 ? await selectNames(namesInRange) : namesInRange;
    if (namesToDelete.length > 0) await blobs.deleteAll(namesToDelete);
    after = namesInRange.length === page.items.length ? page.next : undefined;
  } while (after !== undefined);
}

/** Deletes the items of `range` unconditionally. It calls `beforeDelete` with each page first. */
export async function deleteItems(
  items: ItemStore,
  range: Pick<ItemQuery, 'pk' | 'from' | 'to'>,
  beforeDelete?: (page: readonly Item[]) => Promise<void>,
): Promise<void> {
  let after: string | undefined;
  do {
    const page = await items.query({ ...range, after, limit: DELETE_PAGE_ITEMS });
    await beforeDelete?.(page.items);
    if (page.items.length > 0) await items.deleteAll(page.items.map(({ pk, sk }) => ({ pk, sk })));
    after = page.next;
  } while (after !== undefined);
}

/** Pads the non-negative integer `value` with zeros, so that the text sorts in numeric order. */
export function formatSortable(value: number): string {
  return String(value).padStart(16, '0');
}
