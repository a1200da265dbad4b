import type { BinaryReader } from '@bufbuild/protobuf/wire';
import type { Broker, TopicMetadata } from '../../broker/broker.ts';
import type { PublishBatch } from '../../broker/scheduling/requests.ts';
import { createFilteredIds, insertFilteredIds } from '../../broker/transforms/filtered-ids.ts';
import { hasStatus } from '../../common/errors.ts';
import { Publisher } from '../../gen/google/pubsub/v1/pubsub_pb.ts';
import { defineUnaryMethod, type Method } from '../transport/method.ts';
import {
  isInvalidMessage,
  isValidMessage,
  rejectBatch,
  type ValidatedBatch,
  validateBatch,
} from './batch-validation.ts';
import { MAX_MESSAGES, validateRange } from './field-validation.ts';
import { validateTopicName } from './names.ts';
import { getBytesTag, getFieldSize, readFields, skipValue, WireWriter } from './wire.ts';

/** Returns views of the messages in field `fieldNumber` of `request`, and passes other fields to `readOther`. */
export function sliceMessages(
  request: Uint8Array,
  fieldNumber: number,
  readOther: (tag: number, reader: BinaryReader) => boolean,
): Uint8Array[] {
  const messages: Uint8Array[] = [];
  const { buffer, byteOffset } = request;
  let messageCount = 0;
  readFields(request, (tag, reader) => {
    if (tag !== getBytesTag(fieldNumber)) return readOther(tag, reader);
    const start = skipValue(reader);
    // Messages beyond MAX_MESSAGES are only counted, so millions of empty messages allocate nothing.
    if (++messageCount <= MAX_MESSAGES) messages.push(new Uint8Array(buffer, byteOffset + start, reader.pos - start));
    return true;
  });
  validateRange('message_count', messageCount, [1, MAX_MESSAGES]);
  return messages;
}

function decodePublishRequest(bytes: Uint8Array): { topic: string; messages: Uint8Array[] } {
  let topic = '';
  const messages = sliceMessages(bytes, 2, (tag, reader) => {
    if (tag !== getBytesTag(1)) return false;
    topic = reader.string();
    return true;
  });
  return { topic, messages };
}

function encodePublishResponse(messageIds: readonly string[]): Uint8Array {
  const writer = new WireWriter(messageIds.reduce((size, id) => size + getFieldSize(id.length), 0));
  // V8 would flatten each concatenated id before it reads a character, which takes longer than joining them all.
  const text = messageIds.join('');
  let start = 0;
  for (const { length } of messageIds) {
    writer.writeAscii(getBytesTag(1), text, start, length);
    start += length;
  }
  return writer.finish();
}

/** Runs `write` with the cached metadata of the topic `name`, and again with the current one if that was stale. */
export async function writeToTopic<T>(
  broker: Broker,
  name: string,
  write: (topic: TopicMetadata) => Promise<T>,
): Promise<T> {
  const cachedTopic = await broker.topics.getCached(name);
  try {
    return await write(cachedTopic);
  } catch (error) {
    // Another worker may have deleted the topic, or re-created it.
    const currentTopic = hasStatus(error, 'NOT_FOUND', 'ABORTED') ? await broker.topics.get(name) : cachedTopic;
    if (currentTopic.uid === cachedTopic.uid) throw error;
    return write(currentTopic);
  }
}

/** Returns the messages to store. Rejects if any is invalid. */
function toPublishBatch(
  broker: Broker,
  topic: TopicMetadata,
  { orderingKey, results, dueTimesMs }: ValidatedBatch,
): PublishBatch | Promise<never> {
  if (results.every(isValidMessage))
    return { messages: results.map(({ message }) => message), orderingKey, dueTimesMs, filteredIds: undefined };
  if (results.some(isInvalidMessage)) return rejectBatch(broker, topic, results);
  const filteredIndexes = [...results.keys()].filter((index) => 'isFiltered' in (results[index] as object));
  return {
    messages: results.filter(isValidMessage).map((result) => result.message),
    orderingKey,
    dueTimesMs: dueTimesMs?.filter((_, index) => !filteredIndexes.includes(index)),
    filteredIds: createFilteredIds(broker.runtime.random, filteredIndexes),
  };
}

async function publishMessages(
  broker: Broker,
  topic: TopicMetadata,
  rawMessages: Uint8Array[],
  idempotencyKey: string | undefined,
): Promise<string[]> {
  const validateMessages = (): Promise<PublishBatch> =>
    validateBatch(broker, topic, rawMessages).then((validated) => toPublishBatch(broker, topic, validated));
  if (idempotencyKey !== undefined)
    return broker.streams.publishOnce(topic, idempotencyKey, rawMessages, validateMessages);
  const batch = await validateMessages();
  return insertFilteredIds(await storeBatch(broker, topic, batch), batch.filteredIds);
}

function storeBatch(broker: Broker, topic: TopicMetadata, batch: PublishBatch): Promise<string[]> {
  if (batch.messages.length === 0) return Promise.resolve([]);
  return batch.dueTimesMs
    ? broker.scheduled.publish(topic, batch)
    : broker.publish(topic, batch.messages, batch.orderingKey);
}

export function createPublishMethod(broker: Broker): Method {
  return defineUnaryMethod(
    Publisher.method.publish,
    async (request, context) =>
      writeToTopic(broker, validateTopicName(request.topic), (topic) =>
        publishMessages(broker, topic, request.messages, context.getHeader('idempotency-key')),
      ),
    { decode: decodePublishRequest, encode: encodePublishResponse },
  );
}
