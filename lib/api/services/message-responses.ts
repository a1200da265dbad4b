import { create, toBinary } from '@bufbuild/protobuf';
import type { Delivery, LogMessage, SubscriptionMetadata } from '../../broker/broker.ts';
import type { BrowsePage } from '../../broker/replay/browse.ts';
import { getMessageData } from '../../common/message/wire.ts';
import { ListMessagesResponseSchema } from '../../gen/backspool/v1/backspool_pb.ts';
import type { CallContext } from '../transport/method.ts';
import { toScanProgress } from './selection.ts';
import { getBytesTag, getFieldSize, getVarintSize, getVarintTag, WireWriter } from './wire.ts';

/** gRPC's default receive limit, which Google's Python client keeps when PUBSUB_EMULATOR_HOST is set. */
const CLIENT_LIMIT_BYTES = 4 * 1024 * 1024;
/** Reserved for a response's fields other than messages, such as a page token. */
const RESERVED_BYTES = 16 * 1024;

// The constant in each estimate covers the ack ID, message ID, publish time, delivery attempt and framing.
const estimateBinarySize = (message: Uint8Array): number => message.length + 160;
/**
 * Data is encoded as base64. Any other byte takes at most 7: `\u0000`, with the backslash escaped again in Lambda's
 * response envelope.
 */
function estimateJsonSize(message: Uint8Array): number {
  const dataBytes = getMessageData(message).length;
  return Math.ceil(dataBytes / 3) * 4 + (message.length - dataBytes) * 7 + 400;
}

/** Returns the size limit that both the host and the client accept for a response, and the per-message estimator. */
export function getResponseBudget(context: CallContext): {
  maxBytes: number;
  estimateEncodedSize: (message: Uint8Array) => number;
} {
  if (context.encoding === 'json') {
    return { maxBytes: context.maxResponseBytes - RESERVED_BYTES, estimateEncodedSize: estimateJsonSize };
  }
  return {
    maxBytes: Math.min(context.maxResponseBytes, CLIENT_LIMIT_BYTES) - RESERVED_BYTES,
    estimateEncodedSize: estimateBinarySize,
  };
}

/** Runs `read`, which loads one page of messages, under a reservation of the host's response memory, if it has one. */
export function readWithResponseMemory<Page>(context: CallContext, read: () => Promise<Page>): Promise<Page> {
  return context.withResponseMemory?.(getResponseBudget(context).maxBytes, read) ?? read();
}

/** Caches the last result of `encode`, because consecutive messages usually share a publish time and a lease. */
function memoizeLast<Input>(encode: (input: Input) => Uint8Array): (input: Input) => Uint8Array {
  let last: { input: Input; bytes: Uint8Array } | undefined;
  return (input) => {
    if (last?.input !== input) last = { input, bytes: encode(input) };
    return last.bytes;
  };
}

const encodeLatin1 = (text: string): Buffer => Buffer.from(text, 'latin1');
const encodeAckIdPrefix = memoizeLast(encodeLatin1);
const encodeMessageIdPrefix = memoizeLast(encodeLatin1);

const encodePublishTimeField = memoizeLast((publishTimeUs: number) => {
  const [seconds, nanos] = [Math.floor(publishTimeUs / 1e6), (publishTimeUs % 1e6) * 1000];
  const size = 2 + getVarintSize(seconds) + getVarintSize(nanos);
  const writer = new WireWriter(getFieldSize(size));
  writer.writeTagAndVarint(getBytesTag(4), size);
  writer.writeTagAndVarint(getVarintTag(1), seconds);
  writer.writeTagAndVarint(getVarintTag(2), nanos);
  return writer.finish();
});

function getMessageSize({ message, messageId, publishTimeUs }: LogMessage): number {
  return message.length + getFieldSize(messageId.length) + encodePublishTimeField(publishTimeUs).length;
}

/** Protobuf allows any field order, so the stored bytes are copied as is, followed by publish_time and then message_id. */
function writeMessageWithoutId(writer: WireWriter, { message, publishTimeUs }: LogMessage): void {
  writer.writeRaw(message);
  writer.writeRaw(encodePublishTimeField(publishTimeUs));
}

export interface DeliveryBatch {
  readonly subscription: SubscriptionMetadata;
  readonly deliveries: readonly Delivery[];
}

/** Encodes a PullResponse, or a StreamingPullResponse if `otherFields` holds that message's other fields, encoded. */
export function encodeDeliveries(
  { subscription, deliveries }: DeliveryBatch,
  otherFields: Uint8Array = new Uint8Array(0),
): Buffer {
  const includesAttempt = subscription.resource.deadLetterPolicy !== undefined;
  const getReceivedMessageSize = ({ ackId, attempt }: Delivery, messageSize: number): number =>
    getFieldSize(ackId.length) + getFieldSize(messageSize) + (includesAttempt ? 1 + getVarintSize(attempt) : 0);

  let size = otherFields.length;
  for (const delivery of deliveries) size += getFieldSize(getReceivedMessageSize(delivery, getMessageSize(delivery)));
  const writer = new WireWriter(size);
  for (const delivery of deliveries) {
    const { ackId, ackIdPrefix, messageId, messageIdPrefix, offset } = delivery;
    const messageSize = getMessageSize(delivery);
    writer.writeTagAndVarint(getBytesTag(1), getReceivedMessageSize(delivery, messageSize));
    writer.writePrefixedInteger(getBytesTag(1), encodeAckIdPrefix(ackIdPrefix), offset, ackId.length);
    writer.writeTagAndVarint(getBytesTag(2), messageSize);
    writeMessageWithoutId(writer, delivery);
    writer.writePrefixedInteger(getBytesTag(3), encodeMessageIdPrefix(messageIdPrefix), offset, messageId.length);
    if (includesAttempt) writer.writeTagAndVarint(getVarintTag(3), delivery.attempt);
  }
  writer.writeRaw(otherFields);
  return writer.finish();
}

/** Encodes a ListMessagesResponse. */
export function encodeMessagePage({ messages, nextPageToken, progress, decoded }: BrowsePage): Buffer {
  const otherFields = toBinary(
    ListMessagesResponseSchema,
    create(ListMessagesResponseSchema, { nextPageToken, progress: toScanProgress(progress), decoded }),
  );
  const size = messages.reduce((sum, message) => sum + getFieldSize(getMessageSize(message)), otherFields.length);
  const writer = new WireWriter(size);
  for (const message of messages) {
    writer.writeTagAndVarint(getBytesTag(1), getMessageSize(message));
    writeMessageWithoutId(writer, message);
    writer.writeAscii(getBytesTag(3), message.messageId);
  }
  writer.writeRaw(otherFields);
  return writer.finish();
}
