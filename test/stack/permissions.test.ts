// Runs each handler while recording its SDK calls, and then evaluates each call against the function's synthesized IAM
// policy.

import { randomBytes } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { App, Stack } from 'aws-cdk-lib';
import { Template } from 'aws-cdk-lib/assertions';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { functionSpecs } from '../../infra/function-specs.ts';
import { Backspool } from '../../infra/index.ts';
import { API_KEY_PARTITION } from '../../lib/api/auth/api-keys.ts';
import { PUBLIC_KEY_PARTITION, SIGNING_KEY_PREFIX } from '../../lib/broker/push/options.ts';
import { encodeMessage } from '../../lib/common/message/wire.ts';
import { HOUR } from '../../lib/common/time.ts';
import { getLogBatchPrefix } from '../../lib/log/batch-objects.ts';
import { getLogMetadataKey } from '../../lib/log/log-metadata.ts';
import { startCloudFormation } from '../hosts/aws/cloudformation.ts';
import { startHttpServer, startInProcessStack } from '../hosts/aws/in-process-stack.ts';
import { createTestBroker } from '../support/broker.ts';

const functionNames = Object.keys(functionSpecs);
const callsByFunction = Object.fromEntries(functionNames.map((name) => [name, []]));

function getDynamoDbCalls(operation, body) {
  const { IndexName, Item, Key, RequestItems } = JSON.parse(body);
  const batch = RequestItems && Object.values(RequestItems).flat();
  const keys = batch?.map(({ DeleteRequest, PutRequest }) => DeleteRequest?.Key ?? PutRequest.Item) ?? [Item ?? Key];
  const resource = IndexName ? `Table/index/${IndexName}` : 'Table';
  return keys.map((key) => ({ action: `dynamodb:${operation}`, resource, leadingKey: key?.p.S }));
}

function getSqsCalls(operation, body) {
  const resource = JSON.parse(body).QueueUrl.endsWith('/push') ? 'PushQueue' : 'JobQueue';
  return [{ action: `sqs:${operation.replace('Batch', '')}`, resource }];
}

function getS3Calls(method, url, body) {
  const key = new URL(url, 'http://s3').pathname.split('/').slice(2).join('/');
  if (key) return [{ action: method === 'PUT' ? 's3:PutObject' : 's3:GetObject', resource: `Bucket/${key}` }];
  if (method === 'GET') return [{ action: 's3:ListBucket', resource: 'Bucket' }];
  const matches = [...String(body).matchAll(/<Key>(.*?)<\/Key>/g)];
  return matches.map(([, deletedKey]) => ({ action: 's3:DeleteObject', resource: `Bucket/${deletedKey}` }));
}

/** Records the IAM action and resource (`Table`, `Bucket/key`, `JobQueue`) of each operation in an SDK request. */
function recordAwsCall(functionName, { method, url, headers }, body) {
  const [service, operation] = headers['x-amz-target']?.split('.') ?? [];
  const calls = callsByFunction[functionName];
  if (service?.startsWith('DynamoDB')) calls.push(...getDynamoDbCalls(operation, body));
  else if (service) calls.push(...getSqsCalls(operation, body));
  else calls.push(...getS3Calls(method, url, body));
}

function synthesizePolicies() {
  const outdir = mkdtempSync(join(tmpdir(), 'backspool-synth-'));
  const stack = new Stack(new App({ outdir }), 'Stack');
  const backspool = new Backspool(stack, 'B');
  backspool.addTopic('declared');
  backspool.addKey('declared', { grants: [{ role: 'viewer' }] });
  const policies = Object.entries(Template.fromStack(stack).findResources('AWS::IAM::Policy'));
  rmSync(outdir, { recursive: true });
  const resolveIntrinsics = (value) =>
    value['Fn::Join']?.[1].map(resolveIntrinsics).join('') ??
    value['Fn::GetAtt']?.[0].replace(/^B(Background)?|[0-9A-F]{8}$/g, '') ??
    value;
  const getStatements = (name) =>
    policies
      .find(([id]) => id.toLowerCase().startsWith(`b${name}role`))[1]
      .Properties.PolicyDocument.Statement.map(({ Effect, Action, Resource, Condition }) => ({
        effect: Effect,
        actions: [Action].flat(),
        resources: [Resource].flat().map(resolveIntrinsics),
        excludedKeys: Condition?.['ForAllValues:StringNotLike']?.['dynamodb:LeadingKeys'] ?? [],
      }));
  return Object.fromEntries(functionNames.map((name) => [name, getStatements(name)]));
}

const policies = synthesizePolicies();

const matchesAny = (patterns, value = '') =>
  patterns.some((pattern) => (pattern.endsWith('*') ? value.startsWith(pattern.slice(0, -1)) : value === pattern));

