/** The topic of a subscription or snapshot whose topic has been deleted. */
export const DELETED_TOPIC = '_deleted-topic_';

/** Returns `projects/PROJECT` for the resource `name`. */
export function getProjectName(name: string): string {
  const endIndex = name.indexOf('/', name.indexOf('/') + 1);
  return endIndex < 0 ? name : name.slice(0, endIndex);
}
