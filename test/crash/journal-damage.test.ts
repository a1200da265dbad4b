import { readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { SeededRandom } from '../simulation/simulator/random.ts';
import { createDirectory, ENTRIES_PK, openDirectory, putRows, readItems } from '../storage/data-directory.ts';
import { copyDirectory, getCopyPath, getJournalPath, PKS } from './crash-states.ts';

describe.each(PKS)('damage to commits of %s that no checkpoint covers', (pk) => {
  /** Writes three commits to each of three files. `commits` has their files and byte ranges. */
  async function writeCommits() {
    const directory = createDirectory();
    const { items, close } = await openDirectory(directory);
    const journal = items.getJournal(pk);
    const commits = [];
    for (let index = 0; index < 9; index++) {
      if (index % 3 === 0) await journal.rotate();
      const { fileNumber, offset: start } = journal.position;
      await Promise.all([
        putRows(items, `${pk}-short-${index}`, 1, 500, 'x'),
        putRows(items, `${pk}-${index}`, 1, 1000, 'x'),
      ]);
      commits.push({ fileNumber, start, end: journal.position.offset });
    }
    const template = copyDirectory(directory);
    await close();
    /** Returns the message of the error that opening the damaged copy throws or logs. */
    async function openDamaged(fileNumber, damage, { hasFlushedFile = true } = {}) {
      const copy = copyDirectory(template);
      if (!hasFlushedFile) rmSync(getCopyPath(copy, journal.files.flushedPath));
      damage(getJournalPath(copy, journal, fileNumber));
      const errors = [];
      await openDirectory(copy, { telemetry: { error: (_, error) => errors.push(error) } }).then(
        (storage) => storage.close(),
        (error) => errors.push(error),
      );
      return errors[0]?.message;
    }
    return { commits, openDamaged, template, journal };
  }
  const editFile = (edit) => (path) => {
    const bytes = readFileSync(path);
    edit(bytes);
    writeFileSync(path, bytes);
  };

  test('a flipped bit is reported with its commit, even in the last commit after a power failure', async () => {
    const { commits, openDamaged } = await writeCommits();
    const random = new SeededRandom(1);
    for (const index of [0, 2, 4, 8]) {
      const { fileNumber, start, end } = commits[index];
      for (const offset of [0, 9, 17, 25, 30, 33, 37, 41, 45, 68, 500, end - start - 1]) {
        const flipBit = editFile((bytes) => (bytes[start + offset] ^= 1 << random.int(0, 7)));
        const message = await openDamaged(fileNumber, flipBit, { hasFlushedFile: false });
        expect(message, `offset ${offset}`).toContain(
          `${fileNumber}.wal is damaged at byte ${start}: commit ${index + 1} `,
        );
      }
    }
  });

  test('a zeroed range, a truncation or a missing file is reported, and not taken for the end of the journal', async () => {
    const { commits, openDamaged } = await writeCommits();
    for (const [index, { fileNumber, start, end }] of commits.entries()) {
      // Without `flushed`, as after a power failure, only a later commit proves that this one was complete.
      for (const hasFlushedFile of index < 8 ? [true, false] : [true]) {
        const damages = [
          editFile((bytes) => bytes.fill(0, start, end)),
          editFile((bytes) => bytes.fill(0, end - 900, end)),
        ];
        if (hasFlushedFile || fileNumber < 3) {
          damages.push(rmSync, ...[start, end - 1].map((length) => (path) => truncateSync(path, length)));
        }
        for (const damage of damages) {
          expect(await openDamaged(fileNumber, damage, { hasFlushedFile }), `commit ${index}`).toMatch(
            /\.wal is (damaged|missing)/,
          );
        }
      }
    }
  });

  test('the steps in the error open the directory with the commits before the damage', async () => {
    const { commits, template, journal } = await writeCommits();
    const { fileNumber, start } = commits[4];
    const path = getJournalPath(template, journal, fileNumber);
    editFile((bytes) => bytes[start + 50]++)(path);
    await expect(openDirectory(template)).rejects.toMatchObject({
      status: 'DATA_LOSS',
      message: expect.stringContaining(`truncate the file to ${start} bytes`),
    });
    truncateSync(path, start);
    for (const laterPath of [getJournalPath(template, journal, 3), getCopyPath(template, journal.files.flushedPath)])
      rmSync(laterPath);
    const storage = await openDirectory(template);
    expect([(await readItems(storage.items, `${pk}-3`)).length, await readItems(storage.items, `${pk}-4`)]).toEqual([
      1,
      [],
    ]);
    await storage.close();
  });
});

test.each(PKS)('after a truncation of the journal of %s, the later commits of the other must go too', async (pk) => {
  const source = createDirectory();
  const { items, close } = await openDirectory(source);
  const pks = [pk, PKS.find((other) => other !== pk)];
  const journals = pks.map((key) => items.getJournal(key));
  for (const key of pks) await putRows(items, `${key}-before`, 1, 1000, 'x');
  const offsets = journals.map(({ position }) => position.offset);
  for (const key of pks) await putRows(items, `${key}-after`, 1, 1000, 'x');
  const directory = copyDirectory(source);
  await close();
  function truncateJournal(index) {
    truncateSync(getJournalPath(directory, journals[index]), offsets[index]);
    rmSync(getCopyPath(directory, journals[index].files.flushedPath));
  }

  truncateJournal(0);
  const { status, message } = await openDirectory(directory).catch((error) => error);
  expect(status).toBe('DATA_LOSS');
  expect(message).toContain(`${getJournalPath(directory, journals[1])} is damaged at byte ${offsets[1]}`);
  truncateJournal(1);
  const storage = await openDirectory(directory);
  const countRows = (suffix) =>
    Promise.all(pks.map(async (key) => (await readItems(storage.items, key + suffix)).length));
  expect([await countRows('-before'), await countRows('-after')]).toEqual([
    [1, 1],
    [0, 0],
  ]);
  await storage.close();
});

describe('damage before the checkpoint', () => {
  /** Returns a closed directory with one log entry in each of two journal files. */
  async function writeTwoFiles() {
    const directory = createDirectory();
    const { items, close } = await openDirectory(directory);
    await putRows(items, `${ENTRIES_PK}-1`, 1, 1000, 'a');
    const journal = items.getJournal(ENTRIES_PK);
    await journal.rotate();
    await putRows(items, `${ENTRIES_PK}-2`, 1, 1000, 'b');
    await close();
    return {
      directory,
      paths: [1, 2].map((number) => journal.files.getPath(number)),
      fileBytes: journal.position.offset,
    };
  }

  test('a journal that is older than the index is rejected and left unchanged, until the steps in the error', async () => {
    const { directory, paths, fileBytes } = await writeTwoFiles();
    truncateSync(paths[1], 100);
    await expect(openDirectory(directory)).rejects.toMatchObject({
      status: 'DATA_LOSS',
      message: expect.stringContaining(`it has 100 bytes, but the index refers to ${fileBytes}`),
    });
    expect(readFileSync(paths[1])).toHaveLength(100);
    truncateSync(paths[1], fileBytes);
    rmSync(join(directory, 'journal/flushed'));
    const { items, close } = await openDirectory(directory);
    expect((await readItems(items, `${ENTRIES_PK}-1`))[0].value).toEqual(Buffer.alloc(1000, 'a'));
    await close();
  });

  test('a missing file with live entries is reported at the start, and the other entries are served', async () => {
    const { directory, paths } = await writeTwoFiles();
    rmSync(paths[0]);
    const messages = [];
    const telemetry = { error: (_, { message }) => messages.push(message) };
    const { items, close } = await openDirectory(directory, { telemetry });
    expect(messages).toEqual([`The journal file ${paths[0]} is missing, with 1000 bytes of log entries.`]);
    expect((await readItems(items, `${ENTRIES_PK}-2`))[0].value).toEqual(Buffer.alloc(1000, 'b'));
    await close();
  });
});
