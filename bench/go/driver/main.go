// Command driver loads one broker and prints what it measured as JSON. Every broker gets the same workload:
// batches are published with a fixed number in flight, while a consumer receives and acknowledges each message.
package main

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"flag"
	"log"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

var (
	kind       = flag.String("kind", "stream", "stream or pull for Pub/Sub's API, client for Google's library, or jetstream")
	address    = flag.String("address", "", "host:port")
	name       = flag.String("name", "bench", "the ID of the topic and subscription to create")
	count      = flag.Int64("count", 100_000, "messages to publish, a multiple of -batch")
	size       = flag.Int("size", 1000, "bytes in a message")
	batch      = flag.Int("batch", 100, "messages in a publish, a pull and an ack")
	inFlight   = flag.Int("in-flight", 4, "batches in flight")
	rate       = flag.Int("rate", 0, "if set, publish this many single messages per second and report their latency")
	maxPending = flag.Int("max-pending", 0, "if set, pass single messages to the library, with this many in flight")
	keyCount   = flag.Int64("keys", 0, "ordering keys, for -kind=client")
	drain      = flag.String("drain", "", "if set, only consume this existing subscription, until killed")
	timeout    = flag.Duration("timeout", time.Minute, "how long to wait for messages after the last publish")
)

type broker interface {
	// publish returns once the broker has confirmed every message.
	publish(messages [][]byte)
	// consume starts a consumer, which calls received for each message and acked as acknowledgements are sent.
	consume(received func(data []byte), acked func(count int))
	// flushAcks returns once the broker has processed every acknowledgement that was sent.
	flushAcks()
	// deleteResources deletes what the run created, so that it costs the broker nothing during later runs.
	deleteResources()
}

type result struct {
	Seconds float64 `json:"seconds"`
	P50Ms   float64 `json:"p50Ms"`
	P99Ms   float64 `json:"p99Ms"`
	// CPUSeconds is the CPU time of the driver process.
	CPUSeconds float64 `json:"cpuSeconds"`
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	exitOnError(err)
	return value
}

func newRandomBatch() [][]byte {
	messages := make([][]byte, *batch)
	for i := range messages {
		messages[i] = make([]byte, *size)
		rand.Read(messages[i])
	}
	return messages
}

// publishBatches publishes count messages, with inFlight batches at a time.
func publishBatches(b broker) {
	var claimed atomic.Int64
	var publishers sync.WaitGroup
	for range *inFlight {
		publishers.Go(func() {
			messages := newRandomBatch()
			for claimed.Add(int64(*batch)) <= *count {
				b.publish(messages)
			}
		})
	}
	publishers.Wait()
}

// measureThroughput measures the time from the first publish to the last ack.
func measureThroughput(b broker) result {
	var acked atomic.Int64
	b.consume(func([]byte) {}, func(n int) { acked.Add(int64(n)) })
	start := time.Now()
	if *maxPending > 0 {
		publishEach(b.(client))
	} else {
		publishBatches(b)
	}
	for deadline := time.Now().Add(*timeout); acked.Load() < *count; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			log.Fatalf("only %d of %d messages arrived", acked.Load(), *count)
		}
	}
	b.flushAcks()
	return result{Seconds: time.Since(start).Seconds()}
}

// measureLatency publishes on a fixed schedule (open loop), which avoids coordinated omission when the broker stalls.
func measureLatency(b broker) result {
	start := time.Now()
	delays := make(chan float64, 2**count)
	b.consume(func(data []byte) {
		delays <- float64(time.Since(start)-time.Duration(binary.BigEndian.Uint64(data))) / 1e6
	}, func(int) {})
	for i := range *count {
		time.Sleep(time.Until(start.Add(time.Duration(i+1) * time.Second / time.Duration(*rate))))
		go func() {
			messages := newRandomBatch()[:1]
			binary.BigEndian.PutUint64(messages[0], uint64(time.Since(start)))
			b.publish(messages)
		}()
	}
	sorted := make([]float64, *count)
	for i := range sorted {
		select {
		case sorted[i] = <-delays:
		case <-time.After(*timeout):
			log.Fatalf("only %d of %d messages arrived", i, *count)
		}
	}
	slices.Sort(sorted)
	return result{Seconds: time.Since(start).Seconds(), P50Ms: sorted[*count/2], P99Ms: sorted[(*count*99+99)/100-1]}
}

func main() {
	flag.Parse()
	if *drain != "" {
		dialPubSub("", *drain).consume(func([]byte) {}, func(int) {})
		select {}
	}
	var b broker
	switch *kind {
	case "jetstream":
		b = connectJetStream()
	case "client":
		b = connectGoogleClient()
	default:
		b = connectPubSub()
	}
	defer b.deleteResources()
	measure := measureThroughput
	if *rate > 0 {
		measure = measureLatency
	}
	measured := measure(b)
	var usage syscall.Rusage
	exitOnError(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	measured.CPUSeconds = time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
	exitOnError(json.NewEncoder(os.Stdout).Encode(measured))
}
