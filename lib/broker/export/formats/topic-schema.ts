import { ignoreNotFound } from '../../../common/errors.ts';
import { createAttributeReader, getMessageData } from '../../../common/message/wire.ts';
import { Encoding } from '../../../gen/google/pubsub/v1/schema_pb.ts';
import type { PositionedMessage } from '../../../log/key-ranges.ts';
import type { SubscriptionMetadata } from '../../metadata/resource-metadata.ts';
import type { CompiledSchema } from '../../schema/compile.ts';
import { decodeData } from '../../schema/decode.ts';
import type { DecodedValue } from '../../schema/decoded-value.ts';
import {
  type MessageSchema,
  type MessageSchemaDependencies,
  MessageSchemaResolver,
} from '../../schema/message-schemas.ts';
import { SchemaViolation } from '../../schema/schema-violation.ts';
import { createSchemaMismatch } from '../export-failure.ts';

/** The schema of a file: the newest revision that the topic accepts. It decodes the messages of every revision. */
export class TopicSchema {
  readonly definition: string;
  readonly compiled: CompiledSchema;
  private readonly newest: MessageSchema;
  private readonly resolver: MessageSchemaResolver;
  private readonly readAttributes = createAttributeReader();
  private readonly schemasByMessage = new Map<PositionedMessage, MessageSchema | undefined>();

  private constructor(newest: MessageSchema, definition: string, resolver: MessageSchemaResolver) {
    this.newest = newest;
    this.compiled = newest.compiled;
    this.definition = definition;
    this.resolver = resolver;
  }

  /**
   * Returns undefined if the topic has no schema, or has been deleted. Call it after choosing the file's messages, so that
   * none of them has a newer revision.
   */
  static async load(
    dependencies: MessageSchemaDependencies,
    { resource, topicUid }: SubscriptionMetadata,
  ): Promise<TopicSchema | undefined> {
    const { topics, schemas } = dependencies;
    const topic = await topics.find(resource.topic);
    const settings = topic?.uid === topicUid ? topic.resource.schemaSettings : undefined;
    if (!settings) return undefined;
    const { schema: name, encoding, firstRevisionId, lastRevisionId } = settings;
    const schema = await schemas.getOrThrow(name).catch(ignoreNotFound);
    const revision = schema?.revisions
      .filter(({ id }) => id >= firstRevisionId && id <= (lastRevisionId || id))
      .sort((a, b) => (a.id < b.id ? 1 : -1))[0];
    if (!schema || !revision)
      throw createSchemaMismatch(
        `The topic's schema, ${name}, or every revision that the topic accepts, has been deleted.`,
      );
    const newest = { name, revisionId: revision.id, compiled: await schemas.getCompiled(schema, revision), encoding };
    const resolver = new MessageSchemaResolver(dependencies, resource.topic);
    return new TopicSchema(newest, await schemas.readDefinition(schema, revision), resolver);
  }

  /** Finds the revisions of `messages`, which replace those of the previous call. */
  async loadRevisions(messages: readonly PositionedMessage[]): Promise<void> {
    this.schemasByMessage.clear();
    for (const message of messages) {
      const found = this.resolver.findSchema(this.readAttributes(message.message), message.storedBytes);
      this.schemasByMessage.set(message, found instanceof Promise ? await found : found);
    }
  }

  /** A message that names no revision, as when it predates the schema, must match the newest one. */
  decode(message: PositionedMessage): DecodedValue {
    const { name, compiled, encoding } = this.schemasByMessage.get(message) ?? this.newest;
    if (name !== this.newest.name) throw new SchemaViolation(`it was published under another schema, ${name}`);
    // Protobuf's binary encoding identifies fields by number, so the newest revision also reads those it has renamed.
    const isReadByNewest = compiled.language === 'PROTO' && encoding !== Encoding.JSON;
    const data = getMessageData(message.message);
    return decodeData(isReadByNewest ? this.compiled : compiled, encoding, data, { tagsUnions: true });
  }
}
