/**
 * Puts each message of an export subscription in exactly one file, with a two-phase commit:
 *
 * 1. The job that holds the lease reads the cursors, and streams their backlog into an upload, which is invisible.
 * 2. It _prepares_ the file: one conditional write stores the upload and its effect on each cursor in the export record.
 * 3. It completes the upload, which makes the whole file visible at once.
 * 4. It advances the cursors, each at most once, and removes the file from the record.
 *
 * A job that takes over the lease first resolves the record's file. It aborts one that is not prepared, which the
 * previous holder can then never prepare, and repeats steps 3 and 4 for one that is. Cursors are therefore read only
 * when they reflect every visible file. No file is ever written twice, so its content need not be reproducible.
 */

import { hash } from 'node:crypto';
import { toBinary } from '@bufbuild/protobuf';
import pLimit from 'p-limit';
import { mapConcurrently } from '../../common/async.ts';
import { reportDamage } from '../../common/damage-reporting.ts';
import { hasStatus, ignoreNotFound } from '../../common/errors.ts';
import type { ExportStore, Upload } from '../../common/export-store.ts';
import { MINUTE } from '../../common/time.ts';
import { SubscriptionSchema } from '../../gen/google/pubsub/v1/pubsub_pb.ts';
import { StaleSubscriptionError } from '../delivery/cursor-command.ts';
import { type DeadLetterDependencies, forwardDueDeadLetters } from '../delivery/dead-letters.ts';
import { getMetricLabels } from '../delivery/policy.ts';
import { recordActivity } from '../delivery/subscription-scan.ts';
import { type ExportError, isAttached, type SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import type { DestinationStore } from '../push/destination-store.ts';
import type { SubscriptionStore } from '../resources/subscription-store.ts';
import type { Transformer } from '../transforms/transformer.ts';
import { advanceCursor } from './cursor-advance.ts';
import { ExportFailure, isBucketRejection, translateStoreErrors } from './export-failure.ts';
import { type ExportJob, getExportKey, scheduleExport } from './export-job.ts';
import {
  createExportRecordStore,
  ExportLease,
  type ExportRecordStore,
  LEASE_DURATION_MS,
  LeaseLostError,
  type PreparedFile,
} from './export-lease.ts';
import { formatFileName } from './file-names.ts';
import { type FilePlan, planFile } from './file-plan.ts';
import { FileWriter } from './file-writer.ts';
import { createEncoder, type EncoderDependencies } from './formats/create-encoder.ts';
import { type ExportSettings, getExportSettings } from './settings.ts';
import { COMPLETION_PERIOD_MS, resolveUpload } from './upload-resolution.ts';

export interface ExporterDependencies extends DeadLetterDependencies, EncoderDependencies {
  readonly subscriptions: SubscriptionStore;
  readonly destinations: DestinationStore;
  readonly transformer: Transformer;
  readonly shutdownSignal: AbortSignal;
  /** Called after each read of messages. */
  readonly limitGarbage?: () => void;
}

/** Bounds a worker's memory, however many export jobs it receives at once. */
const JOB_CONCURRENCY = 2;
/** A file is closed this long after its job arrived, which is well within the function's timeout. */
const MAX_JOB_DURATION_MS = 4 * MINUTE;

export class Exporter {
  private readonly dependencies: ExporterDependencies;
  private readonly store: ExportStore;
  private readonly records: ExportRecordStore;
  private readonly limitJobs = pLimit(JOB_CONCURRENCY);

  constructor(dependencies: ExporterDependencies, store: ExportStore) {
    this.dependencies = dependencies;
    this.store = store;
    this.records = createExportRecordStore(dependencies.runtime);
  }

  /** Writes the files that are due. If there is none, and nothing to recover or probe, it writes nothing. */
  runJob(job: ExportJob): Promise<void> {
    const { runtime, shutdownSignal } = this.dependencies;
    const deadlineMs = runtime.clock.getElapsedMs() + MAX_JOB_DURATION_MS;
    return this.limitJobs(async () => {
      if (shutdownSignal.aborted) return;
      if (deadlineMs - runtime.clock.getElapsedMs() < MAX_JOB_DURATION_MS / 2) return scheduleExport(runtime, job);
      await this.runUnlessHeld(job, deadlineMs).catch((error: unknown) => {
        // Log maintenance, or the record's due time, starts another job.
        if (!(error instanceof LeaseLostError || isOutdatedRead(error))) throw error;
      });
    });
  }

  private async runUnlessHeld(job: ExportJob, deadlineMs: number): Promise<void> {
    const { runtime } = this.dependencies;
    const { clock, config, telemetry } = runtime;
    const key = getExportKey(job);
    const record = await this.records.get(key);
    const remainingMs = (record?.value.dueAtMs ?? 0) - clock.now();
    // A due time far in the future was written by a skewed clock.
    const isEarly = remainingMs > 0 && remainingMs < 3 * Math.max(LEASE_DURATION_MS, config.maintenanceIntervalMs);
    if (isEarly && !job.isProbe) return;
    // The holder may have read the settings before the update that this probe is for.
    if (isEarly && record?.value.holderId) return scheduleExport(runtime, job, Math.ceil(remainingMs));
    if (record?.value.holderId) telemetry.markCoverage('export.lease-taken-over');
    if (record?.value.prepared) telemetry.markCoverage('export.prepared-file-recovered');
    const lease = new ExportLease(runtime, this.records, key, record);
    // A record is left by a job that failed or crashed, and which may have been a probe.
    const run = new ExportRun(
      this.dependencies,
      this.store,
      record ? { ...job, isProbe: true } : job,
      lease,
      deadlineMs,
    );
    if (record || (await run.hasWork())) await run.execute();
  }
}

const isOutdatedRead = (error: unknown): boolean =>
  error instanceof StaleSubscriptionError || hasStatus(error, 'OUT_OF_RANGE');

/** Changes with a seek, a pause, and any update that could affect a file's content or a failed message. */
function hashSettings({ resource, settings, epoch, paused }: SubscriptionMetadata): string {
  const resourceBytes = toBinary(SubscriptionSchema, { ...resource, labels: {} });
  return `${epoch} ${paused} ${settings.exportFormat} ${hash('sha256', resourceBytes, 'base64url').slice(0, 16)}`;
}

interface ActiveExport {
  readonly subscription: SubscriptionMetadata;
  readonly settings: ExportSettings;
  readonly plan: FilePlan;
}

/** One job's work on one subscription. */
class ExportRun {
  private readonly dependencies: ExporterDependencies;
  private readonly store: ExportStore;
  private readonly job: ExportJob;
  private readonly lease: ExportLease;
  /** On the monotonic clock. */
  private readonly deadlineMs: number;
  /** The result of the last `readSubscription`. */
  private subscription: SubscriptionMetadata | undefined;

  constructor(
    dependencies: ExporterDependencies,
    store: ExportStore,
    job: ExportJob,
    lease: ExportLease,
    deadlineMs: number,
  ) {
    this.dependencies = dependencies;
    this.store = store;
    this.job = job;
    this.lease = lease;
    this.deadlineMs = deadlineMs;
  }

  /** Needs no lease. If a file will be due before log maintenance enqueues the next job, it enqueues one for that time. */
  async hasWork(): Promise<boolean> {
    const active = await this.readActiveExport();
    if (!active) return false;
    if (this.needsProbe(active, 0) || active.plan.dueAtMs <= this.dependencies.runtime.clock.now()) return true;
    await this.scheduleNextJob(active.plan.dueAtMs);
    return false;
  }

  async execute(): Promise<void> {
    const { runtime } = this.dependencies;
    await this.lease.renew();
    try {
      await this.resolveFile({ isRecovery: true });
      const nextDueAtMs = await this.writeDueFiles();
      await this.lease.release();
      await this.scheduleNextJob(nextDueAtMs);
    } catch (error) {
      if (!(error instanceof ExportFailure)) throw error;
      await this.lease.releaseForRetry(runtime.config.maintenanceIntervalMs);
      runtime.telemetry.count('export_failures', 1, this.subscription && getMetricLabels(this.subscription));
      await this.storeExportError({ state: error.state, message: `The export is stopped. ${error.message}` }, error);
    }
  }

  /** Returns when the next file is due. */
  private async writeDueFiles(): Promise<number> {
    const { runtime, shutdownSignal } = this.dependencies;
    const { clock, config } = runtime;
    const stopAtMs = clock.getElapsedMs() + config.jobTimeBudgetMs;
    for (let fileCount = 0; ; fileCount++) {
      const active = await this.readActiveExport();
      if (!active) return Infinity;
      const { dueAtMs } = active.plan;
      if (dueAtMs > clock.now()) {
        if (this.needsProbe(active, fileCount)) await this.probe(active);
        return dueAtMs;
      }
      if ((fileCount > 0 && clock.getElapsedMs() > stopAtMs) || shutdownSignal.aborted) return dueAtMs;
      if (!(await this.writeFile(active))) return Infinity;
    }
  }

  /** Returns false if no cursor can advance. */
  private async writeFile({ subscription, settings, plan }: ActiveExport): Promise<boolean> {
    const { dependencies, lease } = this;
    const { runtime, subscriptions, shutdownSignal } = dependencies;
    const settingsHash = hashSettings(subscription);
    const writer = new FileWriter({
      ...dependencies,
      store: this.store,
      settings,
      encoder: await createEncoder(dependencies, subscription, settings),
      onUploadCreated: (upload) => this.recordUpload(upload),
      onProgress: async () => {
        await runtime.clock.sleep(0);
        dependencies.limitGarbage?.();
        if (lease.needsRenewal) {
          await lease.renew();
          if (!(await this.isCurrent(settingsHash))) return false;
        }
        return runtime.clock.getElapsedMs() < this.deadlineMs && !shutdownSignal.aborted;
      },
    });
    const { partReceipts, advances, damageError } = await writer
      .write(plan.partitions)
      .catch(async (error: unknown) => {
        await this.abortOwnUpload();
        throw error;
      });
    // The log of a subscription that has been deleted or detached may be purged, which is not damage.
    if (damageError && (await this.readSubscription())) {
      const { message } = reportDamage(runtime.telemetry, damageError, getMetricLabels(subscription));
      await subscriptions.setLastError(subscription.name, message);
    }
    if (advances.length === 0) return false;
    // A file that is not prepared is aborted, as after a seek, update, pause or deletion.
    if (await this.isCurrent(settingsHash)) {
      const completeUntilMs = runtime.clock.now() + COMPLETION_PERIOD_MS;
      const prepared = { partReceipts, epoch: subscription.epoch, completeUntilMs, advances };
      await lease.store({ ...lease.file, prepared });
    }
    await this.resolveFile();
    if (partReceipts.length > 0) await this.storeExportError(undefined);
    await recordActivity(dependencies, subscription).catch(ignoreNotFound);
    return true;
  }

  /** An upload that is not in the record has no parts, so it costs nothing if a crash abandons it. */
  private async recordUpload(upload: Upload): Promise<void> {
    await this.lease.store({ upload }).catch(async (error: unknown) => {
      await this.store.abortUpload(upload).catch(() => undefined);
      throw error;
    });
  }

  /** Also needed after a takeover, because a part that this job uploaded may have followed the successor's abort. */
  private async abortOwnUpload(): Promise<void> {
    const { upload } = this.lease.file;
    if (upload) await this.store.abortUpload(upload).catch(() => undefined);
  }

  /** Completes or aborts the record's file, if it has one, and removes it from the record. */
  private async resolveFile({ isRecovery = false } = {}): Promise<void> {
    const { store, lease } = this;
    const { runtime } = this.dependencies;
    const { upload, prepared } = lease.file;
    if (!upload && !prepared) return;
    if (isRecovery) await this.readSubscription();
    const isStored =
      !upload ||
      (await resolveUpload({ runtime, store, lease, isRecovery }, upload).catch(async (error: unknown) => {
        // A bucket that is no longer the destination may never be accessible again, and must not block the new one.
        const isDestination = this.subscription?.resource.cloudStorageConfig?.bucket === upload.bucket;
        if (isDestination || !isBucketRejection(error)) throw error;
        await this.abortOwnUpload();
        return false;
      }));
    if (prepared && isStored) await this.advanceCursors(prepared);
    else runtime.telemetry.markCoverage('export.file-aborted');
    if (upload && isStored) await translateStoreErrors(store.releaseUpload?.(upload) ?? Promise.resolve());
    await lease.store({});
  }

  private async advanceCursors({ epoch, advances }: PreparedFile): Promise<void> {
    const { dependencies, subscription } = this;
    const { cursors, runtime } = dependencies;
    // After a seek, the backlog is what that seek made it.
    if (subscription?.epoch !== epoch) return;
    await mapConcurrently(advances, async (advance) => {
      const subscriptionPartition = { subscription, partition: advance.partition };
      const { state, result: isApplied } = await cursors.run(subscriptionPartition, async (before, context) => {
        const outcome = await advanceCursor(before, context, advance);
        return { state: outcome.state, result: outcome };
      });
      if (isApplied) runtime.telemetry.count('acknowledged', advance.acknowledgedCount, getMetricLabels(subscription));
      await forwardDueDeadLetters(dependencies, subscriptionPartition, state, runtime.clock.now());
    });
  }

  /** A file that this job has written shows what a probe would. */
  private needsProbe({ subscription }: ActiveExport, fileCount: number): boolean {
    return subscription.exportError !== undefined || (fileCount === 0 && this.job.isProbe === true);
  }

  /** Checks the schema and the permission to write, and leaves no file. */
  private async probe({ subscription, settings }: ActiveExport): Promise<void> {
    const { clock, random } = this.dependencies.runtime;
    await createEncoder(this.dependencies, subscription, settings);
    const name = formatFileName(settings.config, clock.now(), random.nextToken());
    await this.recordUpload(await translateStoreErrors(this.store.createUpload(settings.config.bucket, name)));
    await this.resolveFile();
    await this.storeExportError(undefined);
  }

  /** Writes, and logs `cause`, only if the error has changed and the bucket has not. */
  private async storeExportError(exportError: ExportError | undefined, cause?: unknown): Promise<void> {
    const { dependencies, subscription } = this;
    if (cause && subscription?.exportError?.message !== exportError?.message)
      dependencies.runtime.telemetry.error('exporting', cause);
    const bucket = subscription?.resource.cloudStorageConfig?.bucket;
    if (!bucket || subscription.exportError?.message === exportError?.message) return;
    await dependencies.subscriptions
      .updateMetadata(
        subscription.name,
        ({ uid, resource }) =>
          uid === subscription.uid && resource.cloudStorageConfig?.bucket === bucket ? { exportError } : undefined,
        { isAdvisory: true },
      )
      .catch(ignoreNotFound);
  }

  private async scheduleNextJob(dueAtMs: number): Promise<void> {
    const { runtime } = this.dependencies;
    const delayMs = Math.max(0, Math.ceil(dueAtMs - runtime.clock.now()));
    if (delayMs < runtime.config.maintenanceIntervalMs)
      await scheduleExport(runtime, { ...this.job, isProbe: false }, delayMs);
  }

  private async readSubscription(): Promise<SubscriptionMetadata | undefined> {
    const subscription = await this.dependencies.subscriptions.find(this.job.subscriptionName);
    this.subscription = isAttached(subscription, this.job.subscriptionUid) ? subscription : undefined;
    return this.subscription;
  }

  private async isCurrent(settingsHash: string): Promise<boolean> {
    const subscription = await this.readSubscription();
    return subscription !== undefined && hashSettings(subscription) === settingsHash;
  }

  /** Returns undefined if the subscription is deleted, detached, paused or no longer exports. */
  private async readActiveExport(): Promise<ActiveExport | undefined> {
    const subscription = await this.readSubscription();
    const settings = subscription && !subscription.paused && getExportSettings(subscription);
    return settings
      ? { subscription, settings, plan: await planFile(this.dependencies, subscription, settings) }
      : undefined;
  }
}
