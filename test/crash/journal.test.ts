import { execFile } from 'node:child_process';
import { constants, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';
import { buildFrame } from '../../lib/storage/frame.ts';
import { decodeHeader, HEADER_BYTES } from '../../lib/storage/local/commit-encoding.ts';
import { SeededRandom } from '../simulation/simulator/random.ts';
import {
  createDirectory,
  ENTRIES_PK,
  openDirectory,
  putRows,
  readItems,
  runMaintenance,
} from '../storage/data-directory.ts';
import { readAllPages } from '../support/pages.ts';
import { copyDirectory, getCopyPath, getJournalPath, interceptFileCalls, PKS } from './crash-states.ts';

const SECTOR_BYTES = 512;
const VALUE_LENGTHS = [0, 30, 511, 512, 3000, 9000];
const createIoError = () => Object.assign(new Error('Injected I/O error'), { code: 'EIO' });
const formatItem = ({ pk, sk, version, dueAtMs, value }) =>
  `${pk} ${sk} ${version} ${dueAtMs} ${value.toString('base64')}`;
const formatModel = (model) => [...model.values()].map(formatItem).sort();

/** Returns the stored items as `formatModel` does, and checks that paged, reverse and due listings agree with them. */
async function readState(items) {
  const state = [];
  for (const pk of PKS) {
    const forward = await readItems(items, pk, { limit: 3 });
    expect((await readItems(items, pk, { limit: 2, reverse: true })).reverse().map(formatItem)).toEqual(
      forward.map(formatItem),
    );
    state.push(...forward);
  }
  const formatDue = (list) => list.flatMap(({ pk, sk, dueAtMs }) => (dueAtMs ? `${pk} ${sk} ${dueAtMs}` : [])).sort();
  expect(formatDue(await readAllPages((after) => items.listDue(100, after)))).toEqual(formatDue(state));
  return state.map(formatItem);
}

/** Makes at most one commit in each journal, of random puts and deletes, and applies them to `model`. Some values are all zeros, like a torn write. */
async function commitRandomWrites(items, model, random) {
  const writes = Array.from({ length: random.int(1, 5) }, (_, index) => {
    const key = { pk: random.pick(PKS), sk: String(random.int(0, 7)) };
    const keyText = `${key.pk} ${key.sk}`;
    const current = model.get(keyText);
    if (current && index > 0 && random.chance(0.3)) return model.delete(keyText) && items.delete(key, current);
    const bytes = Buffer.alloc(random.pick(VALUE_LENGTHS), random.pick([0, random.int(1, 255)]));
    const [kind, value] = random.chance(0.5)
      ? ['frame', buildFrame(bytes.length, (payload) => payload.set(bytes))]
      : ['raw', bytes];
    model.set(keyText, { ...key, version: kind + random.nextToken(), dueAtMs: random.pick([undefined, 1, 2]), value });
    return items.put(model.get(keyText), current ?? 'absent');
  });
  for (const result of await Promise.all(writes)) expect(result).toEqual({ written: true });
}

/** Undoes a random subset of the sectors from `start` on, and may cut the file at any byte from there on. */
function tearWrite(path, start, end, random) {
  const bytes = readFileSync(path);
  const lossProbability = random.pick([0, 0.1, 0.5, 1]);
  for (let offset = start - (start % SECTOR_BYTES); offset < end; offset += SECTOR_BYTES) {
    if (random.chance(lossProbability)) bytes.subarray(Math.max(start, offset), offset + SECTOR_BYTES).fill(0);
  }
  writeFileSync(path, bytes.subarray(0, random.pick([bytes.length, bytes.length, random.int(start, end - 1)])));
}

/** True if the commit at `starts[index]` was durable before the other journal started its own, so that it can't be torn. */
function precedesPeerCommit(journals, starts, index) {
  const [{ files, lastCheckpoint }, start] = [journals[1 - index], starts[1 - index]];
  const bytes = files.readValue({ ...start, length: HEADER_BYTES });
  return decodeHeader(Buffer.from(lastCheckpoint.journalId, 'hex'), bytes)?.peerSequence > starts[index].sequence;
}

/** Gives the copy `directory` a state that a power failure during the commit of `journal` at `start` could leave. */
function interruptCommit(directory, journal, start, random) {
  const { files, position } = journal;
  if (position.sequence === start.sequence) return;
  tearWrite(getJournalPath(directory, journal), start.offset, position.offset, random);
  // This file is never flushed, so it may be empty or hold any earlier number.
  files.writeFlushedSequence(random.pick([start.sequence - 1, random.int(0, start.sequence - 1)]));
  writeFileSync(getCopyPath(directory, files.flushedPath), random.pick(['', readFileSync(files.flushedPath)]));
}

test.each([1, 2, 3, 4])(
  'power failures keep every acknowledged commit, and the interrupted one whole or not at all (seed %d)',
  async (seed) => {
    const random = new SeededRandom(seed);
    let directory = createDirectory();
    let storage = await openDirectory(directory);
    let model = new Map();
    const outcomes = new Set();
    for (let crashCount = 0; crashCount < 25; crashCount++) {
      const { items } = storage;
      // A long run of small commits makes the writer preallocate.
      for (let stepCount = random.pick([0, 1, 3, 8, 8, 60]); stepCount > 0; stepCount--) {
        const background = [() => items.checkpoint(), () => random.pick(items.journals).rotate()][
          random.int(0, 11)
        ]?.();
        await Promise.all([background, commitRandomWrites(items, model, random)]);
      }
      if (random.chance(0.1)) await runMaintenance(storage, 600, undefined, 100);
      const [acknowledged, starts] = [new Map(model), items.journals.map(({ position }) => position)];
      await commitRandomWrites(items, model, random);
      directory = copyDirectory(directory);
      for (const [index, journal] of items.journals.entries())
        if (!precedesPeerCommit(items.journals, starts, index))
          interruptCommit(directory, journal, starts[index], random);
      await storage.close();

      storage = await openDirectory(directory);
      const areCommitted = storage.items.journals.map(
        ({ position }, index) => position.sequence > starts[index].sequence,
      );
      const isCommitted = ({ pk }) => areCommitted[PKS.indexOf(pk)];
      model = new Map([
        ...model.entries().filter(([, item]) => isCommitted(item)),
        ...acknowledged.entries().filter(([, item]) => !isCommitted(item)),
      ]);
      outcomes.add(String(areCommitted));
      expect(await readState(storage.items), `crash ${crashCount}`).toEqual(formatModel(model));
    }
    await storage.close();
    expect(outcomes.size).toBeGreaterThanOrEqual(3);
  },
);

test('a commit resolves only after its one write, and on Linux that write is synchronized', async () => {
  const { items, close } = await openDirectory(createDirectory());
  const events = [];
  await interceptFileCalls('writev', async (write, { fd }) => {
    const flags =
      process.platform === 'linux' && /^flags:\s+(\d+)/m.exec(readFileSync(`/proc/self/fdinfo/${fd}`, 'utf8'))[1];
    const result = await write();
    events.push(!flags || Number.parseInt(flags, 8) & constants.O_DSYNC ? 'flushed' : 'not flushed');
    return result;
  });
  for (const pk of PKS) {
    const write = (suffix) => putRows(items, pk + suffix, 3, 1000, 'x').then(() => events.push('resolved'));
    await Promise.all(['a', 'b'].map(write));
    expect(events.splice(0)).toEqual(['flushed', 'resolved', 'resolved']);
  }
  await close();
});

test('a record is committed while the flush of a log entry is still running', async () => {
  const { items, close } = await openDirectory(createDirectory());
  const [started, resumed] = [Promise.withResolvers(), Promise.withResolvers()];
  const spy = await interceptFileCalls('writev', (write) => {
    started.resolve();
    return resumed.promise.then(write);
  });
  const entryWrite = putRows(items, ENTRIES_PK, 1, 1000, 'e');
  await started.promise;
  spy.mockRestore();
  const records = await putRows(items, 'state', 1, 10, 'r');
  await items.checkpoint();
  expect([await readItems(items, 'state'), await readItems(items, ENTRIES_PK)]).toEqual([records, []]);
  resumed.resolve();
  expect(await entryWrite).toEqual(await entryWrite.then(() => readItems(items, ENTRIES_PK)));
  await close();
});

test.each([
  ['can be removed', 0],
  ['cannot be removed at first', 2],
])(
  'a commit whose flush fails, and which %s, is rejected and hides no later commit',
  async (_, truncateFailureCount) => {
    const directory = createDirectory();
    const { items, close } = await openDirectory(directory);
    const rows = await putRows(items, ENTRIES_PK, 1, 1000, 'a');
    const failures = { writev: 1, truncate: truncateFailureCount };
    await interceptFileCalls('writev', (write) =>
      write().then((result) => (failures.writev-- > 0 ? Promise.reject(createIoError()) : result)),
    );
    await interceptFileCalls('truncate', (truncate) =>
      failures.truncate-- > 0 ? Promise.reject(createIoError()) : truncate(),
    );
    for (let count = 0; count < Math.max(1, truncateFailureCount); count++) {
      await expect(putRows(items, 'state', 9, 1000, 'failed')).rejects.toMatchObject({ status: 'UNAVAILABLE' });
    }
    expect(await readItems(items, 'state')).toEqual([]);
    rows.push(...(await putRows(items, 'state', 1, 10, 'b')));

    const recovered = await openDirectory(copyDirectory(directory));
    expect([...(await readItems(recovered.items, ENTRIES_PK)), ...(await readItems(recovered.items, 'state'))]).toEqual(
      rows,
    );
    await Promise.all([close(), recovered.close()]);
  },
);

test('a journal file that cannot be created is never named by a checkpoint', async () => {
  const directory = createDirectory();
  const { items, close } = await openDirectory(directory);
  const rows = await putRows(items, 'state', 1, 10, 'a');
  const journal = items.getJournal('state');
  const nextPath = journal.files.getPath(journal.position.fileNumber + 1);
  mkdirSync(nextPath);
  for (const _attempt of [1, 2]) await expect(journal.rotate()).rejects.toMatchObject({ status: 'UNAVAILABLE' });
  await close();
  rmSync(nextPath, { recursive: true });
  const reopened = await openDirectory(directory);
  expect(await readItems(reopened.items, 'state')).toEqual(rows);
  await reopened.close();
});

test.runIf(process.platform === 'linux')('a failed checkpoint loses nothing, and the next one succeeds', async () => {
  const directory = createDirectory();
  const program = `
    import { execFileSync } from 'node:child_process';
    import { openDataDirectory } from './lib/storage/local/data-directory.ts';
    const options = { directory: process.argv[1], sharedPks: new Set(), externalPkPrefix: '#', hasMessages() {} };
    const { items } = await openDataDirectory(options);
    for (const sk of 'abc') await items.put({ pk: 'state', sk, version: 'v', dueAtMs: 1, value: Buffer.alloc(1e6) }, 'absent');
    for (const limit of [1e6, 1e6, 'unlimited']) {
      execFileSync('prlimit', ['--pid=' + process.pid, '--fsize=' + limit + ':']);
      console.log(await items.checkpoint().then(() => 'OK', ({ status }) => status), (await items.listDue(1)).items.length);
    }
    process.exit();`;
  const { stdout } = await promisify(execFile)(process.execPath, ['--input-type=module', '-e', program, directory]);
  expect(stdout).toBe('RESOURCE_EXHAUSTED 3\nRESOURCE_EXHAUSTED 3\nOK 3\n');
  const { items, close } = await openDirectory(directory);
  expect(await readItems(items, 'state')).toHaveLength(3);
  await close();
});

test('on a full disk, a record frees the reserve only after the running commit of log entries has ended', async () => {
  const directory = createDirectory();
  const { items, close } = await openDirectory(directory);
  const [started, resumed, rejected] = [0, 1, 2].map(() => Promise.withResolvers());
  const isReserveHeld = () => existsSync(join(directory, 'journal/reserve'));
  await interceptFileCalls('writev', async (write) => {
    if (!isReserveHeld()) return write();
    if (await Promise.race([started.promise, false])) {
      rejected.resolve();
      throw Object.assign(new Error('Injected full disk'), { code: 'ENOSPC' });
    }
    started.resolve(true);
    return resumed.promise.then(write);
  });
  const entryWrite = putRows(items, ENTRIES_PK, 1, 1000, 'e');
  await started.promise;
  const recordWrite = putRows(items, 'state', 1, 10, 'r');
  await rejected.promise;
  await setTimeout(100);
  expect(isReserveHeld()).toBe(true);
  resumed.resolve();
  await Promise.all([entryWrite, recordWrite]);
  expect([isReserveHeld(), (await readItems(items, 'state')).length]).toEqual([false, 1]);
  await close();
});
