import { backOff, retryTransient } from '../../common/async.ts';
import { hasStatus } from '../../common/errors.ts';
import type { ItemKey } from '../../common/ports.ts';
import type { Runtime } from '../../common/runtime.ts';
import { createContentionError, MAX_CONFLICTS } from '../../storage/record-store.ts';
import type { MetadataReader } from '../metadata/metadata-reader.ts';
import { isAttached, type SubscriptionMetadata } from '../metadata/resource-metadata.ts';
import { type CommandOptions, type CursorCommand, getStateInEpoch, StaleSubscriptionError } from './cursor-command.ts';
import type { CursorPages } from './cursor-pages.ts';
import {
  type CursorRecordStore,
  type CursorRecord as ExistingRecord,
  getReferencedPageIds,
  haveSamePages,
} from './cursor-records.ts';
import type { CursorRepairer } from './cursor-repairs.ts';
import { type CursorState, countExhausted, getWorkDueAtMs } from './cursor-state.ts';
import { type DeliveryPolicy, getPolicy, hasSameFailurePolicy } from './policy.ts';
import type { SubscriptionPartition } from './subscription-partition.ts';
import { getCursorKey } from './subscription-partition.ts';

/** Undefined if the cursor has never been written, or has been deleted. */
type CursorRecord = ExistingRecord | undefined;

export interface QueuedCommand {
  readonly subscriptionPartition: SubscriptionPartition;
  readonly command: CursorCommand<unknown>;
  readonly options: CommandOptions;
  resolve(result: unknown): void;
  reject(error: unknown): void;
}

/** The inputs of one attempt to commit a batch of commands. */
interface CommitAttempt {
  readonly key: ItemKey;
  /** That of the batch's last command. Commands share a cursor, but may hold different subscription metadata. */
  readonly subscriptionPartition: SubscriptionPartition;
  readonly commands: readonly QueuedCommand[];
  /** The record that the commands are applied to, and that the write is conditional on. */
  readonly base: CursorRecord;
  readonly pages: CursorPages;
}

/** The effect of a batch of commands in memory, before the cursor is written. */
interface AppliedBatch {
  readonly state: CursorState | undefined;
  /** One for each command: resolves or rejects its promise. Called only once `state` is durable. */
  readonly completions: readonly (() => void)[];
  /** The commands for which `needsCurrentPolicy` is true. */
  readonly policyDependent: readonly QueuedCommand[];
  /** A command could not read a page or the log, or the spill failed. Only the latter fails the whole batch. */
  readonly failure: { readonly error: unknown; readonly failsBatch: boolean } | undefined;
}

type CommitOutcome =
  | { readonly kind: 'committed' }
  /** Another worker wrote the cursor first. */
  | { readonly kind: 'conflict'; readonly current: CursorRecord }
  /** Before the write, `base` was found to be replaced: by a repair, or by another worker. */
  | { readonly kind: 'baseReplaced'; readonly current: CursorRecord }
  /** `staleCommands` ran under a policy that has since changed, so they must be rejected. */
  | { readonly kind: 'policyChanged'; readonly staleCommands: readonly QueuedCommand[] };

const COMMITTED: CommitOutcome = { kind: 'committed' };

/** Commits a batch of commands: a read, the commands in memory, and a write that is conditional on the version read. */
export class CursorCommitter {
  private readonly runtime: Runtime;
  private readonly subscriptionReader: MetadataReader<SubscriptionMetadata>;
  private readonly records: CursorRecordStore;
  private readonly repairer: CursorRepairer;

  constructor(
    runtime: Runtime,
    subscriptionReader: MetadataReader<SubscriptionMetadata>,
    records: CursorRecordStore,
    repairer: CursorRepairer,
  ) {
    this.runtime = runtime;
    this.subscriptionReader = subscriptionReader;
    this.records = records;
    this.repairer = repairer;
  }

