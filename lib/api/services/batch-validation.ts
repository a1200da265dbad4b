import type { Broker, TopicMetadata } from '../../broker/broker.ts';
import { asBuffer } from '../../common/bytes.ts';
import { failedPrecondition, invalidArgument } from '../../common/errors.ts';
import { parseDueAtMs } from './due-times.ts';
import { MAX_MESSAGES, MAX_PUBLISH_BYTES, validateRange } from './field-validation.ts';
import { type FieldViolation, type NormalizedMessage, validateMessage } from './message-validation.ts';
import {
  applyTopicTransforms,
  type CheckedMessage,
  type FilteredMessage,
  type TransformViolation,
} from './topic-transforms.ts';

export interface ValidMessage {
  /** The encoded message, in the form in which it is appended to the log. */
  readonly message: Uint8Array;
}

export interface InvalidMessage extends FieldViolation, Partial<Pick<TransformViolation, 'transformFailure'>> {
  /** The PubsubMessage as it was sent, which may not be valid protobuf. */
  readonly raw: Uint8Array;
  /**
   * Google's ErrorInfo reason, such as INVALID_JSON_AVRO_MESSAGE. Defined only if the message is within Pub/Sub's
   * limits but violates the topic's schema.
   */
  readonly schemaErrorReason?: string;
}

export type MessageValidationResult = ValidMessage | InvalidMessage | FilteredMessage;

export interface ValidatedBatch {
  /** The ordering key of every message that is within Pub/Sub's limits, or '' if they have none. */
  readonly orderingKey: string;
  /** Set if the messages have different ordering keys: one for each of `results`. `orderingKey` is then ''. */
  readonly mixedKeys?: string[] | undefined;
  /** One result for each message, in request order. */
  readonly results: MessageValidationResult[];
  /** For each message, its due time if that is in the future. Undefined if no message has one. */
  readonly dueTimesMs: (number | undefined)[] | undefined;
}

export function isValidMessage(result: MessageValidationResult): result is ValidMessage {
  return 'message' in result;
}

export function isInvalidMessage(result: MessageValidationResult): result is InvalidMessage {
  return 'reason' in result;
}

/** Returns the ordering keys of the `messages` that are valid. Throws if they differ, unless `allowsMixedKeys`. */
function getOrderingKeys(
  messages: readonly (NormalizedMessage | FieldViolation)[],
  allowsMixedKeys: boolean,
): Pick<ValidatedBatch, 'orderingKey' | 'mixedKeys'> {
  const keys = messages.map((message) => ('reason' in message ? undefined : message.orderingKey));
  const firstKey = keys.find((key) => key !== undefined) ?? new Uint8Array();
  if (keys.every((key) => !key || key === firstKey || Buffer.compare(key, firstKey) === 0))
    return { orderingKey: firstKey.length === 0 ? '' : asBuffer(firstKey).toString() };
  if (allowsMixedKeys) return { orderingKey: '', mixedKeys: keys.map((key) => (key ? asBuffer(key).toString() : '')) };
  throw failedPrecondition(
    'In a single publish request, all messages must have no ordering key or they must all have the same ' +
      'ordering key. Send one request for each key.',
  );
}

/**
 * Transforms and validates `messages` for `topic`; Publish and Append both call it. It throws if the request as a whole is invalid
 * (message count, total size, mixed ordering keys). Invalid messages are returned, for the caller to reject or
 * quarantine.
 */
export async function validateBatch(
  broker: Broker,
  topic: TopicMetadata,
  messages: readonly Uint8Array[],
  { allowsMixedKeys = false } = {},
): Promise<ValidatedBatch> {
  validateRange('message_count', messages.length, [1, MAX_MESSAGES]);
  const totalBytes = messages.reduce((sum, message) => sum + message.length, 0);
  validateRange('request_size', totalBytes, [0, MAX_PUBLISH_BYTES]);
  const normalizedMessages = messages.map((raw) => validateMessage(raw, broker.options.maxMessageBytes));
  const orderingKeys = getOrderingKeys(normalizedMessages, allowsMixedKeys);
  const hasTransforms = topic.resource.messageTransforms.length > 0;
  const checkedMessages = hasTransforms
    ? await applyTopicTransforms(broker, topic, normalizedMessages)
    : normalizedMessages;
  const { results, dueTimesMs } = parseDueTimes(checkedMessages, messages, broker.runtime.clock.now());
  const hasSchema = topic.resource.schemaSettings !== undefined;
  return {
    orderingKey: orderingKeys.orderingKey,
    mixedKeys: orderingKeys.mixedKeys,
    results: hasSchema ? await validateSchema(broker, topic, results, messages) : results,
    dueTimesMs,
  };
}

