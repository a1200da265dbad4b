import { resolve } from 'node:path';
import { API_KEY_PARTITION } from '../../api/auth/api-keys.ts';
import { WILDCARD_PROJECT } from '../../api/auth/scopes.ts';
import { AUDIT_DAY_PREFIX, AUDIT_PREFIX } from '../../broker/maintenance/audit-store.ts';
import type { BrokerConfig } from '../../common/config.ts';
import { BackspoolError } from '../../common/errors.ts';
import type { Telemetry } from '../../common/runtime.ts';
import { ENTRY_PREFIX, isEntryWithMessages } from '../../log/entry.ts';
import { openDataDirectory } from '../../storage/local/data-directory.ts';
import type { Host } from '../host.ts';
import { createProcessHost } from './process-host.ts';

export type { Host } from '../host.ts';

/** What a `keys` command writes: the keys, and the audit events of resources that belong to no project. */
const KEY_STORE_PKS = new Set([
  API_KEY_PARTITION,
  `${AUDIT_PREFIX}#${WILDCARD_PROJECT}`,
  `${AUDIT_DAY_PREFIX}#${WILDCARD_PROJECT}`,
]);
const ITEM_LAYOUT = {
  sharedPks: KEY_STORE_PKS,
  externalPkPrefix: `${ENTRY_PREFIX}#`,
  hasMessages: isEntryWithMessages,
};

export interface LocalHostOptions {
  /** Created if it does not exist. */
  readonly dataDir: string;
  readonly telemetry: Telemetry;
  readonly config?: Partial<BrokerConfig> | undefined;
  /**
   * Opens `dataDir` without the server's exclusive lock, for a `keys` command. Only API keys and their audit events are
   * accessible, and compaction is blocked until this host closes.
   */
  readonly shared?: boolean | undefined;
}

/** Returns a `Telemetry` that delegates to `telemetry`, but drops errors while `shouldLog` returns false. */
function filterErrors(telemetry: Telemetry, shouldLog: () => boolean): Telemetry {
  return {
    count: (metric, value, labels) => telemetry.count(metric, value, labels),
    gauge: (metric, value, labels) => telemetry.gauge(metric, value, labels),
    markCoverage: (branch) => telemetry.markCoverage(branch),
    error(operation, error): void {
      if (shouldLog()) telemetry.error(operation, error);
    },
  };
}

/** Opens the embedded host: a journal, an index and blob files in `dataDir`, which one server at a time may use. */
export async function openLocalHost({ dataDir, telemetry, config, shared = false }: LocalHostOptions): Promise<Host> {
  const directory = resolve(dataDir);
  const storage = await openDataDirectory({ ...ITEM_LAYOUT, directory, shared, telemetry }).catch((cause: Error) => {
    if (cause instanceof BackspoolError) throw cause;
    const message = `The data directory ${directory} cannot be opened: ${cause.message}`;
    throw new BackspoolError('FAILED_PRECONDITION', message, { cause });
  });
  let isStorageClosed = false;
  // A job or call that outlasts the shutdown's timeout fails on the closed storage. It is resumed or retried after a restart.
  const runtimeTelemetry = filterErrors(telemetry, () => !isStorageClosed);
  const host = createProcessHost({ items: storage.items, blobs: storage.blobs, telemetry: runtimeTelemetry, config });
  const { runtime } = host;
  const stopController = new AbortController();
  let maintenanceLoop: Promise<void> | undefined;
  let closing: Promise<void> | undefined;

  async function close(): Promise<void> {
    stopController.abort();
    await host.close();
    await maintenanceLoop;
    isStorageClosed = true;
    await storage.close();
  }

  return {
    runtime,
    start(worker): void {
      host.start(worker);
      maintenanceLoop ??= storage.runMaintenance?.(stopController.signal, runtime);
    },
    close: () => (closing ??= close()),
  };
}
