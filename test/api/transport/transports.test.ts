import { once } from 'node:events';
import { connect } from 'node:http2';
import { gzipSync } from 'node:zlib';
import { create, fromBinary, toBinary } from '@bufbuild/protobuf';
import { Code, createClient } from '@connectrpc/connect';
import { compressionGzip, createConnectTransport } from '@connectrpc/connect-node';
import { status } from '@grpc/grpc-js';
import * as fc from 'fast-check';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { defineStreamingMethod, defineUnaryMethod } from '../../../lib/api/transport/method.ts';
import { bufferPool } from '../../../lib/common/buffer-pool.ts';
import { invalidArgument, notFound } from '../../../lib/common/errors.ts';
import { Publisher, Subscriber } from '../../../lib/gen/google/pubsub/v1/pubsub_pb.ts';
import { BadRequestSchema, ErrorInfoSchema } from '../../../lib/gen/google/rpc/error_details_pb.ts';
import { StatusSchema } from '../../../lib/gen/google/rpc/status_pb.ts';
import { listen } from '../../../lib/hosts/local/listener.ts';
import { createRequestHandlers } from '../../../lib/hosts/local/request-handlers.ts';
import { createGrpcClient, createRecordingTelemetry } from './support.ts';

const { publish, getTopic, createTopic, deleteTopic } = Publisher.method;
const { pull, streamingPull } = Subscriber.method;
const telemetry = createRecordingTelemetry();
let handle;
let handleStream;
let listener;
let grpc;

function encodeFrame(bytes, compressed = 0) {
  const prefix = Buffer.from([compressed, 0, 0, 0, 0]);
  prefix.writeUInt32BE(bytes.length, 1);
  return Buffer.concat([prefix, bytes]);
}

async function callRawGrpc(body, headers = {}, writeMethod = 'end') {
  const session = connect(`http://127.0.0.1:${listener.port}`, { maxSessionMemory: 100 });
  const path = '/google.pubsub.v1.Publisher/Publish';
  const stream = session.request({ ':method': 'POST', ':path': path, 'content-type': 'application/grpc', ...headers });
  stream[writeMethod](body);
  const [response] = await once(stream, 'response');
  session.destroy();
  return `${status[response['grpc-status']]} ${response['grpc-message']}`;
}

function decodeStatusDetails(error) {
  return fromBinary(StatusSchema, error.metadata.get('grpc-status-details-bin')[0]);
}

const respondWithSizes = async ({ messages }) => ({ messageIds: messages.map(({ data }) => String(data.length)) });

beforeAll(async () => {
  const methods = [
    ...[publish, getTopic, pull].map((method) =>
      defineUnaryMethod(method, (request, context) => handle(request, context)),
    ),
    defineUnaryMethod(createTopic, async (bytes) => bytes, { decode: (bytes) => bytes, encode: (bytes) => bytes }),
    defineStreamingMethod(streamingPull, (...args) => handleStream(...args)),
  ];
  const web = createRequestHandlers(methods, {
    telemetry,
    guard: () => undefined,
    servePage: async () => undefined,
  });
  listener = await listen({ host: '127.0.0.1', port: 0, ...web });
  grpc = createGrpcClient(listener.port);
});

afterAll(async () => {
  grpc.close();
  await listener.close(Promise.resolve());
  expect(telemetry.errors).toEqual([]);
});

