import { create, type MessageInitShape, toBinary } from '@bufbuild/protobuf';
import type { AckOutcome, Broker, SubscriptionMetadata } from '../../broker/broker.ts';
import { getOrCreate } from '../../common/collections.ts';
import { BackspoolError } from '../../common/errors.ts';
import { HOUR, SECOND } from '../../common/time.ts';
import {
  type StreamingPullRequest,
  StreamingPullResponseSchema,
  Subscriber,
} from '../../gen/google/pubsub/v1/pubsub_pb.ts';
import { type CallContext, defineStreamingMethod, type Method } from '../transport/method.ts';
import { createInvalidFieldError, MAX_MESSAGES, validateAckDeadline } from './field-validation.ts';
import { FlowControl } from './flow-control.ts';
import {
  type DeliveryBatch,
  encodeDeliveries,
  getResponseBudget,
  readWithResponseMemory,
} from './message-responses.ts';
import { validateSubscriptionName } from './names.ts';
import { releaseUnsent } from './pull.ts';
import { StreamLeases } from './stream-leases.ts';

type Confirmations = Pick<
  MessageInitShape<typeof StreamingPullResponseSchema>,
  'acknowledgeConfirmation' | 'modifyAckDeadlineConfirmation'
>;
type StreamResponse = DeliveryBatch & Confirmations;
type Confirmation = { ackIds: string[]; invalidAckIds: string[] };

/** The encoded subscription_properties for each combination of its two flags. */
const encodedProperties = new Map<number, Uint8Array>();

/**
 * Every response includes subscription_properties, because the Java, Go and Python clients treat its absence as
 * exactly-once delivery and ordering both being disabled.
 */
function encodeStreamResponse(response: StreamResponse): Uint8Array {
  const { subscription, acknowledgeConfirmation, modifyAckDeadlineConfirmation } = response;
  const { resource } = subscription;
  const encodeOtherFields = (): Uint8Array => {
    const otherFields = create(StreamingPullResponseSchema, {
      acknowledgeConfirmation,
      modifyAckDeadlineConfirmation,
      subscriptionProperties: {
        exactlyOnceDeliveryEnabled: resource.enableExactlyOnceDelivery,
        messageOrderingEnabled: resource.enableMessageOrdering,
      },
    });
    return toBinary(StreamingPullResponseSchema, otherFields);
  };
  if (acknowledgeConfirmation || modifyAckDeadlineConfirmation) return encodeDeliveries(response, encodeOtherFields());
  const propertiesKey = 2 * Number(resource.enableExactlyOnceDelivery) + Number(resource.enableMessageOrdering);
  return encodeDeliveries(response, getOrCreate(encodedProperties, propertiesKey, encodeOtherFields));
}

function validateSubsequentRequest(request: StreamingPullRequest, subscription: string): void {
  const isSetByField = {
    subscription: request.subscription !== '' && request.subscription !== subscription,
    max_outstanding_messages: request.maxOutstandingMessages !== 0n,
    max_outstanding_bytes: request.maxOutstandingBytes !== 0n,
    protocol_version: request.protocolVersion !== 0n,
  };
  const field = Object.entries(isSetByField).find(([, isSet]) => isSet)?.[0];
  if (field !== undefined) throw createInvalidFieldError(field, 'Only the first request of a stream may set it.');
}

function groupByDeadline({ modifyDeadlineAckIds, modifyDeadlineSeconds }: StreamingPullRequest): Map<number, string[]> {
  if (modifyDeadlineAckIds.length !== modifyDeadlineSeconds.length) {
    throw createInvalidFieldError(
      'modify_deadline_seconds',
      `It must have one entry for each of modify_deadline_ack_ids: expected ${modifyDeadlineAckIds.length}, got ${modifyDeadlineSeconds.length}.`,
    );
  }
  return Map.groupBy(modifyDeadlineAckIds, (_, index) =>
    validateAckDeadline(modifyDeadlineSeconds[index] as number, 0),
  );
}

