import type { DescField } from '@bufbuild/protobuf';
import type { Client } from '../../client/client.ts';
import { mapConcurrently } from '../../common/async.ts';
import { BackspoolError, ignoreNotFound } from '../../common/errors.ts';
import type { Change } from '../../gen/backspool/v1/changes_pb.ts';
import { createCliClient } from '../create-client.ts';
import { CliError, exitCodes, toCliError } from '../errors.ts';
import type { GlobalOptions } from '../global-options.ts';
import { createChangeRecorder } from '../resources/change-recorder.ts';
import { createResource, planUpdate, splitChanges, updateResource } from '../resources/changes.ts';
import { type ResourceConfig, readConfig } from '../resources/config.ts';
import { type Changes, fieldsByCollection } from '../resources/fields.ts';
import { updatableKinds } from '../resources/kinds.ts';
import type { SchemaDefinition } from '../resources/schema-source.ts';
import { createValidationBatches } from '../resources/validation-batches.ts';
import { formatTable, printResult } from '../terminal.ts';
import { createNamedSchema } from './schemas.ts';

/** The result for one resource. It is also the `--json` output. */
export interface ApplyResult {
  readonly name: string;
  readonly action: 'create' | 'update' | 'none';
  /** The JSON names of the updated fields. */
  readonly fields: readonly string[];
}

interface PlanStep extends ApplyResult {
  /** The declared text values, which include the name of every resource that this one refers to. */
  readonly references?: readonly string[];
  /** Creates or updates the resource, and returns the names of the updated fields. */
  readonly applyResource?: (writer: Client) => Promise<readonly string[]>;
  /**
   * Updates the resource's settings, and returns the names of the updated fields. It runs after every step's
   * `applyResource`, because a setting may refer to a topic that is declared later in the file.
   */
  readonly applySettings?: (writer: Client) => Promise<readonly string[]>;
}

interface Stage {
  readonly phase: (typeof PHASES)[number];
  readonly steps: readonly PlanStep[];
}

const PHASES = ['applyResource', 'applySettings'] as const;
const NOTHING_CHANGED_HINT = 'Nothing was changed.';

const toJsonNames = (fields: readonly DescField[]): string[] => fields.map((field) => field.jsonName);

async function planSchema(client: Client, name: string, schema: SchemaDefinition): Promise<PlanStep> {
  const current = await client.schemas.getSchema({ name }).catch(ignoreNotFound);
  if (!current) {
    const applyResource = (writer: Client) => createNamedSchema(writer, name, schema).then(() => []);
    return { name, action: 'create', fields: [], applyResource };
  }
  if (current.type === schema.type && current.definition.trim() === schema.definition.trim()) {
    return { name, action: 'none', fields: [] };
  }
  const applyResource = (writer: Client) =>
    writer.schemas.commitSchema({ name, schema: { name, ...schema } }).then(() => ['definition']);
  return { name, action: 'update', fields: ['definition'], applyResource };
}

async function planResource(
  client: Client,
  collection: 'topics' | 'subscriptions',
  name: string,
  allChanges: Changes,
): Promise<PlanStep> {
  const kind = updatableKinds[collection];
  const changes = splitChanges(allChanges);
  const references = Object.values(allChanges).filter((value) => typeof value === 'string');
  const applySettings = async (writer: Client) =>
    toJsonNames(await updateResource(writer, kind.settings, name, changes.settings));
  const resourcePlan = await planUpdate(client, kind.resource, name, changes.resource).catch(ignoreNotFound);
  if (!resourcePlan) {
    const applyResource = (writer: Client) => createResource(writer, kind, name, changes.resource).then(() => []);
    return { name, action: 'create', fields: [], references, applyResource, applySettings };
  }
  const immutableField = fieldsByCollection[collection].find(
    ({ onlyFor, resetPaths }) =>
      onlyFor === 'create' && toJsonNames(resourcePlan.fields).some((field) => resetPaths.includes(field)),
  );
  if (immutableField) {
    const hint = 'Declare a subscription under a new name, or delete this one and its backlog first.';
    throw new CliError(
      `it exists with another ${immutableField.flag}, which can't be changed.`,
      hint,
      exitCodes.failed,
    );
  }
  const hasSettings = kind.settings && Object.keys(changes.settings).length > 0;
  const settingsPlan = hasSettings ? await planUpdate(client, kind.settings, name, changes.settings) : undefined;
  const fields = toJsonNames([...resourcePlan.fields, ...(settingsPlan?.fields ?? [])]);
  const applyResource = async (writer: Client) => toJsonNames(await resourcePlan.apply(writer));
  return { name, action: fields.length > 0 ? 'update' : 'none', fields, references, applyResource, applySettings };
}

/** Returns `error` with `resourceName` before its message and `progressHint` before its hint. */
function toResourceError(error: unknown, resourceName: string, progressHint: string): CliError {
  const { message, hint, exitCode } = toCliError(error);
  return new CliError(`${resourceName}: ${message}`, `${progressHint}\n${hint}`.trim(), exitCode);
}

/**
 * Maps `resources` concurrently. After a failure it starts no more, awaits those in flight, and throws the error of the
 * first failed resource in the order of the file.
 */
