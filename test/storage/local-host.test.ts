import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { setImmediate } from 'node:timers/promises';
import { beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { openLocalHost } from '../../lib/hosts/local/local-host.ts';
import { noopTelemetry } from '../support/backends.ts';
import { incrementCounter } from './increment-counter.ts';

let dataDir = '';
beforeEach(() => {
  dataDir = mkdtempSync(join(tmpdir(), 'backspool-'));
  return () => rmSync(dataDir, { recursive: true });
});

/** Starts a process that opens the data directory. `write` makes it store `bytes` bytes and returns the status. */
async function startWriter(fileBlocks = 'unlimited') {
  const script = `ulimit -f ${fileBlocks}; exec "$0" --expose-gc test/storage/writer-process.ts "$1"`;
  const child = spawn('sh', ['-c', script, process.execPath, dataDir], { stdio: ['pipe', 'pipe', 'ignore'] });
  onTestFinished(() => void child.kill('SIGKILL'));
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  await lines.next();
  async function write(store, name, bytes) {
    child.stdin.write(`${store} ${name} ${bytes}\n`);
    return (await lines.next()).value;
  }
  return { child, write };
}

test('a second server on a data directory is rejected, and a killed server leaves its writes and no lock', async () => {
  const { child, write } = await startWriter();
  expect([await write('item', 'a', 10), await write('blob', 'b', 20)]).toEqual(['OK', 'OK']);
  await expect(openLocalHost({ dataDir, telemetry: noopTelemetry })).rejects.toThrow(
    `another Backspool server (process ${child.pid})`,
  );
  child.kill('SIGKILL');
  await once(child, 'exit');

  const host = await openLocalHost({ dataDir, telemetry: noopTelemetry });
  await expect(openLocalHost({ dataDir, telemetry: noopTelemetry })).rejects.toThrow('is in use');
  expect((await host.runtime.items.get({ pk: 'p', sk: 'a' })).value).toHaveLength(10);
  expect(await host.runtime.blobs.get('b')).toHaveLength(20);
  await host.close();
  await expect(host.runtime.items.get({ pk: 'p', sk: 'a' })).rejects.toMatchObject({ status: 'UNAVAILABLE' });
});

test.each([
  ['journal', '0000000000000001.wal'],
  [join('journal', 'records'), '0000000000000001.wal'],
  ['items', 'data.mdb'],
])(
  'a data directory without its %s subdirectory is rejected, and opens with all data once that is restored',
  async (subdirectory, fileName) => {
    const entry = { pk: 'entries#uid#0', sk: '0', version: 'v', value: Buffer.from('message') };
    let host = await openLocalHost({ dataDir, telemetry: noopTelemetry });
    await host.runtime.items.put(entry, 'absent');
    await host.close();
    renameSync(join(dataDir, subdirectory), join(dataDir, 'moved'));
    await expect(openLocalHost({ dataDir, telemetry: noopTelemetry })).rejects.toThrow(
      `${join(subdirectory, fileName)} is missing`,
    );

    renameSync(join(dataDir, 'moved'), join(dataDir, subdirectory));
    host = await openLocalHost({ dataDir, telemetry: noopTelemetry });
    expect(await host.runtime.items.get(entry)).toMatchObject(entry);
    await host.close();
  },
);

test('a write above the file size limit fails with RESOURCE_EXHAUSTED, leaves no upload, and later writes succeed', async () => {
  const { write } = await startWriter('4096');
  for (const store of ['item', 'blob']) {
    expect(await write(store, 'large', 5_000_000)).toBe('RESOURCE_EXHAUSTED');
    expect(await write(store, 'large', 100)).toBe('OK');
  }
  expect(readdirSync(join(dataDir, 'uploads'))).toEqual([]);
});

test('concurrent conditional puts by the server and a second process lose no update', async () => {
  const { write } = await startWriter();
  const host = await openLocalHost({ dataDir, telemetry: noopTelemetry, shared: true });
  const key = { pk: 'key#all', sk: 'n' };
  const [writerStatus] = await Promise.all([write('count', 'n', 300), incrementCounter(host.runtime.items, key, 300)]);
  await incrementCounter(host.runtime.items, key, 1);
  expect([writerStatus, (await host.runtime.items.get(key)).version]).toEqual(['OK', '601']);
  await expect(host.runtime.items.get({ pk: 'p', sk: 'n' })).rejects.toThrow('Only the server can access');
  await host.close();
});

test('opening a data directory that is a file fails with an error that names it', async () => {
  writeFileSync(join(dataDir, 'file'), '');
  await expect(openLocalHost({ dataDir: join(dataDir, 'file'), telemetry: noopTelemetry })).rejects.toThrow(
    /file cannot be opened/,
  );
});

test('an object name that resolves outside the data directory is rejected', async () => {
  const host = await openLocalHost({ dataDir, telemetry: noopTelemetry });
  for (const name of ['../outside', 'a/../../b', '/root', 'a\\b']) {
    await expect(host.runtime.blobs.put(name, Buffer.alloc(1))).rejects.toThrow('not the name of an object');
  }
  await host.close();
});

test('a job that outlasts the shutdown logs no error, and one that fails during it does', async () => {
  const loggedOperations: string[] = [];
  const telemetry = { ...noopTelemetry, error: (operation) => void loggedOperations.push(operation) };
  const host = await openLocalHost({ dataDir, telemetry });
  const { items, jobs } = host.runtime;
  const started = Promise.withResolvers<void>();
  const slowJobResumed = Promise.withResolvers<void>();
  const slowWrite = slowJobResumed.promise.then(() => items.delete({ pk: 'p', sk: 'a' }));
  host.start({
    enqueueDueJobs: async () => {},
    async runJob({ kind }) {
      if (kind === 'slow') return void (await slowWrite);
      started.resolve();
      await setImmediate();
      throw new Error('The job failed.');
    },
  });
  await jobs.schedule(['slow', 'failing'].map((kind) => ({ job: { kind }, delayMs: 0 })));
  await started.promise;

  // Shortens the timeout for running jobs to two iterations of the event loop.
  vi.spyOn(host.runtime.clock, 'sleep').mockImplementationOnce(() => setImmediate().then(() => setImmediate()));
  await host.close();
  slowJobResumed.resolve();
  await expect(slowWrite).rejects.toThrow('The server is shutting down.');
  await setImmediate();
  expect(loggedOperations).toEqual(['failing job']);
});
