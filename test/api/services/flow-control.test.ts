import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { FlowControl } from '../../../lib/api/services/flow-control.ts';

const LIMITS = { messageCount: 1000, byteCount: 1e6 };

function createFlowControl(limits = LIMITS, maxBatchDelayMs = 0) {
  let listener;
  const broker = {
    runtime: { clock: { getElapsedMs: () => 0 }, config: { maxBatchDelayMs } },
    onLeasesEnded(_name, onEnded) {
      listener = onEnded;
      return () => {};
    },
  };
  const flowControl = new FlowControl(broker, 'subscription', limits, new AbortController().signal);
  return { flowControl, endLease: (prefix, offsets) => listener([{ prefix, offsets }]) };
}

const createDeliveries = (ackIdPrefix, offsets) =>
  offsets.map((offset) => ({ ackIdPrefix, offset, message: new Uint8Array(offset % 4) }));

test('acks release exactly their own permits, in any order and even if they are repeated or unknown', async () => {
  const offsets = fc.array(fc.nat(30), { maxLength: 20 });
  const steps = fc.array(fc.record({ isDelivery: fc.boolean(), prefix: fc.constantFrom('a.', 'b.', 'c.'), offsets }));
  const property = fc.asyncProperty(steps, async (actions) => {
    const { flowControl, endLease } = createFlowControl();
    const outstanding = new Map();
    for (const { isDelivery, prefix, offsets } of actions) {
      if (!isDelivery) {
        endLease(prefix, offsets);
        outstanding.set(prefix, outstanding.get(prefix)?.difference(new Set(offsets)) ?? new Set());
      } else if (offsets.length > 0) {
        const sortedOffsets = [...new Set(offsets)].sort((a, b) => a - b);
        flowControl.addDeliveries(createDeliveries(prefix, sortedOffsets));
        outstanding.set(prefix, new Set(offsets));
      }
      const sizes = [...outstanding.values()].flatMap((remaining) => [...remaining].map((offset) => offset % 4));
      expect(await flowControl.waitForPermits()).toEqual({
        messageCount: LIMITS.messageCount - sizes.length,
        byteCount: sizes.reduce((remainder, size) => remainder - size, LIMITS.byteCount),
      });
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test.each([
  ['few messages are outstanding', 49, 1, 0],
  ['the lease is small', 200, 10, 4],
  ['the lease is small and many messages are outstanding', 900, 10, 10],
  ['the lease is large', 200, 51, 0],
  ['the stream is near its limit', 990, 10, 0],
])('the delay before the next lease, if %s', (_, outstandingCount, leasedCount, expectedMs) => {
  const { flowControl } = createFlowControl();
  flowControl.addDeliveries(createDeliveries('a.', [...Array(outstandingCount).keys()]));
  expect(flowControl.getLeaseDelayMs(leasedCount)).toBe(expectedMs);
});

test('a stream near its byte limit does not delay the next lease', () => {
  const { flowControl } = createFlowControl({ messageCount: 1000, byteCount: 350 });
  flowControl.addDeliveries(createDeliveries('a.', [...Array(200).keys()]));
  expect([flowControl.getLeaseDelayMs(10), flowControl.getLeaseDelayMs(5)]).toEqual([0, 4]);
});

test("a gateway's stream does not delay the next lease", () => {
  const { flowControl } = createFlowControl(LIMITS, 250);
  flowControl.addDeliveries(createDeliveries('a.', [...Array(200).keys()]));
  expect(flowControl.getLeaseDelayMs(10)).toBe(0);
});
