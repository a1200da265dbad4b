/**
 * A gRPC server on Node's HTTP/2 streams. It replaces grpc-js's server, which uses 50% more CPU time per call, and
 * whose fixed 64 KiB flow-control window makes a large Publish take four times as many round trips.
 */
import type { IncomingHttpHeaders, OutgoingHttpHeaders, ServerHttp2Stream } from 'node:http2';
import { bufferPool } from '../../common/buffer-pool.ts';
import { BackspoolError, invalidArgument } from '../../common/errors.ts';
import { truncate } from '../../common/text.ts';
import { Call, getHeader, type OpenCalls, type TransportOptions } from './call.ts';
import { allocateFrame, FRAME_PREFIX_BYTES, parseGrpcTimeoutMs, toErrorTrailers } from './grpc-wire.ts';
import type { Method, StreamingMethod, UnaryMethod } from './method.ts';
import { decodeBinary, MAX_BINARY_BYTES } from './request-limits.ts';
import type { RequestMemory } from './request-memory.ts';
import { closeAfterRequest, RequestReader } from './request-reader.ts';
import { LARGE_RESPONSE_BYTES, type ResponseMemory, type WriteCallback } from './response-memory.ts';
import { createDeadlineExceededError, createServerStoppingError, toClientError } from './status.ts';

const RESPONSE_HEADERS = { ':status': 200, 'content-type': 'application/grpc', 'grpc-accept-encoding': 'gzip,deflate' };
/** Node encodes this form of the headers faster, and sends no `date`, which no gRPC client reads. */
const RAW_RESPONSE_HEADERS = Object.entries(RESPONSE_HEADERS).flat().map(String);
const RESPONSE_OPTIONS = { waitForTrailers: true, sendDate: false };
const OK_TRAILERS: OutgoingHttpHeaders = { 'grpc-status': 0 };

export interface GrpcOptions extends TransportOptions {
  readonly requestMemory: RequestMemory;
  readonly responseMemory: ResponseMemory;
}

export function isGrpcRequest(headers: IncomingHttpHeaders): boolean {
  return /^application\/grpc(\+proto)?(;|$)/.test(headers['content-type'] ?? '');
}

function createCallEndedError(): BackspoolError {
  return new BackspoolError('CANCELLED', 'The call has ended.');
}

function createTruncatedMessageError(receivedBytes: number, expectedBytes: number): BackspoolError {
  return invalidArgument(
    `The request ends in the middle of a message, after ${receivedBytes} of ${expectedBytes} bytes.`,
  );
}

/** Writes the response of one call: any number of messages, then one status. */
export class GrpcResponseWriter {
  private isEnded = false;
  /** The writes queued behind a large message. Defined only while that message is being written. */
  private deferredWrites: (() => void)[] | undefined;
  private readonly stream: ServerHttp2Stream;
  private readonly memory: ResponseMemory;

  constructor(stream: ServerHttp2Stream, memory: ResponseMemory) {
    this.stream = stream;
    this.memory = memory;
  }

  get isOpen(): boolean {
    return !this.isEnded && !this.stream.closed && !this.stream.destroyed;
  }

  /** Writes one message. Requires `isOpen`. If `bytes` came from the buffer pool, it is returned to the pool. */
  write(bytes: Uint8Array, onWritten?: WriteCallback): void {
    const { stream } = this;
    if (!stream.headersSent) stream.respond(RAW_RESPONSE_HEADERS, RESPONSE_OPTIONS);
    this.runInOrder(() => {
      if (bytes.length < LARGE_RESPONSE_BYTES) this.writeSmall(bytes, onWritten);
      else this.writeLarge(bytes, onWritten);
    });
  }

  /** Writes the status and discards the rest of the request. Only the first call has an effect. */
  end(error?: BackspoolError): void {
    if (!this.isOpen) return;
    this.isEnded = true;
    this.runInOrder(() => this.writeStatus(error));
  }