/** Converts each of `checkedMessages` to its result. `rawMessages` are the same messages as they were sent. */
function parseDueTimes(
  checkedMessages: readonly CheckedMessage[],
  rawMessages: readonly Uint8Array[],
  nowMs: number,
): Pick<ValidatedBatch, 'results' | 'dueTimesMs'> {
  let dueTimesMs: (number | undefined)[] | undefined;
  const results = checkedMessages.map((checked, index): MessageValidationResult => {
    const raw = rawMessages[index] as Uint8Array;
    if (!('message' in checked)) return 'reason' in checked ? { ...checked, raw } : checked;
    const dueAtMs = checked.deliverAt === undefined ? undefined : parseDueAtMs(checked.deliverAt, nowMs);
    if (typeof dueAtMs === 'object') return { ...dueAtMs, raw };
    if (dueAtMs !== undefined) {
      dueTimesMs ??= rawMessages.map(() => undefined);
      dueTimesMs[index] = dueAtMs;
    }
    return checked;
  });
  return { results, dueTimesMs };
}

/** Replaces those valid `results` that violate the schema of `topic`. */
async function validateSchema(
  broker: Broker,
  topic: TopicMetadata,
  results: MessageValidationResult[],
  rawMessages: readonly Uint8Array[],
  fresh = false,
): Promise<MessageValidationResult[]> {
  const validateData = await broker.schemas.getValidator(topic, { fresh });
  if (validateData === undefined) return results;
  const schemaResults = results.map((result, index): MessageValidationResult => {
    if (!isValidMessage(result)) return result;
    const outcome = validateData(result.message);
    if ('message' in outcome) return outcome;
    const field = outcome.field === '' ? 'data' : `data.${outcome.field}`;
    const raw = rawMessages[index] as Uint8Array;
    return { field, reason: outcome.reason, raw, schemaErrorReason: outcome.errorReason };
  });
  // The cached schema may lack a revision that another worker has just committed, so a violation is checked again.
  const isUncertain = !fresh && schemaResults.some((result) => 'schemaErrorReason' in result);
  return isUncertain ? validateSchema(broker, topic, results, rawMessages, true) : schemaResults;
}

/** Formats ascending `indexes` like `0,3-7`, which stays short when gRPC has to truncate the list of violations. */
function formatIndexRanges(indexes: readonly number[]): string {
  return indexes
    .map((index, position) => {
      if (indexes[position - 1] !== index - 1) return position === 0 ? `${index}` : `,${index}`;
      return indexes[position + 1] === index + 1 ? '' : `-${index}`;
    })
    .join('');
}

/**
 * Adds the invalid messages to the topic's rejected count, and throws one error that lists them all. At least one of
 * `results` must be invalid.
 */
export async function rejectBatch(
  broker: Broker,
  topic: TopicMetadata,
  results: readonly MessageValidationResult[],
): Promise<never> {
  const invalidMessages = results.flatMap((result, index) => (isInvalidMessage(result) ? [{ ...result, index }] : []));
  await broker.recordInvalidMessages(topic, { rejected: invalidMessages.length });
  const limitViolation = invalidMessages.find((result) => !result.schemaErrorReason);
  const reason = limitViolation?.transformFailure ? 'SMT_FAILURE' : 'INVALID_MESSAGE';
  const summary = `${invalidMessages.length} of ${results.length} messages rejected, none stored`;
  throw invalidArgument(
    limitViolation
      ? `${limitViolation.reason} (messages[${limitViolation.index}]; ${summary})`
      : 'Could not parse message',
    {
      info: {
        reason: (limitViolation ?? invalidMessages[0])?.schemaErrorReason ?? reason,
        metadata: { badIndexes: formatIndexRanges(invalidMessages.map((result) => result.index)) },
      },
      violations: invalidMessages.map(({ index, field, reason }) => ({
        field: field === '' ? `messages[${index}]` : `messages[${index}].${field}`,
        description: reason,
      })),
    },
  );
}