function buildConfirmation(ackIds: string[], outcomes: readonly AckOutcome[]): Confirmation | undefined {
  if (!outcomes.some((outcome) => outcome.isExactlyOnce)) return undefined;
  const rejectedIds = new Set(outcomes.flatMap((outcome) => [...outcome.rejectedIds]));
  return {
    ackIds: ackIds.filter((ackId) => !rejectedIds.has(ackId)),
    invalidAckIds: ackIds.filter((ackId) => rejectedIds.has(ackId)),
  };
}

/** An empty pull only starts the next one, so a shorter wait would make idle streams cost CPU time. */
const STREAM_POLL_MS = HOUR;

/** For a client that has set its own limit. A stream takes one lease per cursor write, so larger ones deliver faster. */
const MAX_LEASE_MESSAGES = 4000;

const toLimit = (value: bigint): number => (value > 0n ? Number(value) : Number.POSITIVE_INFINITY);

/** One StreamingPull call. One loop sends messages while another handles the client's requests. */
class PullStream {
  private readonly subscriptionName: string;
  private ackDeadlineMs: number;
  private readonly endController = new AbortController();
  /** Ends the current pull. It is aborted with `endController`, and replaced when `ackDeadlineMs` changes. */
  private pullController = new AbortController();
  private readonly broker: Broker;
  private readonly initialRequest: StreamingPullRequest;
  private readonly send: (response: StreamResponse) => Promise<void>;
  private readonly context: CallContext;

  constructor(
    broker: Broker,
    initialRequest: StreamingPullRequest,
    send: (response: StreamResponse) => Promise<void>,
    context: CallContext,
  ) {
    this.broker = broker;
    this.initialRequest = initialRequest;
    this.send = send;
    this.context = context;
    this.subscriptionName = validateSubscriptionName(initialRequest.subscription);
    this.ackDeadlineMs = validateAckDeadline(initialRequest.streamAckDeadlineSeconds, 10) * SECOND;
  }

  /** Resolves when the client half-closes or the call ends, and rejects if either loop fails. */
  async run(requests: AsyncIterator<StreamingPullRequest>): Promise<void> {
    const endLoops = (): void => {
      this.endController.abort();
      this.pullController.abort();
    };
    if (this.context.signal.aborted) return;
    this.context.signal.addEventListener('abort', endLoops, { once: true });
    await this.applyAcksAndDeadlines(this.initialRequest);
    const deliveryLoop = this.runDeliveryLoop();
    // Only the delivery loop is awaited at the end. The request loop may be blocked on a read, and ends with the call.
    await Promise.race([deliveryLoop, this.runRequestLoop(requests)]).finally(() => {
      endLoops();
      return deliveryLoop;
    });
  }

  private async runDeliveryLoop(): Promise<void> {
    const { broker, initialRequest } = this;
    const { signal } = this.endController;
    const limits = {
      messageCount: toLimit(initialRequest.maxOutstandingMessages),
      byteCount: toLimit(initialRequest.maxOutstandingBytes),
    };
    const { maxBytes, estimateEncodedSize } = getResponseBudget(this.context);
    const maxMessages = Number.isFinite(limits.messageCount) ? MAX_LEASE_MESSAGES : MAX_MESSAGES;
    const flowControl = new FlowControl(broker, this.subscriptionName, limits, signal);
    const leases = new StreamLeases(broker, this.subscriptionName);
    try {
      for (
        let permits = await flowControl.waitForPermits();
        permits !== undefined;
        permits = await flowControl.waitForPermits()
      ) {
        const batch = await broker.pull(this.subscriptionName, {
          maxMessages: Math.min(permits.messageCount, maxMessages),
          maxBytes: Math.min(permits.byteCount, maxBytes),
          estimateEncodedSize,
          withResponseMemory: this.context.withResponseMemory,
          waitMs: STREAM_POLL_MS,
          ackDeadlineMs: this.ackDeadlineMs,
          signal: this.pullController.signal,
        });
        if (batch.deliveries.length === 0) continue;
        flowControl.addDeliveries(batch.deliveries);
        leases.addDeliveries(batch);
        const unsent = batch.deliveries.slice(await this.sendDeliveries(batch));
        if (unsent.length > 0) return await releaseUnsent(broker, { ...batch, deliveries: unsent });
        const delayMs = flowControl.getLeaseDelayMs(batch.deliveries.length);
        if (delayMs > 0) await broker.runtime.clock.sleep(delayMs, signal);
      }
    } finally {
      flowControl.close();
      await leases.releaseUnextended();
    }
  }

