// Minifies a chunk so that stack traces still name Backspool's functions. esbuild's `keepNames` cannot be limited to some
// modules, and it adds a call to the creation of every closure.
import type { OutputFile } from 'esbuild';
import { minify } from 'oxc-minify';

/** Matches before each module of an unminified chunk, where esbuild writes the module's path in a comment. */
const MODULE_START_PATTERN = /^(?=\/\/ \S+\.[cm]?[jt]s$)/m;
const TOP_LEVEL_FUNCTION_PATTERN = /^(?:async )?function\*? (\w+)/gm;
/** Matches the classes and functions that are not hoisted to the start of the chunk. */
const UNHOISTED_PATTERN = /\bclass (\w+)|^ +(?:async )?function\*? (\w+)|(\w+) = (?:class\b|(?:async )?\(.*\) =>)/gm;

const isOwnModule = (code: string): boolean => /^\/\/ (lib|functions)\//.test(code);

function findNames(code: string, pattern: RegExp): string[] {
  return [...new Set([...code.matchAll(pattern)].map((match) => match.slice(1).join('')))];
}

/** Turns `#name()` methods into `_name()`, because the minifier renames every private member. */
function exposePrivateMethods(code: string): string {
  const names = findNames(code, /^ +(?:async )?\*?#(\w+)\(/gm);
  return code.replace(/(?<=[. *])#(\w+)/g, (member, name) => (names.includes(name) ? `_${name}` : member));
}

/** A single character above U+00FF would make V8 store the whole source with two bytes for each character. */
function escapeNonAscii(code: string): string {
  return code.replace(/[\u0080-\uffff]/g, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`);
}

export async function minifyChunk(
  { path, text }: Pick<OutputFile, 'path' | 'text'>,
  target: string,
): Promise<Pick<OutputFile, 'path' | 'text'>> {
  const modules = text
    .split(MODULE_START_PATTERN)
    .map((code) => (isOwnModule(code) ? exposePrivateMethods(code) : code));
  const ownCode = modules.filter(isOwnModule).join('');
  // Each name then occurs once, as a key, and every reference to the function is shortened.
  const restoreNames = `for (const [value, target] of Object.entries({ ${findNames(ownCode, TOP_LEVEL_FUNCTION_PATTERN)} }))
    Object.defineProperty(target, 'name', { value });\n`;
  const { code, errors } = await minify(path, restoreNames + modules.join(''), {
    module: true,
    compress: { target, keepNames: { function: true, class: true } },
    mangle: { reserved: findNames(ownCode, UNHOISTED_PATTERN) },
  });
  if (errors.length > 0) throw new Error(`Cannot minify ${path}: ${errors.map(({ message }) => message).join('; ')}`);
  return { path, text: escapeNonAscii(code) };
}