function isAllowed(name, { action, resource, leadingKey }) {
  const matching = policies[name].filter(
    ({ actions, resources, excludedKeys }) =>
      actions.includes(action) && matchesAny(resources, resource) && !matchesAny(excludedKeys, leadingKey),
  );
  return matching.length > 0 && matching.every(({ effect }) => effect === 'Allow');
}

vi.spyOn(process.stdout, 'write').mockReturnValue(true);
// These limits trigger cursor pages, batch objects, tiering and entry deletion within a few seconds.
const config = {
  spillRanges: 2,
  pageRanges: 4,
  inlineDeltaBytes: 0,
  tierAfterMs: 0,
  tierAllAfterMs: 1000,
  gracePeriodMs: 2000,
  maintenanceIntervalMs: 1000,
  schedulerIntervalMs: 500,
};
const stack = await startInProcessStack({ config, onAwsCall: recordAwsCall });
afterAll(() => stack.close());

beforeAll(async () => {
  const { publisher, subscriber, backspool, streams, scheduling } = stack.client;
  const [topic, deadLetterTopic] = ['orders', 'dead'].map((id) => `projects/p/topics/${id}`);
  const deadLetters = 'projects/p/subscriptions/dead';
  const cloudFormation = await startCloudFormation(stack.handlers.declarations);
  const declaringStack = cloudFormation.createStack('Stack');
  const Topic = { kind: 'Topic', name: topic, resource: {}, settings: { retention: null }, deleteOnRemoval: true };
  await declaringStack.deploy({ Topic });
  await publisher.createTopic({ name: deadLetterTopic });
  await subscriber.createSubscription({ name: deadLetters, topic: deadLetterTopic });
  // The filter matches nothing, so the push function scans the log and sends no request.
  const pushConfig = { pushEndpoint: 'https://push.invalid/' };
  const Subscription = {
    ...Topic,
    kind: 'Subscription',
    name: 'projects/p/subscriptions/push',
    resource: { topic, filter: 'attributes:never', pushConfig },
    settings: { breaker: null },
  };
  const Destination = { kind: 'Destination', name: 'arn:aws:sqs:us-east-1:000000000000:q', deleteOnRemoval: true };
  await declaringStack.deploy({ Topic, Subscription, Destination });
  const attributes = { BackspoolDeliverAt: new Date(Date.now() + 3_600_000).toISOString() };
  const { messageIds } = await publisher.publish({ topic, messages: [{ data: Buffer.from('later'), attributes }] });
  await scheduling.cancelScheduled({ topic, messageIds });

  const createRestMethod =
    (verb) =>
    async ({ subscription, ...body }) => {
      const headers = { authorization: `Bearer ${stack.key}` };
      const response = await fetch(`${stack.endpoint}/v1/${subscription}:${verb}`, {
        method: 'POST',
        headers,
        body: JSON.stringify(body),
      });
      expect(response.status).toBe(200);
      return response.json();
    };
  const consumers = {
    rpc: {
      ...subscriber,
      nack: backspool.nack,
      seekTarget: { target: { case: 'time', value: {} } },
      oneHour: { seconds: 3600n },
    },
    rest: {
      pull: createRestMethod('pull'),
      nack: createRestMethod('nack'),
      seek: createRestMethod('seek'),
      seekTarget: { time: '1970-01-01T00:00:00Z' },
      oneHour: '3600s',
    },
  };
  for (const id of Object.keys(consumers)) {
    await subscriber.createSubscription({
      name: `projects/p/subscriptions/${id}`,
      topic,
      deadLetterPolicy: { deadLetterTopic },
    });
  }
  const messages = Array.from({ length: 40 }, () => ({ data: randomBytes(10_000) }));
  await publisher.publish({ topic, messages }, { headers: { 'Idempotency-Key': 'once' } });
  await streams.createWriteStream({ name: `${topic}/streams/stream` });
  await streams.append({ name: `${topic}/streams/stream`, messages: messages.slice(0, 1) });
  await streams.deleteWriteStream({ name: `${topic}/streams/stream` });

  for (const [id, { pull, nack, seek, seekTarget, oneHour }] of Object.entries(consumers)) {
    const subscription = `projects/p/subscriptions/${id}`;
    const ackIds = (await pull({ subscription, maxMessages: 40 })).receivedMessages.map(({ ackId }) => ackId);
    await nack({ subscription, ackIds: ackIds.filter((_, index) => index % 2 === 1), delay: oneHour });
    await nack({ subscription, ackIds: [ackIds[0]], deadLetter: true });
    await seek({ subscription, ...seekTarget });
  }
  await backspool.listTopicMessages({ parent: topic });
  await backspool.redrive({ subscription: deadLetters });
  const expectTieringComplete = async () => {
    expect(await stack.runBackgroundJobs()).toEqual([]);
    expect(callsByFunction.jobs.map(({ action }) => action)).toContain('s3:DeleteObject');
  };
  await vi.waitFor(expectTieringComplete, { timeout: 60_000, interval: 300 });
  await declaringStack.deploy({ Topic });
  await subscriber.deleteSubscription({ subscription: deadLetters });
  await publisher.deleteTopic({ topic: deadLetterTopic });
  cloudFormation.close();
  // gateway.test.ts covers Create, which also calls Secrets Manager.
  const responseServer = await startHttpServer((_, response) => response.end());
  const ResourceProperties = { Name: 'declared', SecretArn: 'arn' };
  await stack.handlers.keys({ RequestType: 'Delete', ResourceProperties, ResponseURL: responseServer.url });
  responseServer.close();
});