  private runInOrder(write: () => void): void {
    if (this.deferredWrites) this.deferredWrites.push(write);
    else write();
  }

  /** Copies `bytes` into the frame, which for a small message is cheaper than a second write. */
  private writeSmall(bytes: Uint8Array, onWritten?: WriteCallback): void {
    const frame = allocateFrame(bytes.length, bytes.length);
    frame.set(bytes, FRAME_PREFIX_BYTES);
    bufferPool.release(bytes);
    this.stream.write(frame, onWritten);
  }

  private writeLarge(bytes: Uint8Array, onWritten?: WriteCallback): void {
    const { stream } = this;
    const deferredWrites: (() => void)[] = [];
    this.deferredWrites = deferredWrites;
    stream.cork();
    stream.write(allocateFrame(bytes.length, 0));
    this.memory.send(stream, bytes, (error) => {
      // A destroyed stream reports success while its connection may still be sending part of `bytes`, so the buffer
      // must not be reused.
      if (!error && !stream.destroyed) bufferPool.release(bytes);
      this.deferredWrites = undefined;
      for (const write of deferredWrites) this.runInOrder(write);
      onWritten?.(error);
    });
    stream.uncork();
  }

  private writeStatus(error: BackspoolError | undefined): void {
    const { stream } = this;
    const trailers = error ? toErrorTrailers(error) : OK_TRAILERS;
    if (stream.headersSent) {
      stream.on('wantTrailers', () => stream.sendTrailers(trailers));
      stream.end();
    } else {
      stream.respond({ ...RESPONSE_HEADERS, ...trailers }, { endStream: true });
    }
    closeAfterRequest(stream);
  }
}

function isUncompressedFrame(chunk: Buffer): boolean {
  return (
    chunk.length >= FRAME_PREFIX_BYTES && chunk[0] === 0 && chunk.readUInt32BE(1) === chunk.length - FRAME_PREFIX_BYTES
  );
}

interface Frame {
  readonly bytes: Buffer;
  readonly encoding: string;
}

/** Serves one call: reads its requests, runs the method's handler and writes the response. */
class GrpcExchange {
  private readonly reader: RequestReader;
  private readonly writer: GrpcResponseWriter;
  private readonly call: Call;
  private readonly calls: OpenCalls;
  private readonly options: GrpcOptions;

  constructor(
    stream: ServerHttp2Stream,
    methodPath: string,
    writer: GrpcResponseWriter,
    call: Call,
    calls: OpenCalls,
    options: GrpcOptions,
  ) {
    this.writer = writer;
    this.call = call;
    this.calls = calls;
    this.options = options;
    const maxBytes = Math.min(MAX_BINARY_BYTES, options.maxRequestBytes ?? MAX_BINARY_BYTES);
    this.reader = new RequestReader(stream, options.requestMemory, { call, methodPath, maxBytes });
    stream.on('close', () => call.abort());
    calls.add(call);
  }

  async serveUnary(method: UnaryMethod): Promise<void> {
    try {
      if (method.authenticate) await method.authenticate(this.call);
      const chunk = await this.reader.peekSingleChunk(isUncompressedFrame);
      const request = decodeBinary(method, this.tryTakeMessage(chunk) ?? (await this.readSingleMessage(method)));
      if (this.calls.isStopping) throw createServerStoppingError();
      const response = await method.handle(request, this.call);
      if (this.writer.isOpen) this.writer.write(method.codec.encode(response));
      this.finish();
    } catch (error) {
      this.finish(toClientError(error, method.path, this.options.telemetry));
    } finally {
      this.call.finish();
    }
  }