describe('unary gRPC', () => {
  test('a request and a response of 10 MB arrive intact', async () => {
    const data = new Uint8Array(9_999_000).fill(7);
    handle = respondWithSizes;
    expect((await grpc.call(publish, { messages: [{ data }] })).messageIds).toEqual(['9999000']);
    handle = async () => ({ receivedMessages: [{ message: { data } }] });
    const responses = await Promise.all([1, 2, 3].map(() => grpc.call(pull, {})));
    for (const { receivedMessages } of responses) {
      expect(Buffer.compare(receivedMessages[0].message.data, data)).toBe(0);
    }
  });

  test('1,500 concurrent gzip calls succeed on one connection with keepalive pings', async () => {
    const channel = { 'grpc.default_compression_algorithm': 2, 'grpc.keepalive_time_ms': 5 };
    const client = createGrpcClient(listener.port, { channel });
    handle = respondWithSizes;
    const request = { messages: [{ data: new Uint8Array(100) }] };
    const responses = await Promise.all(Array.from({ length: 1500 }, () => client.call(publish, request)));
    expect(new Set(responses.flatMap(({ messageIds }) => messageIds))).toEqual(new Set(['100']));
    client.close();
  });

  test('the handler receives the metadata and deadline, and its signal aborts at the deadline', async () => {
    let context;
    handle = (_, handlerContext) => {
      context = handlerContext;
      return once(handlerContext.signal, 'abort').then(() => ({}));
    };
    const sentAtMs = Date.now();
    await callRawGrpc(encodeFrame(Buffer.alloc(0)), { 'idempotency-key': 'k', 'grpc-timeout': '50m' });
    expect(context.signal.aborted).toBe(true);
    expect(context.getHeader('idempotency-key')).toBe('k');
    expect(context.deadlineMs).toBeGreaterThanOrEqual(sentAtMs + 50);
  });

  test("an error's message and details reach the client", async () => {
    handle = () =>
      Promise.reject(invalidArgument('100% naïve\n\ud800', { info: { reason: 'R', metadata: { a: 'b' } } }));
    const error = await grpc.call(publish, {}).catch((failure) => failure);
    expect(error).toMatchObject({ code: status.INVALID_ARGUMENT, details: '100% naïve\n\ufffd' });
    const { message, details } = decodeStatusDetails(error);
    expect(message).toBe(error.details);
    expect(fromBinary(ErrorInfoSchema, details[0].value)).toMatchObject({ reason: 'R', metadata: { a: 'b' } });
  });

  test('a long list of violations is truncated to fit in 8 KiB of trailers', async () => {
    const violations = Array.from({ length: 1000 }, (_, index) => ({
      field: `messages[${index}]`,
      description: 'invalid',
    }));
    handle = () => Promise.reject(invalidArgument('é'.repeat(9000), { violations }));
    const error = await grpc.call(publish, {}).catch((failure) => failure);
    const bytes = error.metadata.get('grpc-status-details-bin')[0];
    expect(encodeURI(error.details).length + bytes.toString('base64').length).toBeLessThan(8000);
    expect(fromBinary(BadRequestSchema, decodeStatusDetails(error).details[0].value).fieldViolations[0].field).toBe(
      'messages[0]',
    );
  });

  test('an ErrorInfo that is too large for a trailer is omitted, not truncated', async () => {
    const ids = Array.from({ length: 3000 }, (_, index) => [`ack-${index}`, 'PERMANENT_FAILURE_INVALID_ACK_ID']);
    handle = () => Promise.reject(invalidArgument('No.', { info: { reason: 'R', metadata: Object.fromEntries(ids) } }));
    const error = await grpc.call(publish, {}).catch((failure) => failure);
    expect([error.code, error.metadata.get('grpc-status-details-bin')]).toEqual([status.INVALID_ARGUMENT, []]);
  });

  test('an unknown method is UNIMPLEMENTED', async () => {
    await expect(grpc.call(deleteTopic, {})).rejects.toMatchObject({ code: status.UNIMPLEMENTED });
  });

  const gzip = { 'grpc-encoding': 'gzip' };
  test.each([
    ['an oversized message', encodeFrame(Buffer.alloc(11 << 20)), {}, 'exceeds the limit: 10485760 bytes'],
    [
      'a gzip bomb',
      encodeFrame(Buffer.concat(Array(999).fill(gzipSync(Buffer.alloc(4 << 20)))), 1),
      gzip,
      'exceeds the limit',
    ],
    ['invalid gzip', encodeFrame(Buffer.from('plain'), 1), gzip, 'not valid gzip'],
    ['compression with no encoding', encodeFrame(Buffer.from('x'), 1), {}, 'grpc-encoding'],
    ['millions of empty messages', encodeFrame(Buffer.alloc(8 << 20, '1200', 'hex')), {}, 'more than 250000 values'],
    [
      'bytes that are not protobuf',
      encodeFrame(Buffer.from([0x12, 0x7f])),
      {},
      'not a valid google.pubsub.v1.PublishRequest',
    ],
    ['half a message', encodeFrame(Buffer.alloc(9)).subarray(0, 8), {}, 'middle of a message, after 3 of 9 bytes'],
    ['no message', Buffer.alloc(0), {}, 'got none'],
    ['two messages', Buffer.alloc(10), {}, 'got a second'],
    ['an invalid grpc-timeout', encodeFrame(Buffer.alloc(0)), { 'grpc-timeout': 'soon' }, 'grpc-timeout .* not "soon"'],
  ])('a request with %s fails with INVALID_ARGUMENT and the cause', async (_, body, headers, expected) => {
    expect(await callRawGrpc(body, headers)).toMatch(new RegExp(`^INVALID_ARGUMENT .*${expected}`));
  });

  test.each([
    ['the end of the request', [[0, 9]], '0'],
    [
      'the rest of its message',
      [
        [0, 3],
        [3, 7],
        [7, 9],
      ],
      '0',
    ],
    [
      'a second message',
      [
        [0, 9],
        [0, 9],
      ],
      '3',
    ],
  ])('a call waits for %s in a later packet', async (_, byteRanges, expectedStatus) => {
    handle = respondWithSizes;
    const frame = encodeFrame(Buffer.from([0x0a, 2, 0x61, 0x62]));
    const session = connect(`http://127.0.0.1:${listener.port}`);
    const path = '/google.pubsub.v1.Publisher/Publish';
    const stream = session.request({ ':method': 'POST', ':path': path, 'content-type': 'application/grpc' });
    const grpcStatus = new Promise((resolve) => {
      const resolveStatus = (headers) => 'grpc-status' in headers && resolve(headers['grpc-status']);
      stream.on('response', resolveStatus).on('trailers', resolveStatus).resume();
    });
    for (const [start, end] of byteRanges) {
      await new Promise((resolve) => stream.write(frame.subarray(start, end), resolve));
      await new Promise((resolve) => session.ping(resolve));
    }
    stream.end();
    expect(await grpcStatus).toBe(expectedStatus);
    session.destroy();
  });
});

