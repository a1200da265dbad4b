import { once } from 'node:events';
import { resolve } from 'node:path';
import { setFlagsFromString } from 'node:v8';
import { type Server, startServer } from '../../hosts/local/server.ts';
import { CliError } from '../errors.ts';
import type { GlobalOptions } from '../global-options.ts';
import { readText } from '../input/text.ts';
import { createInterruptSignal, pluralize, printLines, quoteForShell } from '../terminal.ts';

interface ServeOptions extends GlobalOptions {
  readonly port: number;
  readonly host: string;
  readonly dataDir: string;
  readonly exportDir?: string;
  readonly config?: string;
  readonly auth?: boolean;
  readonly allowHost?: string[];
  readonly allowOrigin?: string[];
  /** In milliseconds. */
  readonly maxBatchDelay?: number;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
}

/** `startServer` does not set these, because it runs in the caller's process. */
const V8_FLAGS = [
  // Under load V8 would run a full collection several times a second: for a small growth of the heap, and for every 64 MB
  // of new buffers, which a minor collection can free.
  '--heap-growing-percent=400',
  '--external-memory-accounted-in-global-limit',
  // A batch's objects outlive a minor collection often enough to be allocated as old, where they would retain its buffers.
  '--no-allocation-site-pretenuring',
  // Most of the broker runs once for a whole batch, so by default it stays unoptimized for a million messages.
  '--invocation-count-for-maglev=50',
  '--minimum-invocations-after-ic-update=50',
];

function readTlsFiles({ tlsCert, tlsKey }: ServeOptions): { cert: string; key: string } | undefined {
  if (tlsCert && tlsKey) return { cert: readText(tlsCert), key: readText(tlsKey) };
  if (tlsCert || tlsKey) throw new CliError('TLS requires both --tls-cert and --tls-key.');
  return undefined;
}

function formatStartupBanner({ url, auth }: Server, { stack, dataDir, project }: ServeOptions): string[] {
  const storageFlag = stack ? `--stack ${quoteForShell(stack)}` : `--data-dir ${quoteForShell(dataDir)}`;
  const isEmulatorCompatible = url.startsWith('http:') && !auth;
  return [
    `Backspool is listening on ${url}`,
    `  Data:            ${stack ? `stack ${stack}` : resolve(dataDir)}`,
    `  Console:         ${url}/console#/${project}`,
    ...(isEmulatorCompatible ? [`  Google clients:  export PUBSUB_EMULATOR_HOST=${url.slice('http://'.length)}`] : []),
    `  Command line:    export BACKSPOOL_ENDPOINT=${url}`,
    ...(auth ? [`  Keys are needed: backspool keys create ${storageFlag}`] : []),
  ];
}

export async function serve(options: ServeOptions): Promise<void> {
  const { port, host, stack, dataDir, auth, config: configFile, maxBatchDelay: maxBatchDelayMs } = options;
  if (!stack && options.key !== process.env.BACKSPOOL_KEY) {
    throw new CliError(
      '--key is only for a gateway, with --stack.',
      'To make a local server require keys, add --auth.',
    );
  }
  if (!stack && maxBatchDelayMs !== undefined) {
    throw new CliError(
      '--max-batch-delay is only for a gateway, with --stack.',
      'A local server never delays a write.',
    );
  }
  if (stack && options.exportDir !== undefined)
    throw new CliError('--export-dir is only for a local server.', 'A stack exports to the buckets that CDK declares.');
  setFlagsFromString(V8_FLAGS.join(' '));
  const applyConfigFile = configFile
    ? (await import('./serve-config.ts')).prepareConfig(configFile, options)
    : undefined;
  const interrupted = once(createInterruptSignal(), 'abort');
  const configLines: string[] = [];
  const server = await startServer({
    async beforeListen(broker) {
      const results = await applyConfigFile?.(broker);
      const changedCount = results?.filter(({ action }) => action !== 'none').length;
      if (results)
        configLines.push(
          `  Configuration:   ${pluralize(results.length, 'resource')} in ${configFile}, ${changedCount} changed`,
        );
    },
    port,
    host,
    auth,
    tls: readTlsFiles(options),
    config: maxBatchDelayMs === undefined ? {} : { maxBatchDelayMs },
    allowedHosts: options.allowHost,
    allowedOrigins: options.allowOrigin,
    ...(stack ? { stack, key: options.key?.trim() } : { dataDir, exportDir: options.exportDir }),
  });
  try {
    const lines = [...formatStartupBanner(server, options), ...configLines];
    await printLines(options.json ? [JSON.stringify({ url: server.url, port: server.port })] : lines);
    await interrupted;
  } finally {
    await server.close();
  }
}