  async serveStream(method: StreamingMethod): Promise<void> {
    const { writer, call } = this;
    call.signal.addEventListener('abort', () => {
      writer.end(this.calls.isStopping ? createServerStoppingError() : createDeadlineExceededError());
      this.reader.fail(createCallEndedError());
    });
    const send = (response: unknown): Promise<void> =>
      new Promise((resolve, reject) => {
        if (!writer.isOpen) throw createCallEndedError();
        writer.write(method.codec.encode(response), (error) => (error ? reject(createCallEndedError()) : resolve()));
      });
    try {
      await method.handle(this.readRequests(method), send, call);
      this.finish();
    } catch (error) {
      this.finish(toClientError(error, method.path, this.options.telemetry));
    } finally {
      call.abort();
    }
  }

  private finish(error?: BackspoolError): void {
    this.reader.close();
    this.writer.end(error);
    this.calls.delete(this.call);
  }

  private tryTakeMessage(chunk: Buffer | undefined): Buffer | undefined {
    const message = chunk?.subarray(FRAME_PREFIX_BYTES);
    return message && this.reader.tryAdmit(message) ? message : undefined;
  }

  private async readSingleMessage({ path }: Method): Promise<Uint8Array> {
    if (!(await this.reader.hasMore())) throw invalidArgument(`${path} takes one request, and got none.`);
    const frame = await this.readFrame();
    if (await this.reader.hasMore()) throw invalidArgument(`${path} takes one request, and got a second.`);
    return this.reader.admit(frame.bytes, frame.encoding);
  }

  /** Yields the decoded requests. If one cannot be read or decoded, ends the call with that error. */
  private async *readRequests(method: Method): AsyncIterable<unknown> {
    try {
      while (await this.reader.hasMore()) {
        const { bytes, encoding } = await this.readFrame();
        yield decodeBinary(method, await this.reader.admit(bytes, encoding));
        this.reader.release();
      }
    } catch (error) {
      this.writer.end(toClientError(error, 'reading a gRPC request', this.options.telemetry));
      this.call.abort();
    }
  }

  private async readFrame(): Promise<Frame> {
    const { reader } = this;
    const prefix = reader.tryReadMessage(FRAME_PREFIX_BYTES) ?? (await reader.readMessage(FRAME_PREFIX_BYTES));
    if (prefix.length < FRAME_PREFIX_BYTES) throw createTruncatedMessageError(prefix.length, FRAME_PREFIX_BYTES);
    const length = prefix.readUInt32BE(1);
    const encoding = prefix[0] === 0 ? 'identity' : this.getCompression();
    const bytes = reader.tryReadMessage(length) ?? (await reader.readMessage(length, encoding));
    if (bytes.length < length) throw createTruncatedMessageError(bytes.length, length);
    return { bytes, encoding };
  }

  private getCompression(): string {
    const encoding = this.call.getHeader('grpc-encoding') ?? 'identity';
    if (encoding === 'identity') throw invalidArgument('A compressed message needs a grpc-encoding header.');
    return encoding;
  }
}

export type GrpcHandler = (stream: ServerHttp2Stream, headers: IncomingHttpHeaders) => void;

export function createGrpcHandler(methods: readonly Method[], calls: OpenCalls, options: GrpcOptions): GrpcHandler {
  const methodsByPath = new Map(methods.map((method) => [method.path, method]));
  return (stream, headers) => {
    const writer = new GrpcResponseWriter(stream, options.responseMemory);
    try {
      if (calls.isStopping) throw createServerStoppingError();
      const path = headers[':path'] ?? '';
      const method = methodsByPath.get(path);
      if (!method) throw new BackspoolError('UNIMPLEMENTED', `There is no method ${truncate(path, 200)}.`);
      const timeoutHeader = getHeader(headers, 'grpc-timeout');
      const deadlineMs = timeoutHeader === undefined ? undefined : Date.now() + parseGrpcTimeoutMs(timeoutHeader);
      const call = new Call({ headers, encoding: 'binary', deadlineMs }, options);
      const exchange = new GrpcExchange(stream, path, writer, call, calls, options);
      if (method.kind === 'unary') void exchange.serveUnary(method);
      else void exchange.serveStream(method);
    } catch (error) {
      writer.end(toClientError(error, 'starting a gRPC call', options.telemetry));
    }
  };
}