/** Exercises the branches that require clock skew, a crash or a very large record. */
beforeAll(async () => {
  const { publisher, subscriber } = stack.client;
  const { runtime } = stack;
  const clock = Object.assign(Object.create(runtime.clock), { now: () => Date.now() + HOUR });
  const skewedBroker = createTestBroker({ ...runtime, clock });
  const topic = 'projects/p/topics/skewed';
  const subscription = 'projects/p/subscriptions/skewed';
  await publisher.createTopic({ name: topic });
  await subscriber.createSubscription({ name: subscription, topic });

  // The tail is an hour ahead, so the first upload is too old for its entry and the writer uploads again.
  const { uid } = await skewedBroker.topics.getOrThrow(topic);
  await skewedBroker.log.append(uid, [encodeMessage({ data: randomBytes(10) })], '');
  await publisher.publish({ topic, messages: [{ data: randomBytes(10_000) }] });
  expect((await runtime.blobs.list(getLogBatchPrefix(uid))).items).toHaveLength(2);

  // An update replaces a record that has overflowed to an object, and deletes that object.
  const padding = randomBytes(runtime.items.maxValueBytes).toString('base64');
  await skewedBroker.subscriptions.updateMetadata(subscription, () => ({
    annotations: { redriveScope: [padding] },
    hasPrivateLog: true,
  }));
  await subscriber.updateSubscription({
    subscription: { name: subscription, ackDeadlineSeconds: 30 },
    updateMask: { paths: ['ack_deadline_seconds'] },
  });
  expect(callsByFunction.admin).toContainEqual({
    action: 's3:DeleteObject',
    resource: expect.stringMatching(/^Bucket.records/),
  });

  // Both logs have objects but no metadata record, as after a write that completes after a purge.
  const privateLog = (await skewedBroker.subscriptions.getOrThrow(subscription)).uid;
  await runtime.blobs.put(`${getLogBatchPrefix(privateLog)}orphan`, Buffer.from('orphan'));
  await skewedBroker.log.metadata.records.deleteAll(getLogMetadataKey(uid).pk);
  await subscriber.deleteSubscription({ subscription });
  await publisher.deleteTopic({ topic });
});

test.each(functionNames)('the policy of the %s function allows every AWS call that it made', (name) => {
  expect(callsByFunction[name].length).toBeGreaterThan(0);
  expect(callsByFunction[name].filter((call) => !isAllowed(name, call))).toEqual([]);
});

test("each function's policy denies the actions that only other functions need", () => {
  const getAllowedFunctions = (action, resource, leadingKey?) =>
    functionNames.filter((name) => isAllowed(name, { action, resource, leadingKey }));
  expect(getAllowedFunctions('dynamodb:Query', 'Table/index/due')).toEqual(['sweeper']);
  expect(getAllowedFunctions('dynamodb:GetItem', 'Table')).not.toContain('sweeper');
  expect(getAllowedFunctions('dynamodb:DeleteItem', 'Table')).toEqual(
    functionNames.filter((name) => name !== 'sweeper'),
  );
  expect(getAllowedFunctions('s3:DeleteObject', 'Bucket/segments/a')).toEqual(['jobs']);
  expect(getAllowedFunctions('s3:GetObject', `Bucket/${SIGNING_KEY_PREFIX}a`)).toEqual(['push']);
  expect(getAllowedFunctions('dynamodb:PutItem', 'Table', 'declared#claim#a')).toEqual(['declarations']);
  expect(getAllowedFunctions('dynamodb:PutItem', 'Table', API_KEY_PARTITION)).toEqual(['keys']);
  expect(getAllowedFunctions('dynamodb:PutItem', 'Table', PUBLIC_KEY_PARTITION)).toEqual(['push']);
});