  /** Reads the cursor and commits `commands`. If that fails, it rejects them. */
  async commitBatch(key: ItemKey, commands: readonly QueuedCommand[], isImmediate: boolean): Promise<void> {
    // A prefetch may predate the other commands' calls, and so lack the lease that one of them acknowledges. That
    // command would change nothing, so no write conflict would reveal the stale read.
    const prefetched = isImmediate ? commands[0]?.options.prefetched : undefined;
    try {
      await this.commit(key, commands, await (prefetched?.pk === key.pk ? prefetched.read : this.records.get(key)));
    } catch (error) {
      for (const { reject } of commands) reject(error);
    }
  }

  /** Calls `tryCommit` until the batch is committed or none of its commands remain. */
  private async commit(key: ItemKey, batch: readonly QueuedCommand[], initialBase: CursorRecord): Promise<void> {
    let commands = batch;
    let base = initialBase;
    for (let retryCount = 0; retryCount < MAX_CONFLICTS; retryCount++) {
      const subscriptionPartition = commands.at(-1)?.subscriptionPartition;
      if (!subscriptionPartition) return;
      const pages = this.records.createPages(key, base);
      const outcome = await this.tryCommit({ key, subscriptionPartition, commands, base, pages });
      if (outcome.kind === 'committed') return;

      if (outcome.kind === 'policyChanged') {
        commands = rejectStaleCommands(commands, outcome.staleCommands);
        // `collectGarbage` is unsafe here: `base` says nothing about the pages of another worker's next revision.
        await pages
          .deleteWrittenPages()
          .catch((error: unknown) => this.runtime.telemetry.error('deleting unreferenced cursor pages', error));
        continue;
      }
      base = outcome.current;
      await this.collectGarbage(pages, undefined, base);
      // The first conflict is retried at once, on the record that the failed write returned.
      if (outcome.kind === 'conflict' && retryCount > 0) {
        await backOff(this.runtime, retryCount + 2);
        base = await this.records.get(key);
      }
    }
    throw createContentionError(batch[0]?.subscriptionPartition.subscription.name ?? key);
  }

  /** Applies the commands, validates the result, writes it if it differs from `base`, and completes the commands. */
  private async tryCommit(attempt: CommitAttempt): Promise<CommitOutcome> {
    const applied = await this.spillToPages(attempt, await this.applyWithRetirementCheck(attempt));
    const retryOutcome = await this.validateBatch(attempt, applied);
    if (retryOutcome) return retryOutcome;
    const { state, completions } = applied;
    const outcome = state && state !== attempt.base?.value ? await this.writeState(attempt, state) : COMMITTED;
    if (outcome.kind === 'committed') for (const complete of completions) complete();
    return outcome;
  }

  /** As `applyCommands`, but verifies the default backlog of a cursor that the batch would write first in its epoch. */
  private async applyWithRetirementCheck(attempt: CommitAttempt): Promise<AppliedBatch> {
    const { subscriptionPartition, commands, base } = attempt;
    const applied = await this.applyCommands(attempt, base?.value);
    const usesDefaultBacklog =
      (base?.value.epoch ?? 0) < subscriptionPartition.subscription.epoch &&
      applied.state?.epoch === subscriptionPartition.subscription.epoch &&
      !commands[0]?.options.initialBacklog;
    const retiredState =
      usesDefaultBacklog && (await this.repairer.findRetiredState(subscriptionPartition, base?.value));
    if (!retiredState) return applied;
    this.runtime.telemetry.markCoverage('cursor.partition-retired');
    return this.applyCommands(attempt, retiredState);
  }

