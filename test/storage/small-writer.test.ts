import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { SmallWriter } from '../../lib/storage/local/small-writer.ts';
import { createDirectory } from './data-directory.ts';

/** Returns a function that makes one write after the given event loop activity, and reports whether it blocked. */
async function createWriter() {
  const handle = await open(join(createDirectory(), 'file'), 'w');
  let [nowMs, utilization] = [0, undefined];
  const spies = [
    vi.spyOn(performance, 'now').mockImplementation(() => nowMs),
    vi.spyOn(performance, 'eventLoopUtilization').mockImplementation(() => utilization),
  ];
  onTestFinished(() => {
    for (const spy of spies) spy.mockRestore();
    return handle.close();
  });
  const asyncWrite = vi.spyOn(handle, 'writev');
  const writer = new SmallWriter();
  return async function isWriteBlocking({ idle = 10, active = 1, durationMs = 0 } = {}) {
    nowMs += idle + active;
    utilization = { idle, active };
    asyncWrite.mockClear();
    const write = writer.write(handle, [Buffer.from('x')], 0);
    nowMs += durationMs;
    await write;
    return asyncWrite.mock.calls.length === 0;
  };
}

test('after the disk has stalled, no write blocks the event loop for a minute', async () => {
  const isWriteBlocking = await createWriter();
  await isWriteBlocking({ durationMs: 50 });
  expect([await isWriteBlocking(), await isWriteBlocking()]).toEqual([false, false]);
  expect(await isWriteBlocking({ idle: 60_000 })).toBe(true);
});

test('a write blocks only an event loop that has recently been idle for longer than busy', async () => {
  const isWriteBlocking = await createWriter();
  await isWriteBlocking({ idle: 60_000 });
  expect(await isWriteBlocking()).toBe(true);
  expect(await isWriteBlocking({ idle: 20, active: 80 })).toBe(false);
  expect(await isWriteBlocking({ idle: 4, active: 1 })).toBe(false);
  expect(await isWriteBlocking({ idle: 40, active: 1 })).toBe(true);
});
