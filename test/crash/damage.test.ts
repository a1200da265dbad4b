import { randomBytes } from 'node:crypto';
import { readdir, readFile, rm, stat, truncate, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { status } from '@grpc/grpc-js';
import { expect, onTestFinished, test, vi } from 'vitest';
import { startServer } from '../../lib/hosts/local/server.ts';
import { parseMessageId } from '../../lib/log/message-ids.ts';
import {
  createClients,
  createResources,
  createTemporaryDirectory,
  drainInto,
  publish,
  SUBSCRIPTION,
} from './google-clients.ts';
import { FAST_CONFIG } from './server-process.ts';

const BATCH_COUNT = 12;
const TIERED_CONFIG = { ...FAST_CONFIG, segmentBytes: 40_000 };
const BATCH_OBJECT_CONFIG = { inlineBatchBytes: 1000, blockBytes: 4096 };

async function listFiles(dataDir, pattern) {
  const paths = (await readdir(dataDir, { recursive: true })).filter((path) => pattern.test(path));
  return paths.sort().map((path) => join(dataDir, path));
}
const listSegments = (dataDir) => listFiles(dataDir, /segments.+\d{16}/);
const listBatchObjects = (dataDir) => listFiles(dataDir, /batches.+\d{16}/);

async function flipBit(path, findByteIndexes = (bytes) => [bytes.length >> 1]) {
  const bytes = await readFile(path);
  for (const index of findByteIndexes(bytes)) bytes[index] ^= 4;
  await writeFile(path, bytes);
}
const truncateToHalf = async (path) => truncate(path, (await stat(path)).size >> 1);
const damageSecondFile = (listPaths, damage) => async (dataDir) => damage((await listPaths(dataDir))[1]);

async function flipBitInLogEntry(dataDir, texts) {
  const [journalFile] = await listFiles(dataDir, /^journal.\d+\.wal$/);
  await flipBit(journalFile, (bytes) =>
    [...bytes.toString('latin1').matchAll(new RegExp(texts[55], 'g'))].map(({ index }) => index),
  );
}

test.each([
  ['a flipped bit in a segment', TIERED_CONFIG, damageSecondFile(listSegments, flipBit)],
  ['a truncated segment', TIERED_CONFIG, damageSecondFile(listSegments, truncateToHalf)],
  ['a missing segment', TIERED_CONFIG, damageSecondFile(listSegments, rm)],
  ['a flipped bit in a batch object', BATCH_OBJECT_CONFIG, damageSecondFile(listBatchObjects, flipBit)],
  ['a truncated batch object', BATCH_OBJECT_CONFIG, damageSecondFile(listBatchObjects, truncateToHalf)],
  ['a flipped bit in a log entry', {}, flipBitInLogEntry],
])('%s causes DATA_LOSS with an offset range, and SkipDamaged skips exactly that range', async (_, config, damage) => {
  const dataDir = await createTemporaryDirectory();
  let server = await startServer({ dataDir, port: 0, config });
  onTestFinished(() => server.close());
  const clients = createClients(server.port);
  await createResources(clients);
  const published = new Map();
  for (let batch = 0; batch < BATCH_COUNT; batch++) {
    const texts = Array.from({ length: 10 }, () => randomBytes(500).toString('hex'));
    for (const [index, id] of (await publish(clients, texts)).entries()) published.set(id, texts[index]);
  }
  if (config === TIERED_CONFIG)
    await vi.waitUntil(async () => (await listBatchObjects(dataDir)).length === 0, { timeout: 30_000 });
  await server.close();
  await damage(dataDir, [...published.values()]);
  server = await startServer({ dataDir, port: server.port, config });
  await clients.subscriber.getSubscription({ subscription: SUBSCRIPTION });

  const received = new Map();
  const reportedOffsets = new Set();
  const drainUntilError = () =>
    drainInto(clients, received).then(
      () => undefined,
      (error) => error,
    );
  for (let error = await drainUntilError(); error; error = await drainUntilError()) {
    expect(error).toMatchObject({ code: status.DATA_LOSS });
    // Pulls keep failing until an operator skips the damaged range.
    expect(await drainUntilError()).toMatchObject({ code: status.DATA_LOSS });
    const [firstOffset, lastOffset, partition] = /offsets (\d+) to (\d+) of partition (\d+)/
      .exec(error.details)
      .slice(1)
      .map(Number);
    expect(reportedOffsets).not.toContain(firstOffset);
    for (let offset = firstOffset; offset <= lastOffset; offset++) reportedOffsets.add(offset);
    const response = await fetch(`${server.url}/v1/${SUBSCRIPTION}:skipDamaged`, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify({ partition, startOffset: firstOffset, endOffset: lastOffset + 1 }),
    });
    expect(await response.json()).toEqual({ skippedCount: String(lastOffset + 1 - firstOffset) });
  }

  expect(reportedOffsets.size).toBeGreaterThan(0);
  expect(received.size + reportedOffsets.size).toBe(published.size);
  const metrics = await (await fetch(`${server.url}/metrics`)).text();
  expect(metrics).toMatch(/^backspool_data_loss_total [1-9]/m);
  expect(metrics).toContain(`backspool_damaged_skipped_total ${reportedOffsets.size}\n`);
  expect(reportedOffsets.size).toBeLessThan(published.size / 2);
  expect([...received].filter(([id, text]) => published.get(id) !== text)).toEqual([]);
  expect(
    [...published.keys()].filter((id) => !received.has(id) && !reportedOffsets.has(parseMessageId(id).offset)),
  ).toEqual([]);
});
