import { beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { applyConfig } from '../../lib/cli/commands/apply.ts';
import { readConfig } from '../../lib/cli/resources/config.ts';
import { MAX_BATCH_CHANGES } from '../../lib/cli/resources/validation-batches.ts';
import { createClient } from '../../lib/client/client.ts';
import { spawnServer } from '../support/server.ts';
import { toSubscriptionName, toTopicName, useServer, useTempDirectory } from './harness.ts';

const directory = useTempDirectory();
const fixture = useServer();

const readYaml = (yaml: string) => readConfig(directory.write('backspool.yaml', yaml), { project: 'default' });
const applyYaml = async (yaml: string, dryRun = false) =>
  (await applyConfig(fixture.client, readYaml(yaml), dryRun)).map(({ action, fields }) =>
    [action, ...fields].join(' '),
  );

directory.write('order.avsc', '\ufeff{"type":"record","name":"Order",\r\n"fields":[{"name":"id","type":"long"}]}\r\n');
const SHOP_YAML = `
schemas:
  order: {definition-file: order.avsc}
topics:
  orders: {schema: order, message-encoding: json, quarantine-topic: dead, labels: {team: 007}}
  dead:
subscriptions:
  billing:
    topic: orders
    deadLetterTopic: dead
    min-retry-delay: 20s
    expiration-period: never
    breaker: yes
`;

test('apply creates the declared resources, is idempotent, and updates only the edited keys', async () => {
  expect(await applyYaml(SHOP_YAML, true)).toEqual(['create', 'create', 'create', 'create']);
  expect(await applyYaml(SHOP_YAML)).toEqual(['create', 'create', 'create', 'create']);
  expect(await applyYaml(SHOP_YAML, true)).toEqual(['none', 'none', 'none', 'none']);
  const { publisher, subscriber, backspool } = fixture.client;
  expect((await publisher.getTopic({ topic: toTopicName('orders') })).labels).toEqual({ team: '007' });
  expect((await backspool.getTopicSettings({ name: toTopicName('orders') })).quarantineTopic).toBe(toTopicName('dead'));

  const edited = SHOP_YAML.replace('min-retry-delay: 20s', 'max-retry-delay: 1m').replace(
    'breaker: yes',
    'breaker: null',
  );
  expect(await applyYaml(edited)).toEqual(['none', 'none', 'none', 'update retryPolicy breaker']);
  expect(await subscriber.getSubscription({ subscription: toSubscriptionName('billing') })).toMatchObject({
    retryPolicy: { minimumBackoff: { seconds: 20n }, maximumBackoff: { seconds: 60n } },
    deadLetterPolicy: { deadLetterTopic: toTopicName('dead'), maxDeliveryAttempts: 5 },
  });
});

test('apply changes nothing if the file changes an immutable field of a subscription', async () => {
  await applyYaml('topics: [one]\nsubscriptions: [{name: reader, topic: one}]');
  await expect(applyYaml('topics: [one, two]\nsubscriptions: {reader: {topic: two}}')).rejects.toThrow('another topic');
  await expect(fixture.client.publisher.getTopic({ topic: toTopicName('two') })).rejects.toThrow('not found');
});

test.each([
  ['topics:\n  orders: {retension: 7d}', 'topics: orders: "retension" is not a valid key'],
  ['topics:\n  orders: {retention: soon}', 'topics: orders: retention: "soon" is not a duration'],
  ['subscriptions:\n  billing:', 'subscriptions: billing: topic: this key is required'],
  ['topics:\n  orders: {}\n  orders: {}', 'must be unique at line 3'],
  ['topics:\n  orders:\n    retention:', 'retention: the value is empty'],
  ['topic: orders', '"topic" is not a valid key'],
  ['# nothing', 'declares no'],
])('readConfig rejects %j with an error that names the cause', (yaml, message) => {
  expect(() => readYaml(yaml)).toThrow(message);
});

test('serve --config applies the file before it reports that it is listening', async () => {
  const server = await spawnServer({
    dataDir: `${directory.path}/data`,
    args: ['--config', directory.write('shop.yaml', SHOP_YAML)],
  });
  try {
    const { subscriptions } = await createClient({ endpoint: server.url }).subscriber.listSubscriptions({
      project: 'projects/default',
    });
    expect(subscriptions.map(({ name }) => name)).toEqual([toSubscriptionName('billing')]);
    expect(server.output()).toContain(`PUBSUB_EMULATOR_HOST=127.0.0.1:${server.port}`);
  } finally {
    await server.close();
  }
  expect(server.child.exitCode).toBe(0);
});

describe.each([
  ['embedded', fixture],
  ['aws', useServer({ backend: 'aws' })],
])('on %s storage', (_, server) => {
  const applyToServer = (yaml: string, dryRun = false) => applyConfig(server.client, readYaml(yaml), dryRun);
  beforeAll(() => applyToServer('topics: [existing]\nsubscriptions: {old: {topic: existing, max-retry-delay: 20s}}'));

  test.each([
    ['subscriptions: {bad: {topic: new, message-filter: attributes.a == "b"}}', 'subscriptions/bad: '],
    ['subscriptions: {bad: {topic: existing, dead-letter-topic: absent}}', 'resource=absent'],
    ['subscriptions: {bad: {topic: new, auto-redrive-interval: 1s}}', 'auto_redrive.interval'],
    ['subscriptions: {old: {topic: existing, min-retry-delay: 30s}}', 'subscriptions/old: '],
    ['schemas: {bad: {type: avro, definition: "{}"}}', 'schemas/bad: '],
  ])('apply and its dry run reject %j, and create nothing', async (yaml, message) => {
    for (const dryRun of [true, false]) {
      await expect(applyToServer(`topics: [new]\n${yaml}`, dryRun)).rejects.toThrow(message);
    }
    await expect(server.client.publisher.getTopic({ topic: toTopicName('new') })).rejects.toThrow('not found');
  });

  test('apply creates and updates many subscriptions of one topic concurrently, and reports them in order', async () => {
    const ids = Array.from({ length: 20 }, (_, index) => `reader-${index}`);
    const formatYaml = (properties) => `subscriptions: {${ids.map((id) => `${id}: {topic: shared, ${properties}}`)}}`;
    const created = await applyToServer(`topics: [shared]\n${formatYaml('ack-deadline: 20')}`);
    expect(created.map(({ name }) => name)).toEqual([toTopicName('shared'), ...ids.map(toSubscriptionName)]);
    const updated = await applyToServer(formatYaml('ack-deadline: 30'));
    expect(updated.map(({ fields }) => fields)).toEqual(ids.map(() => ['ackDeadlineSeconds']));
    await expect(applyToServer(formatYaml('dead-letter-topic: absent'))).rejects.toThrow('subscriptions/reader-0: ');
  });

  test('a dry run of a valid file leaves the existing resources unchanged', async () => {
    const yaml =
      'subscriptions: {old: {topic: existing, ack-deadline: 60}, second: {topic: existing}, third: {topic: existing}}';
    await applyToServer(yaml, true);
    const { subscriptions } = await server.client.publisher.listTopicSubscriptions({ topic: toTopicName('existing') });
    expect(subscriptions).toEqual([toSubscriptionName('old')]);
    expect((await applyToServer(yaml)).map(({ action }) => action)).toEqual(['update', 'create', 'create']);
  });
});

test('apply and the flags of gcloud set and clear an export, and apply is idempotent', async () => {
  const yaml = `
topics: [clicks]
subscriptions:
  lake:
    topic: clicks
    cloud-storage-bucket: lake
    cloud-storage-output-format: parquet
    cloud-storage-file-prefix: clicks/
    cloud-storage-max-bytes: 10MB
`;
  expect(await applyYaml(yaml)).toEqual(['create', 'create']);
  expect(await applyYaml(yaml, true)).toEqual(['none', 'none']);
  const name = toSubscriptionName('lake');
  async function readExport() {
    const { cloudStorageConfig } = await fixture.client.subscriber.getSubscription({ subscription: name });
    const { exportFormat } = await fixture.client.backspool.getSubscriptionSettings({ name });
    return { ...cloudStorageConfig, exportFormat };
  }
  const updateWithCli = async (...flags) =>
    expect(await fixture.runCli(['subscriptions', 'update', 'lake', ...flags])).toMatchObject({ code: 0 });
  expect(await readExport()).toMatchObject({ filenamePrefix: 'clicks/', maxBytes: 10_000_000n, exportFormat: 1 });

  await updateWithCli(
    '--cloud-storage-output-format=avro',
    '--cloud-storage-write-metadata',
    '--cloud-storage-max-duration=2m',
  );
  expect(await readExport()).toMatchObject({
    outputFormat: { case: 'avroConfig', value: { writeMetadata: true } },
    maxDuration: { seconds: 120n },
    exportFormat: 0,
  });
  await updateWithCli('--clear-cloud-storage-config');
  expect(await readExport()).toEqual({ exportFormat: 0 });
});

test('a large file is validated in batches that repeat the changes on which they depend', async () => {
  const spy = vi.spyOn(fixture.client.changes, 'validateChanges');
  onTestFinished(() => spy.mockRestore());
  const formatYaml = (interval: string) => `
schemas: {wide: {type: avro, definition: '"string"'}}
topics:
  wide-source: {schema: wide, message-encoding: json, quarantine-topic: wide-quarantine}
  wide-quarantine: {}
  wide-dead: {}
${Array.from({ length: MAX_BATCH_CHANGES }, (_, index) => `  wide-${index}: {}`).join('\n')}
subscriptions:
  wide-reader: {topic: wide-source, dead-letter-topic: wide-dead, auto-redrive-max-rounds: 3, auto-redrive-interval: ${interval}}`;
  expect(await applyYaml(formatYaml('1h'), true)).toHaveLength(MAX_BATCH_CHANGES + 5);
  // The second batch has 7 changes, and repeats the creation of the schema and of three topics.
  expect(spy.mock.calls.map(([{ changes }]) => changes.length)).toEqual([MAX_BATCH_CHANGES, 11]);
  await expect(applyYaml(formatYaml('1s'))).rejects.toThrow(/subscriptions\/wide-reader: .*auto_redrive.interval/);
  await expect(fixture.client.publisher.getTopic({ topic: toTopicName('wide-0') })).rejects.toThrow('not found');
});
