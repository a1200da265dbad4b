// Runs the real SDK through a proxy that injects responses which AWS documents and the emulators never send.
import { once } from 'node:events';
import { createServer } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { ReceiveMessageCommand } from '@aws-sdk/client-sqs';
import { afterAll, beforeEach, expect, test } from 'vitest';
import { openAwsHost } from '../../lib/hosts/aws/aws-host.ts';
import { MAX_CHAIN_DEPTH, runQueuedJob } from '../../lib/storage/aws/sqs-job-queue.ts';
import { startAwsEmulators } from '../support/aws-emulators.ts';
import { noopTelemetry } from '../support/backends.ts';

const { options, sqs, close } = await startAwsEmulators();
/** Each fault handles one request, in order: `(body, forward) => [status, body]`. One that returns nothing drops the connection. */
let faults = [];
let requests = [];

const proxy = createServer(async (request, response) => {
  const body = (await buffer(request)).toString();
  const target = request.headers['x-amz-target'] ?? '';
  const origin = target.startsWith('DynamoDB') ? options.endpoints.dynamodb : options.endpoints.s3;
  const { 'content-length': _, expect: __, ...headers } = request.headers;
  async function forward(requestBody = body) {
    const upstream = await fetch(origin + request.url, {
      method: request.method,
      headers,
      body: requestBody || undefined,
    });
    return [upstream.status, await upstream.text()];
  }
  const parsed = target ? JSON.parse(body) : body;
  requests.push(parsed);
  const result = await (faults.shift()?.bind(undefined, parsed, forward) ?? forward)();
  if (!result) response.destroy();
  else response.writeHead(result[0]).end(typeof result[1] === 'string' ? result[1] : JSON.stringify(result[1]));
}).listen(0, '127.0.0.1');
await once(proxy, 'listening');
const url = `http://127.0.0.1:${proxy.address().port}`;
const host = openAwsHost({ ...options, endpoints: { dynamodb: url, s3: url, sqs: url }, telemetry: noopTelemetry });
const { items, blobs, jobs } = host.runtime;

beforeEach(() => {
  faults = [];
  requests = [];
});
afterAll(async () => {
  await host.close();
  proxy.close();
  await close();
});

const createItem = (sk) => ({ pk: 'p', sk, version: `version-${sk}`, value: Buffer.from(sk) });
const repeatFault = (fault) => Array(20).fill(fault);
const createDynamoFault = (status, name, fields?) => () => [
  status,
  { __type: `com.amazonaws.dynamodb.v20120810#${name}`, ...fields },
];
async function receiveBodies() {
  const { Messages = [] } = await sqs.send(
    new ReceiveMessageCommand({ QueueUrl: options.queueUrl, MaxNumberOfMessages: 10 }),
  );
  return Messages.map(({ Body }) => Body);
}

test('DynamoDB get and query request strongly consistent reads', async () => {
  await items.get(createItem('a'));
  await items.query({ pk: 'p', limit: 1 });
  expect(requests.map(({ ConsistentRead }) => ConsistentRead)).toEqual([true, true]);
});

test('a DynamoDB put whose response is lost returns its own version as the conflicting item', async () => {
  faults = [async (_, forward) => void (await forward())];
  expect(await items.put(createItem('lost'), 'absent')).toMatchObject({
    written: false,
    current: { version: 'version-lost' },
  });
});

test('a failed put condition makes no additional read if DynamoDB returns the item', async () => {
  const Item = { p: { S: 'p' }, s: { S: 'x' }, v: { S: 'theirs' }, d: { B: 'AQ==' } };
  faults = [createDynamoFault(400, 'ConditionalCheckFailedException', { Item })];
  expect((await items.put(createItem('x'), 'absent')).current).toMatchObject({
    version: 'theirs',
    value: new Uint8Array([1]),
  });
  expect(requests).toMatchObject([{ ReturnValuesOnConditionCheckFailure: 'ALL_OLD' }]);
});

test.each([
  [500, 'InternalServerError', { status: 'UNAVAILABLE' }],
  [400, 'AccessDeniedException', { status: 'INTERNAL', message: 'DynamoDB rejected a call (AccessDeniedException).' }],
  [400, 'ThrottlingException', { status: 'UNAVAILABLE', details: { info: { reason: 'THROTTLED' } } }],
])('the DynamoDB error %i %s is translated to the status that ports.ts specifies', async (status, name, expected) => {
  faults = repeatFault(createDynamoFault(status, name));
  await expect(items.get(createItem('a'))).rejects.toMatchObject(expected);
});

test('putAll and deleteAll retry the items that DynamoDB returns as unprocessed', async () => {
  const returnUnprocessed = ({ RequestItems }) => [200, { UnprocessedItems: RequestItems }];
  const item = createItem('unprocessed');
  faults = [returnUnprocessed];
  await items.putAll([item]);
  expect(Buffer.from((await items.get(item)).value)).toEqual(Buffer.from(item.value));
  faults = [returnUnprocessed];
  await items.deleteAll([createItem('unprocessed')]);
  expect(await items.get(createItem('unprocessed'))).toBeUndefined();
});

test('deleteAll retries an object that S3 lists as failed in a 200 response, and throws if it always fails', async () => {
  const failDelete = () => [200, '<DeleteResult><Error><Key>a</Key><Code>InternalError</Code></Error></DeleteResult>'];
  faults = [failDelete];
  await blobs.deleteAll(['a', 'b']);
  expect(requests.map((body) => body.match(/<Key>/g).length)).toEqual([2, 1]);
  faults = repeatFault(failDelete);
  await expect(blobs.deleteAll(['a'])).rejects.toThrow('A call to S3 failed (InternalError).');
});

test('schedule retries only the jobs that SQS lists as failed, and rounds delays up to seconds', async () => {
  faults = [() => [200, { Successful: [], Failed: [{ Id: '1', Code: 'InternalError', SenderFault: false }] }]];
  await jobs.schedule([1, 899_001].map((delayMs) => ({ job: { kind: 'late' }, delayMs })));
  expect(requests.map(({ Entries }) => Entries.map(({ DelaySeconds }) => DelaySeconds))).toEqual([[1, 900], [900]]);
});

test('a job that always schedules itself is dropped at MAX_CHAIN_DEPTH', async () => {
  let bodies = [JSON.stringify({ format: 1, hops: MAX_CHAIN_DEPTH - 3, job: { kind: 'loop' } })];
  let runCount = 0;
  for (; bodies.length > 0; bodies = await receiveBodies()) {
    await runQueuedJob(bodies[0], (job) => {
      runCount++;
      return jobs.schedule([{ job, delayMs: 0 }]);
    });
  }
  expect(runCount).toBe(3);
});
