import { type BackspoolError, invalidArgument } from '../../common/errors.ts';
import type { Random } from '../../common/runtime.ts';
import { truncate } from '../../common/text.ts';

export type Collection = 'topics' | 'subscriptions' | 'snapshots' | 'schemas';

/** More permissive than Google Cloud, because tests written for its emulator use arbitrary project IDs. */
const PROJECT_PATTERN = /^projects\/\w[\w.:~+%-]{0,99}$/;
const RESOURCE_NAME_PATTERN = /^(projects\/[^/]*)\/([^/]*)\/([^/]*)$/;
const ID_PATTERN = /^(?!goog)[a-z][\w.~+%-]{2,254}$/i;
const ID_RULE = 'An ID has 3 to 255 letters, digits or "-_.~+%", starts with a letter and does not start with "goog".';

/** Truncates client input that an error quotes, because gRPC sends the error in a size-limited trailer. */
export function truncateInput(text: string): string {
  return truncate(text, 400);
}

export function createInvalidNameError(name: string, rule: string): BackspoolError {
  return invalidArgument(`Invalid resource name given (name=${truncateInput(name)}). ${rule}`);
}

export function validateProjectName(name: string): string {
  if (PROJECT_PATTERN.test(name)) return name;
  throw createInvalidNameError(
    name,
    'Expected projects/PROJECT, where PROJECT has 1 to 100 letters, digits or "-_.:~+%".',
  );
}

/** The hot methods repeat one name. Returning the same string also saves the caches from hashing it again. */
const lastValidNames: Partial<Record<Collection, string>> = {};

/** Returns `name` if it has the form `projects/PROJECT/${collection}/ID`, and throws otherwise. */
export function validateResourceName(name: string, collection: Collection): string {
  const lastValidName = lastValidNames[collection];
  if (name === lastValidName) return lastValidName;
  const [, project = '', kind, id = ''] = RESOURCE_NAME_PATTERN.exec(name) ?? [];
  if (!PROJECT_PATTERN.test(project) || kind !== collection) {
    throw createInvalidNameError(name, `Expected projects/PROJECT/${collection}/ID.`);
  }
  if (!ID_PATTERN.test(id)) throw createInvalidNameError(name, ID_RULE);
  lastValidNames[collection] = name;
  return name;
}

export const validateTopicName = (name: string): string => validateResourceName(name, 'topics');
export const validateSubscriptionName = (name: string): string => validateResourceName(name, 'subscriptions');
export const validateSnapshotName = (name: string): string => validateResourceName(name, 'snapshots');

/** Generates a name in `collection`, in the project of `relatedName`, for a create request without a name. */
export function generateName(relatedName: string, collection: Collection, random: Random): string {
  return `${relatedName.split('/', 2).join('/')}/${collection}/${collection.slice(0, -1)}-${random.nextToken()}`;
}