async function mapResources<Resource extends { readonly name: string }, Result>(
  resources: readonly Resource[],
  mapper: (resource: Resource) => Promise<Result>,
  formatProgressHint = (): string => NOTHING_CHANGED_HINT,
): Promise<Result[]> {
  const errorsByResource = new Map<Resource, unknown>();
  const mapAndRecordError = (resource: Resource): Promise<Result> =>
    mapper(resource).catch((error: unknown) => {
      errorsByResource.set(resource, error);
      throw error;
    });
  return mapConcurrently(resources, mapAndRecordError).catch(() => {
    const first = resources.find((resource) => errorsByResource.has(resource)) as Resource;
    throw toResourceError(errorsByResource.get(first), first.name, formatProgressHint());
  });
}

/** Compares `config` with the existing resources. It writes nothing. */
function planConfig(client: Client, config: ResourceConfig): Promise<PlanStep[]> {
  const planners = [
    ...[...config.schemas].map(([name, schema]) => ({ name, plan: () => planSchema(client, name, schema) })),
    ...(['topics', 'subscriptions'] as const).flatMap((collection) =>
      [...config[collection]].map(([name, changes]) => ({
        name,
        plan: () => planResource(client, collection, name, changes),
      })),
    ),
  ];
  return mapResources(planners, ({ plan }) => plan());
}

/** Returns the stages of the plan in order. A stage's steps are of one collection, and so independent of each other. */
function listStages(steps: readonly PlanStep[]): Stage[] {
  const changingSteps = steps.filter(({ action }) => action !== 'none');
  const stepsByCollection = Map.groupBy(changingSteps, ({ name }) => name.split('/')[2]);
  return PHASES.flatMap((phase) =>
    stepsByCollection
      .values()
      .map((stageSteps) => ({ phase, steps: stageSteps }))
      .toArray(),
  );
}

/** Has the server check every call that `executePlan` would make, by its own rules and with the caller's permissions. */
async function validatePlan(client: Client, stages: readonly Stage[]): Promise<void> {
  const calls: { name: string; references: readonly string[]; change: Change }[] = [];
  for (const { phase, steps } of stages) {
    const callsByStep = await mapResources(steps, async (step) => {
      const stepCalls: typeof calls = [];
      const { name, references = [] } = step;
      await step[phase]?.(createChangeRecorder(client, (change) => stepCalls.push({ name, references, change })));
      return stepCalls;
    });
    for (const stepCalls of callsByStep) calls.push(...stepCalls);
  }
  for (const batch of createValidationBatches(calls)) {
    const changes = batch.map(({ change }) => change);
    await client.changes.validateChanges({ project: 'projects/-', changes }).catch((error: unknown) => {
      const index = error instanceof BackspoolError ? Number(error.details.info?.metadata?.index) : Number.NaN;
      throw toResourceError(error, batch[index]?.name ?? 'Validating the file', NOTHING_CHANGED_HINT);
    });
  }
}

/** Executes `stages`, and returns the names of the updated fields for each resource that was created or updated. */
async function executePlan(client: Client, stages: readonly Stage[]): Promise<Map<string, string[]>> {
  const fieldsByChangedResource = new Map<string, string[]>();
  const formatProgressHint = (): string =>
    fieldsByChangedResource.size > 0
      ? `Changed before the error: ${[...fieldsByChangedResource.keys()].join(', ')}. Applying the file again is safe.`
      : NOTHING_CHANGED_HINT;
  for (const { phase, steps } of stages) {
    const executeStep = async (step: PlanStep): Promise<void> => {
      const fields = await step[phase]?.(client);
      if (step.action !== 'create' && !fields?.length) return;
      fieldsByChangedResource.set(step.name, (fieldsByChangedResource.get(step.name) ?? []).concat(fields ?? []));
    };
    await mapResources(steps, executeStep, formatProgressHint);
  }
  return fieldsByChangedResource;
}

/** Creates the resources of `config` that are missing, and updates the fields that it specifies. It deletes nothing. */
export async function applyConfig(client: Client, config: ResourceConfig, dryRun = false): Promise<ApplyResult[]> {
  const steps = await planConfig(client, config);
  const stages = listStages(steps);
  await validatePlan(client, stages);
  if (dryRun) return steps.map(({ name, action, fields }) => ({ name, action, fields }));
  const fieldsByChangedResource = await executePlan(client, stages);
  return steps.map(({ name, action }) => ({
    name,
    action: fieldsByChangedResource.has(name) ? action : 'none',
    fields: action === 'update' ? (fieldsByChangedResource.get(name) ?? []) : [],
  }));
}

export async function apply(options: GlobalOptions & { dryRun?: boolean }, path: string): Promise<void> {
  const results = await applyConfig(createCliClient(options), readConfig(path, options), options.dryRun);
  const formatAction = (action: ApplyResult['action']): string => {
    if (action === 'none') return 'unchanged';
    return options.dryRun ? `would ${action}` : `${action}d`;
  };
  const rows = results.map(({ name, action, fields }) => [name, formatAction(action), fields.join(', ')]);
  await printResult(options, results, formatTable(['RESOURCE', 'RESULT', 'FIELDS'], rows));
}
