import { expect, onTestFinished, test, vi } from 'vitest';
import { startServerWithAuth } from './support.ts';

test('ValidateChanges authorizes each change as if the earlier ones had been made, and writes nothing', async () => {
  const server = await startServerWithAuth();
  onTestFinished(() => server.close());
  const editor = await server.createClientWithGrants(['roles/pubsub.editor', 'projects/test']);
  const validate = (...changes) => editor('POST', 'projects/test:validateChanges', { changes });
  const [topic, name] = ['projects/test/topics/dead', 'projects/test/subscriptions/dead'];
  const secretTopic = 'projects/other/topics/secret';
  await server.callAsAdmin('PUT', 'projects/test/topics/existing', {});
  await server.callAsAdmin('PUT', secretTopic, {});
  const { items, blobs, jobs } = server.broker.runtime;
  const writeSpies = [vi.spyOn(items, 'put'), vi.spyOn(blobs, 'put'), vi.spyOn(jobs, 'schedule')];

  const settings = { name, autoRedrive: { interval: '600s', maxRounds: 1 } };
  const response = await validate(
    { createTopic: { name: topic } },
    { createSubscription: { name, topic } },
    { updateSubscriptionSettings: { settings, updateMask: 'autoRedrive' } },
  );
  expect(response).toMatchObject({ status: 200, body: {} });
  for (const spy of writeSpies) expect(JSON.stringify(spy.mock.calls.map(([target]) => target))).not.toContain('dead');
  expect((await editor('GET', topic)).status).toBe(404);

  // The error is the same whether or not the other project's topic exists.
  const denial = await validate({ createTopic: { name: secretTopic } });
  expect(denial.status).toBe(403);
  expect((await validate({ createTopic: { name: `${secretTopic}-absent` } })).body).toEqual(denial.body);
  expect((await validate({ createSubscription: { name, topic: secretTopic } })).status).toBe(403);
});

test('ValidateChanges reads only metadata for the resources that it would create, and many of them by query', async () => {
  const server = await startServerWithAuth();
  onTestFinished(() => server.close());
  const { items } = server.broker.runtime;
  const readSpies = [vi.spyOn(items, 'get'), vi.spyOn(items, 'query')];
  const ids = Array.from({ length: 100 }, (_, index) => `new-${index}`);
  const changes = [
    ...ids.map((id) => ({ createTopic: { name: `projects/test/topics/${id}` } })),
    ...ids.map((id) => ({
      createSubscription: { name: `projects/test/subscriptions/${id}`, topic: `projects/test/topics/${id}` },
    })),
  ];
  expect(await server.callAsAdmin('POST', 'projects/test:validateChanges', { changes })).toEqual({});
  const keys = readSpies.flatMap((spy) => spy.mock.calls.map(([{ pk }]) => pk));
  expect(keys.filter((pk) => /^(topics|subscriptions)#/.test(pk))).toHaveLength(32);
  expect(keys.filter((pk) => /^(log|entries|pins|marks|cursor)#/.test(pk))).toEqual([]);
});
