import { randomBytes } from 'node:crypto';
import { create, toJson } from '@bufbuild/protobuf';
import { expect, test } from 'vitest';
import { writeJson } from '../../../lib/api/transport/json-writer.ts';
import { PullResponseSchema } from '../../../lib/gen/google/pubsub/v1/pubsub_pb.ts';

test("writeJson equals the library's JSON for small and large data, and leaves the message unchanged", () => {
  const receivedMessages = [0, 5, 65_535, 65_536, 98_304, 98_305, 1, 200_000].map((byteCount) => ({
    ackId: `${byteCount}`,
    message: { data: randomBytes(byteCount), attributes: { name: 'é"😀' }, publishTime: { seconds: 1n } },
  }));
  const response = create(PullResponseSchema, { receivedMessages });
  const expected = JSON.stringify(toJson(PullResponseSchema, response));
  expect(writeJson(PullResponseSchema, response, {}).toString()).toBe(expected);
  expect(JSON.stringify(toJson(PullResponseSchema, response))).toBe(expected);
});