  /** Runs the commands in order, in memory. A command that throws leaves the state as it was. */
  private async applyCommands(
    { commands, pages }: CommitAttempt,
    initial: CursorState | undefined,
  ): Promise<AppliedBatch> {
    const { clock } = this.runtime;
    const completions: (() => void)[] = [];
    const policyDependent: QueuedCommand[] = [];
    let state = initial;
    let failure: AppliedBatch['failure'];
    for (const queued of commands) {
      const { subscriptionPartition, command, options, resolve, reject } = queued;
      try {
        const before = getStateInEpoch(state, subscriptionPartition, options.initialBacklog);
        const policy = getPolicy(subscriptionPartition.subscription);
        const outcome = await command(before, { policy, nowMs: Math.floor(clock.now()), pages });
        // An absent cursor is created only by a change or an initial backlog, so that an idle pull writes nothing.
        if (state || options.initialBacklog || outcome.state !== before) state = outcome.state;
        if (needsCurrentPolicy(before, outcome.state, policy)) policyDependent.push(queued);
        completions.push(() => resolve(outcome.result));
      } catch (error) {
        if (hasStatus(error, 'DATA_LOSS', 'OUT_OF_RANGE')) failure = { error, failsBatch: false };
        completions.push(() => reject(error));
      }
    }
    return { state, completions, policyDependent, failure };
  }

  /** Writes the pages that keep a changed cursor small. They take effect only if the cursor write succeeds. */
  private async spillToPages({ base, pages }: CommitAttempt, applied: AppliedBatch): Promise<AppliedBatch> {
    if (!applied.state || applied.state === base?.value) return applied;
    try {
      return { ...applied, state: await pages.spill(applied.state, this.runtime.clock.now()) };
    } catch (error) {
      return { ...applied, failure: { error, failsBatch: true } };
    }
  }

  /** Returns the reason to retry instead of writing `applied`, or undefined if it may be written. */
  private async validateBatch(attempt: CommitAttempt, applied: AppliedBatch): Promise<CommitOutcome | undefined> {
    const { key, subscriptionPartition, base } = attempt;
    const { policyDependent, failure } = applied;
    if (
      this.needsVerification(attempt, applied) &&
      (await this.repairIfInconsistent(subscriptionPartition, base, failure?.error))
    ) {
      return { kind: 'baseReplaced', current: await this.records.get(key) };
    }

    if (policyDependent.length > 0) {
      const staleCommands = await this.findStaleCommands(subscriptionPartition.subscription.name, policyDependent);
      if (staleCommands.length > 0) return { kind: 'policyChanged', staleCommands };
    }

    if (!failure) return undefined;
    // A page or log entry may be missing only because another worker has advanced the cursor since `base` was read.
    const current = await this.records.get(key);
    if (current?.version !== base?.version) {
      this.runtime.telemetry.markCoverage('cursor.read-outdated');
      return { kind: 'baseReplaced', current };
    }
    if (failure.failsBatch) throw failure.error;
    return undefined;
  }

  /** Writes `state` on condition that the cursor is still `base`, and deletes the pages that it no longer references. */
  private async writeState(attempt: CommitAttempt, state: CursorState): Promise<CommitOutcome> {
    const { key, subscriptionPartition, commands, base, pages } = attempt;
    const { subscription } = subscriptionPartition;
    // Revision 1 may be a deleted cursor that a stalled worker has re-created and not yet deleted again (see below).
    if (base?.revision === 1 && !(await this.isStillAttached(subscription)))
      throw new StaleSubscriptionError(subscription.name);

    const isExactlyOnce = commands.some((queued) => getPolicy(queued.subscriptionPartition.subscription).isExactlyOnce);
    const value: CursorState = {
      ...this.repairer.addTailEntryTime(subscriptionPartition, state, base?.value),
      dueAtMs: getWorkDueAtMs(state, getPolicy(subscription)),
      isExactlyOnce: isExactlyOnce || undefined,
    };
    const result = await this.records.write(subscriptionPartition, value, base, pages);
    if (!result.written) {
      this.runtime.telemetry.markCoverage('cursor.conflict');
      return { kind: 'conflict', current: result.current };
    }

    // A cursor is absent both before its first use and after its subscription's deletion. Undo the write in the latter.
    if (!base && !(await this.isStillAttached(subscription))) {
      await this.records.delete(key.pk);
      throw new StaleSubscriptionError(subscription.name);
    }
    if (pages.hasWrittenPages || (base && !haveSamePages(base, result.record)))
      await this.collectGarbage(pages, base, result.record);
    return COMMITTED;
  }