describe('streaming gRPC', () => {
  test("responses are sent in order, and the call ends with the handler's error", async () => {
    handleStream = async (requests, send) => {
      for await (const { clientId } of requests) await send({ receivedMessages: [{ ackId: clientId }] });
      throw notFound('projects/p/subscriptions/gone');
    };
    const stream = grpc.open(streamingPull);
    const sent = Array.from({ length: 200 }, (_, index) => String(index));
    const received = [];
    stream.on('data', ({ receivedMessages }) => received.push(receivedMessages[0].ackId));
    for (const clientId of sent) stream.write({ clientId });
    stream.end();
    expect(await stream.status).toMatchObject({ code: status.NOT_FOUND });
    expect(received).toEqual(sent);
  });

  test('frames decode to the same requests however the bytes are split into chunks', async () => {
    const session = connect(`http://127.0.0.1:${listener.port}`);
    const property = fc.asyncProperty(fc.array(fc.string()), fc.iterator(fc.nat(20)), async (ids, chunkSizes) => {
      const received = [];
      handleStream = async (requests) => {
        for await (const { clientId } of requests) received.push(clientId);
      };
      const encode = (clientId) => toBinary(streamingPull.input, create(streamingPull.input, { clientId }));
      const bytes = Buffer.concat(ids.map((id) => encodeFrame(encode(id))));
      const path = '/google.pubsub.v1.Subscriber/StreamingPull';
      const stream = session.request({ ':method': 'POST', ':path': path, 'content-type': 'application/grpc' });
      for (let start = 0, end = 0; start < bytes.length; start = end) {
        end += chunkSizes.next().value ?? 3;
        await new Promise((resolve) => stream.write(bytes.subarray(start, end), resolve));
      }
      const [response] = await once(stream.end().resume(), 'response');
      expect([received, response['grpc-status']]).toEqual([ids, '0']);
    });
    await fc.assert(property, { seed: 4, numRuns: 100 });
    session.destroy();
  });

  test('send waits while the client does not read, and rejects when the client cancels', async () => {
    let sent = 0;
    const failure = new Promise((resolve) => {
      handleStream = async (_, send) => {
        const response = { receivedMessages: [{ message: { data: new Uint8Array(1 << 20) } }] };
        try {
          for (; ; sent++) await send(response);
        } catch (error) {
          resolve(error);
        }
      };
    });
    const stream = grpc.open(streamingPull);
    stream.write({});
    await once(stream, 'readable');
    await new Promise((resolve) => setTimeout(resolve, 300));
    stream.cancel();
    expect(await failure).toMatchObject({ status: 'CANCELLED' });
    expect(sent).toBeLessThan(40);
  });

  test('responses in pooled buffers arrive intact while other clients stall and cancel', async () => {
    const createData = (reader, index) => Buffer.alloc(300_000, `${reader}:${index} `);
    const sendMany = async (_, send, context) => {
      for (let index = 0; index < 30; index++) {
        const receivedMessages = [{ message: { data: createData(context.getHeader('reader'), index) } }];
        const bytes = toBinary(streamingPull.output, create(streamingPull.output, { receivedMessages }));
        await send(bufferPool.acquire(bytes.length).fill(bytes));
      }
    };
    const methods = [defineStreamingMethod(streamingPull, sendMany, { encode: (bytes) => bytes })];
    const web = createRequestHandlers(methods, {
      telemetry,
      guard: () => undefined,
      servePage: async () => undefined,
    });
    const server = await listen({ host: '127.0.0.1', port: 0, ...web });
    const client = createGrpcClient(server.port);
    const read = async (expectedCount, reader) => {
      const stream = client.open(streamingPull, { reader: `${reader}` });
      stream.write({});
      let intactCount = 0;
      for await (const { receivedMessages } of stream) {
        expect(createData(reader, intactCount).equals(receivedMessages[0].message.data)).toBe(true);
        if (intactCount === 0) await new Promise((resolve) => setTimeout(resolve, 30 * reader));
        if (++intactCount === expectedCount) break;
      }
      stream.cancel();
      return intactCount;
    };
    const expectedCounts = [30, 1, 30, 2, 5, 30, 11];
    expect(await Promise.all(expectedCounts.map(read))).toEqual(expectedCounts);
    client.close();
    await server.close(Promise.resolve());
  });

  test('at the deadline the request iterator ends and the signal aborts', async () => {
    const aborted = new Promise((resolve) => {
      handleStream = async (requests, _, context) => {
        for await (const _request of requests);
        resolve(context.signal.aborted);
      };
    });
    // A raw call has no client-side deadline timer, which would race with the server's and could half-close first.
    const headers = { ':path': '/google.pubsub.v1.Subscriber/StreamingPull', 'grpc-timeout': '50m' };
    expect(await callRawGrpc(encodeFrame(Buffer.alloc(0)), headers, 'write')).toMatch(/^DEADLINE_EXCEEDED /);
    expect(await aborted).toBe(true);
  });
});