  /**
   * Sends at most MAX_MESSAGES in each response, because Go's client extends a larger one in random subsets, which fragments
   * the cursor's ranges. Returns how many messages were sent before the stream ended.
   */
  private async sendDeliveries({ subscription, deliveries }: DeliveryBatch): Promise<number> {
    let sentCount = 0;
    const sendAll = async (): Promise<void> => {
      while (sentCount < deliveries.length && !this.endController.signal.aborted) {
        const part = deliveries.slice(sentCount, sentCount + MAX_MESSAGES);
        await this.send({ subscription, deliveries: part });
        sentCount += part.length;
      }
    };
    // The transport counts only the response that it is sending, so the later ones need a reservation.
    const sending = deliveries.length > MAX_MESSAGES ? readWithResponseMemory(this.context, sendAll) : sendAll();
    await sending.catch(() => undefined);
    return sentCount;
  }

  private async runRequestLoop(requests: AsyncIterator<StreamingPullRequest>): Promise<void> {
    for (
      let next = await requests.next();
      !next.done && !this.endController.signal.aborted;
      next = await requests.next()
    ) {
      const request = next.value;
      validateSubsequentRequest(request, this.subscriptionName);
      if (request.streamAckDeadlineSeconds !== 0) {
        this.setAckDeadline(validateAckDeadline(request.streamAckDeadlineSeconds, 10) * SECOND);
      }
      const isPing = !(await this.applyAcksAndDeadlines(request));
      // From protocol version 1, a client reconnects if its ping gets no response.
      if (isPing && this.initialRequest.protocolVersion >= 1n) await this.sendWithoutMessages({});
    }
  }

  /** Restarts the waiting pull, which would otherwise lease its messages with the previous deadline. */
  private setAckDeadline(ackDeadlineMs: number): void {
    if (ackDeadlineMs === this.ackDeadlineMs) return;
    this.ackDeadlineMs = ackDeadlineMs;
    this.pullController.abort();
    this.pullController = new AbortController();
  }

  /** Applies the acks and deadline changes in `request`. Returns false if it has neither. */
  private async applyAcksAndDeadlines(request: StreamingPullRequest): Promise<boolean> {
    const { broker, subscriptionName } = this;
    const { ackIds, modifyDeadlineAckIds } = request;
    const ackIdsByDeadline = groupByDeadline(request);
    if (ackIdsByDeadline.size === 0 && ackIds.length === 0) return false;
    const deadlineOutcomes = await Promise.all(
      [...ackIdsByDeadline].map(([seconds, group]) =>
        broker.modifyAckDeadline(subscriptionName, group, seconds * SECOND, { isUrgent: true }),
      ),
    );
    const ackOutcomes =
      ackIds.length > 0 ? [await broker.acknowledge(subscriptionName, ackIds, { isUrgent: true })] : [];
    const acknowledgeConfirmation = buildConfirmation(ackIds, ackOutcomes);
    const modifyAckDeadlineConfirmation = buildConfirmation(modifyDeadlineAckIds, deadlineOutcomes);
    if (acknowledgeConfirmation || modifyAckDeadlineConfirmation) {
      await this.sendWithoutMessages({ acknowledgeConfirmation, modifyAckDeadlineConfirmation });
    }
    return true;
  }

  private async sendWithoutMessages(confirmations: Confirmations): Promise<void> {
    const subscription: SubscriptionMetadata = await this.broker.subscriptions.getCached(this.subscriptionName);
    await this.send({ subscription, deliveries: [], ...confirmations }).catch(() => undefined);
  }
}

export function createStreamingPullMethod(broker: Broker): Method {
  return defineStreamingMethod(
    Subscriber.method.streamingPull,
    async (requests, send, context) => {
      const iterator = requests[Symbol.asyncIterator]();
      const first = await iterator.next();
      if (!first.done) await new PullStream(broker, first.value, send, context).run(iterator);
      // Node's client reopens a stream after this status, but not after OK.
      if (context.signal.aborted) throw new BackspoolError('UNAVAILABLE', 'The stream was closed. Open a new one.');
    },
    { encode: encodeStreamResponse },
  );
}