  /**
   * Whether `base` must be compared with its log and metadata before the write. An ack or nack alone needs no
   * verification: it takes no messages from the log, and a later repair overrides it.
   */
  private needsVerification({ subscriptionPartition, commands, base }: CommitAttempt, applied: AppliedBatch): boolean {
    const before = base?.value;
    if (before?.lostFromOffset !== undefined) return true;
    if (applied.failure || (before && before.epoch > subscriptionPartition.subscription.epoch)) return true;
    if (!before || this.repairer.isVerified(subscriptionPartition)) return false;
    const after = applied.state ?? before;
    return (
      after.undelivered !== before.undelivered ||
      after.transfer !== before.transfer ||
      commands.some(({ options }) => options.mustVerify)
    );
  }

  /** Returns false if `base` is consistent. Otherwise it has been replaced, by its repair or by another worker. */
  async repairIfInconsistent(
    subscriptionPartition: SubscriptionPartition,
    base: CursorRecord,
    error?: unknown,
  ): Promise<boolean> {
    const key = getCursorKey(subscriptionPartition);
    const pages = this.records.createPages(key, base);
    const repair = await this.repairer.findRepair(subscriptionPartition, base?.value, pages, error);
    if (!repair) return false;
    const dueAtMs = getWorkDueAtMs(repair.state, getPolicy(subscriptionPartition.subscription));
    const result = await this.records.write(subscriptionPartition, { ...repair.state, dueAtMs }, base, pages);
    if (result.written) this.repairer.report(subscriptionPartition, repair);
    await this.collectGarbage(pages, base, result.written ? result.record : result.current);
    return true;
  }

  /** Rereads the subscription, so that a stalled worker can't apply a policy that a pause or update has replaced. */
  private async findStaleCommands(
    subscriptionName: string,
    commands: readonly QueuedCommand[],
  ): Promise<QueuedCommand[]> {
    const current = await this.subscriptionReader.readUnreconciled(subscriptionName);
    const staleCommands = commands.filter(
      ({ subscriptionPartition }) => !current || !hasSameFailurePolicy(current, subscriptionPartition.subscription),
    );
    if (staleCommands.length > 0) this.runtime.telemetry.markCoverage('cursor.policy-outdated');
    return staleCommands;
  }

  private async isStillAttached({ name, uid }: SubscriptionMetadata): Promise<boolean> {
    // A failure after the cursor's first write would leave a lease that nobody holds until its deadline.
    return isAttached(await retryTransient(this.runtime, () => this.subscriptionReader.readUnreconciled(name)), uid);
  }

  /** Never rejects: an unreferenced page only wastes storage. */
  private collectGarbage(pages: CursorPages, replaced: CursorRecord, latest: CursorRecord): Promise<void> {
    return pages
      .collectGarbage(getReferencedPageIds(replaced), getReferencedPageIds(latest))
      .catch((error: unknown) => this.runtime.telemetry.error('deleting unreferenced cursor pages', error));
  }
}

/** Rejects `staleCommands`, and returns the rest of `commands`. */
function rejectStaleCommands(
  commands: readonly QueuedCommand[],
  staleCommands: readonly QueuedCommand[],
): QueuedCommand[] {
  for (const { subscriptionPartition, reject } of staleCommands) {
    reject(new StaleSubscriptionError(subscriptionPartition.subscription.name));
  }
  return commands.filter((queued) => !staleCommands.includes(queued));
}

/**
 * Whether the change from `before` to `after` is unsafe under an outdated `policy`: it exhausts a message's attempts,
 * or it changes an exactly-once cursor without exactly-once delivery.
 */
function needsCurrentPolicy(before: CursorState, after: CursorState, policy: DeliveryPolicy): boolean {
  if (after === before) return false;
  if (before.isExactlyOnce && !policy.isExactlyOnce) return true;
  return policy.maxAttempts !== undefined && countExhausted(after) > countExhausted(before);
}