describe.each([
  ['1.1', true],
  ['1.1', false],
  ['2', true],
])("Connect's own client over HTTP/%s, binary: %s", (httpVersion, useBinaryFormat) => {
  const createPublisher = () => {
    const options = { httpVersion, useBinaryFormat, sendCompression: compressionGzip };
    return createClient(
      Publisher,
      createConnectTransport({ baseUrl: `http://127.0.0.1:${listener.port}`, ...options }),
    );
  };

  test('the client receives responses, including from a method with a custom codec', async () => {
    handle = respondWithSizes;
    expect((await createPublisher().publish({ messages: [{ data: new Uint8Array(5000) }] })).messageIds).toEqual([
      '5000',
    ]);
    expect(await createPublisher().createTopic({ name: 'n', labels: { a: 'b' } })).toMatchObject({
      name: 'n',
      labels: { a: 'b' },
    });
  });

  test("the client receives an error's code and details", async () => {
    handle = () => Promise.reject(invalidArgument('No.', { info: { reason: 'WHY' } }));
    const error = await createPublisher()
      .getTopic({})
      .catch((failure) => failure);
    expect(error).toMatchObject({ code: Code.InvalidArgument, rawMessage: 'No.' });
    expect(error.findDetails(ErrorInfoSchema)[0].reason).toBe('WHY');
    await expect(createPublisher().deleteTopic({})).rejects.toMatchObject({ code: Code.Unimplemented });
  });
});

describe('HTTP/1.1', () => {
  test('an oversized upload gets a response that names the size limit', async () => {
    const url = `http://127.0.0.1:${listener.port}/v1/projects/p/topics/t:publish`;
    const response = await fetch(url, { method: 'POST', body: Buffer.alloc(20 << 20, ' ') });
    expect((await response.json()).error.message).toBe('Request payload size exceeds the limit: 16777216 bytes.');
  });

  test("a client that disconnects aborts the handler's signal", async () => {
    const abortController = new AbortController();
    const aborted = new Promise((resolve) => {
      handle = (_, context) => {
        abortController.abort();
        return once(context.signal, 'abort').then(() => resolve(true) ?? {});
      };
    });
    const url = `http://127.0.0.1:${listener.port}/v1/projects/p/subscriptions/s:pull`;
    await expect(fetch(url, { method: 'POST', signal: abortController.signal })).rejects.toThrow();
    expect(await aborted).toBe(true);
  });
});
