import { expect, test } from 'vitest';
import { createAttributeReader, encodeMessage, getMessageAttributes } from '../../lib/common/message/wire.ts';

test('an attribute reader decodes every message, and reuses the result for equal consecutive attributes', () => {
  const encode = (text: string, attributes = {}) => encodeMessage({ data: Buffer.from(text), attributes });
  const messages = [
    encode('no attributes'),
    encode('first', { a: '1', b: '2' }),
    encode('the same attributes', { a: '1', b: '2' }),
    encode('another value', { a: '1', b: '3' }),
    Buffer.concat([encode('', { a: '1' }), encode('data between attributes', { a: '2' })]),
    encode(''),
  ];
  const results = messages.map(createAttributeReader());
  expect(results).toEqual(messages.map(getMessageAttributes));
  expect(results[2]).toBe(results[1]);
});
