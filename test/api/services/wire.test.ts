import { create, fromBinary, toBinary, toJsonString } from '@bufbuild/protobuf';
import * as fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { encodeDeliveries, getResponseBudget } from '../../../lib/api/services/message-responses.ts';
import { validateMessage } from '../../../lib/api/services/message-validation.ts';
import { timestampFromUs } from '../../../lib/api/services/times.ts';
import { PubsubMessageSchema, PullResponseSchema } from '../../../lib/gen/google/pubsub/v1/pubsub_pb.ts';

const encodeMessage = (fields) => toBinary(PubsubMessageSchema, create(PubsubMessageSchema, fields));
const decodeMessage = (bytes) => fromBinary(PubsubMessageSchema, bytes);
const validate = (bytes) => validateMessage(bytes, 10_000);
const text = fc.string({ unit: 'binary', maxLength: 20 });
const fields = fc.record({
  data: fc.uint8Array({ minLength: 1, maxLength: 300 }),
  attributes: fc.dictionary(
    text.map((key) => `k${key}`),
    text,
    { maxKeys: 4, noNullPrototype: true },
  ),
  orderingKey: text.map((key) => `k${key}`),
});
const propertyOptions = { seed: 1, numRuns: 300 };

describe('validateMessage', () => {
  test('a message in canonical form is returned without a copy', () => {
    fc.assert(
      fc.property(fields, (message) => {
        const bytes = encodeMessage(message);
        const result = validate(bytes);
        expect(result.message).toBe(bytes);
        expect(Buffer.from(result.orderingKey).toString()).toBe(message.orderingKey);
      }),
      propertyOptions,
    );
  });

  test('a message above maxBytes is rejected with that limit', () => {
    expect(validate(encodeMessage({ data: new Uint8Array(9997) })).message).toHaveLength(10_000);
    expect(validate(encodeMessage({ data: new Uint8Array(9998) })).reason).toContain('the maximum value is 10000');
  });

  test('message_id, publish_time and unknown fields are dropped', () => {
    const storedFields = { data: Uint8Array.of(1), attributes: { a: 'b' }, orderingKey: 'k' };
    const unknown = Uint8Array.of(0xa2, 0x06, 2, 7, 7);
    const sent = Buffer.concat([
      encodeMessage({ ...storedFields, messageId: '7', publishTime: timestampFromUs(1e15) }),
      unknown,
    ]);
    expect(validate(sent).message).toEqual(encodeMessage(storedFields));
  });

  test('if a scalar field occurs twice the last value applies, as in protobuf', () => {
    const sent = Buffer.concat([
      encodeMessage({ data: Uint8Array.of(1), orderingKey: 'a' }),
      encodeMessage({ orderingKey: 'b' }),
    ]);
    expect(decodeMessage(validate(sent).message).orderingKey).toBe('b');
    expect(validate(Uint8Array.of(0x0a, 1, 1, 0x0a, 0)).reason).toContain('is empty');
  });

  test('a padded length varint is re-encoded, even if it has high bits that some decoders drop', () => {
    const entry = [0x0a, 1, 0x61, 0x12, 0];
    for (const last of [0, 0x10]) {
      const result = validate(Uint8Array.of(0x12, 0x85, 0x80, 0x80, 0x80, last, ...entry));
      expect(result.message).toEqual(Uint8Array.of(0x12, 5, ...entry));
    }
  });

  test('an attribute may omit its empty value, but not its key', () => {
    expect(decodeMessage(validate(Uint8Array.of(0x12, 3, 0x0a, 1, 0x61)).message).attributes).toEqual({ a: '' });
    expect(validate(Uint8Array.of(0x12, 3, 0x12, 1, 0x61)).reason).toContain('must be non-empty');
  });

  test.each([
    ['attribute_key', [0x12, 5, 0x0a, 1, 0xff, 0x12, 0]],
    ['attribute_value', [0x12, 6, 0x0a, 1, 0x61, 0x12, 1, 0xc3]],
    ['ordering_key', [0x0a, 1, 1, 0x2a, 3, 0xed, 0xa0, 0x80]],
  ])('an %s that is not UTF-8 is rejected', (name, bytes) => {
    expect(validate(Uint8Array.from(bytes)).reason).toBe(`The ${name} is not valid UTF-8.`);
  });

  test('a mutated message that is accepted decodes to its data, attributes and ordering key only', () => {
    const mutations = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { minLength: 1, maxLength: 3 });
    let validCount = 0;
    fc.assert(
      fc.property(fields, mutations, (message, changes) => {
        const bytes = encodeMessage({ ...message, data: message.data.subarray(0, 2) });
        for (const [index, value] of changes) bytes[index % bytes.length] = value;
        const result = validate(bytes);
        if ('reason' in result) return;
        validCount++;
        const { data, attributes, orderingKey } = decodeMessage(bytes);
        expect(decodeMessage(result.message)).toEqual(create(PubsubMessageSchema, { data, attributes, orderingKey }));
      }),
      { ...propertyOptions, numRuns: 3000 },
    );
    expect(validCount).toBeGreaterThan(100);
  });
});

describe('encodeDeliveries', () => {
  const delivery = fc.record({
    fields,
    ackIdPrefix: fc.stringMatching(/^[\w.-]{1,43}$/),
    offset: fc.maxSafeNat(),
    messageIdPrefix: fc.stringMatching(/^\d{7}$/),
    publishTimeUs: fc.maxSafeNat(),
    attempt: fc.integer({ min: 1, max: 100_000 }),
  });

  test('generated code decodes the response to the deliveries, and its size is within the estimate', () => {
    fc.assert(
      fc.property(fc.array(delivery, { minLength: 1, maxLength: 5 }), fc.boolean(), (sent, hasPolicy) => {
        const deliveries = sent.map((delivery) => ({
          ...delivery,
          ackId: delivery.ackIdPrefix + delivery.offset,
          messageId: delivery.messageIdPrefix + String(delivery.offset).padStart(12, '0'),
          message: encodeMessage(delivery.fields),
        }));
        const subscription = { resource: { deadLetterPolicy: hasPolicy ? {} : undefined } };
        const bytes = new Uint8Array(encodeDeliveries({ subscription, deliveries }));
        const response = fromBinary(PullResponseSchema, bytes);
        const receivedMessages = deliveries.map(({ fields, ackId, messageId, publishTimeUs, attempt }) => ({
          ackId,
          message: { ...fields, messageId, publishTime: timestampFromUs(publishTimeUs) },
          deliveryAttempt: hasPolicy ? attempt : 0,
        }));
        expect(response).toEqual(create(PullResponseSchema, { receivedMessages }));

        const estimateSize = (encoding) =>
          deliveries.reduce(
            (sum, { message }) => sum + getResponseBudget({ encoding }).estimateEncodedSize(message),
            0,
          );
        expect(bytes.length).toBeLessThanOrEqual(estimateSize('binary'));
        const inLambdaEnvelope = JSON.stringify(toJsonString(PullResponseSchema, response));
        expect(Buffer.byteLength(inLambdaEnvelope)).toBeLessThanOrEqual(estimateSize('json'));
      }),
      propertyOptions,
    );
  });
});
