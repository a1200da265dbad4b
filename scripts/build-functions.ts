// Bundles each file in functions/ into dist/functions/NAME/, which the construct deploys as it is.
import { cpSync, readdirSync, rmSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { basename, resolve } from 'node:path';
import { build, type Metafile, type Plugin } from 'esbuild';
import { SANDBOX_WORKER_PATH } from './build-sandbox.ts';
import { replaceBuiltinImports, trimDescriptorsPlugin } from './cold-start.ts';
import { minifyChunk } from './minify.ts';
import { writeOutput } from './output.ts';

/** AWS runs the functions on Node 26, and emulators on Node 24: see `getLambdaRuntime` in infra/emulator.ts. */
const TARGET = 'node24';

/**
 * Maps each lazily imported package, or module of lib/, to the functions that use it. The other functions' bundles omit
 * it, and whatever only it imports.
 */
const optionalPackages: Record<string, string[]> = {
  // Lambda passes credentials in environment variables, which the SDK's provider chain checks first.
  '@aws-sdk/credential-provider-http': [],
  '@aws-sdk/credential-provider-ini': [],
  '@aws-sdk/credential-provider-process': [],
  '@aws-sdk/credential-provider-sso': [],
  '@aws-sdk/credential-provider-web-identity': [],
  '@smithy/credential-provider-imds': [],
  '@aws-sdk/client-cloudformation': [],
  './lib/broker/push/delivery-credentials.ts': ['push'],
  './lib/broker/push/http-sender.ts': ['push'],
  './lib/broker/push/jose-subset.ts': ['push'],
  './lib/broker/push/lambda-sender.ts': ['push'],
  './lib/broker/push/sqs-sender.ts': ['push'],
  './lib/broker/search/query.ts': ['admin', 'consume', 'jobs'],
  // Only the SDK's browser code imports it, but esbuild emits a chunk even for an unreachable dynamic import.
  bowser: [],
};

/** Every other function gets a copy of the sandbox, which it reads only when it runs a transform. */
const functionsWithoutSandbox = ['ack', 'seek', 'sweeper', 'keys'];

/**
 * Marks the AWS SDK's schema definitions as pure, so that tree shaking drops those of unused operations. Their computed
 * property keys otherwise count as side effects.
 */
const pureSdkSchemasPlugin: Plugin = {
  name: 'pure-sdk-schemas',
  setup({ onLoad }): void {
    onLoad({ filter: /@aws-sdk[\\/].*[\\/]schemas_\d+\.js$/ }, async ({ path }) => ({
      contents: (await readFile(path, 'utf8')).replace(
        /^((?:export )?var [\w$]+ = )(\[[^;]*\]);$/gm,
        '$1/* @__PURE__ */ (() => $2)();',
      ),
    }));
  },
};

async function bundleFunction(name: string): Promise<Metafile> {
  const outdir = `dist/functions/${name}`;
  const { outputFiles, metafile } = await build({
    entryPoints: { index: `functions/${name}.ts` },
    outdir,
    outExtension: { '.js': '.mjs' },
    bundle: true,
    splitting: true,
    plugins: [pureSdkSchemasPlugin, trimDescriptorsPlugin],
    write: false,
    metafile: true,
    platform: 'node',
    target: TARGET,
    format: 'esm',
    mainFields: ['module', 'main'],
    external: Object.keys(optionalPackages).filter((packageName) => !optionalPackages[packageName]?.includes(name)),
    define: { 'import.meta.sandboxWorkerPath': JSON.stringify(`./${SANDBOX_WORKER_PATH}`) },
    // Bundled CommonJS packages require Node's own modules.
    banner: { js: "const require=globalThis.process.getBuiltinModule('node:module').createRequire(import.meta.url);" },
    logLevel: 'warning',
  });
  writeOutput(
    await Promise.all(
      outputFiles.map(({ path, text }) => minifyChunk({ path, text: replaceBuiltinImports(text) }, TARGET)),
    ),
  );
  if (!functionsWithoutSandbox.includes(name))
    cpSync(`dist/${SANDBOX_WORKER_PATH}`, `${outdir}/${SANDBOX_WORKER_PATH}`);
  const outputPaths = new Set(outputFiles.map(({ path }) => path));
  for (const file of readdirSync(outdir)) {
    if (file.endsWith('.mjs') && !outputPaths.has(resolve(outdir, file)))
      rmSync(resolve(outdir, file), { force: true });
  }
  return metafile;
}

export function buildFunctions(): Promise<Metafile[]> {
  return Promise.all(readdirSync('functions').map((file) => bundleFunction(basename(file, '.ts'))));
}
