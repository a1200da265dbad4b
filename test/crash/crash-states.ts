import { cpSync, existsSync, linkSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { join, sep } from 'node:path';
import { onTestFinished, vi } from 'vitest';
import { createDirectory, ENTRIES_PK } from '../storage/data-directory.ts';

/** One partition key for each of `JournalItemStore.journals`. */
export const PKS = [ENTRIES_PK, 'state'];

/** Returns the path that the file at `path` of a journal has in the copy `directory`. */
export const getCopyPath = (directory, path) => join(directory, path.slice(path.lastIndexOf(`${sep}journal${sep}`)));
export const getJournalPath = (directory, journal, fileNumber = journal.position.fileNumber) =>
  getCopyPath(directory, journal.files.getPath(fileNumber));

/** Returns a copy of the open data directory `source`: the state that a kill at this moment would leave. */
export function copyDirectory(source) {
  const target = createDirectory();
  // Closing a lock file would drop this process's locks on it.
  cpSync(source, target, { recursive: true, filter: (path) => !/(lock|lock\.mdb|reserve)$/.test(path) });
  const reservePath = join(source, 'journal/reserve');
  if (existsSync(reservePath)) linkSync(reservePath, join(target, 'journal/reserve'));
  return target;
}

/** Until the test ends, `intercept` replaces the method `name` of every FileHandle, and receives the original call. */
export async function interceptFileCalls(name, intercept) {
  const handle = await open(import.meta.filename);
  const prototype = Object.getPrototypeOf(handle);
  await handle.close();
  const original = prototype[name];
  const spy = vi.spyOn(prototype, name).mockImplementation(function (...args) {
    return intercept(() => original.apply(this, args), this);
  });
  onTestFinished(() => spy.mockRestore());
  return spy;
}
