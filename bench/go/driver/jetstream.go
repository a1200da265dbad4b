package main

import (
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

type jetStream struct {
	js       jetstream.JetStream
	consumer jetstream.Consumer
}

// getWindow returns the number of messages that may be in flight in each direction.
func getWindow() int {
	return max(*batch**inFlight, *maxPending)
}

func connectJetStream() *jetStream {
	js := must(jetstream.New(must(nats.Connect("nats://"+*address)),
		jetstream.WithPublishAsyncMaxPending(max(4000, 2*getWindow()))))
	stream := must(js.CreateStream(background,
		jetstream.StreamConfig{Name: *name, Subjects: []string{*name}, Storage: jetstream.FileStorage}))
	// The default of 1,000 unacknowledged messages would give JetStream a smaller window than the other brokers.
	return &jetStream{js, must(stream.CreateConsumer(background, jetstream.ConsumerConfig{
		Durable: *name, AckPolicy: jetstream.AckExplicitPolicy, AckWait: time.Minute, MaxAckPending: -1}))}
}

func (j *jetStream) publishAsync(data []byte, _ int64) confirmation {
	future := must(j.js.PublishAsync(*name, data))
	return func() {
		select {
		case <-future.Ok():
		case err := <-future.Err():
			exitOnError(err)
		}
	}
}

func (j *jetStream) publish(messages [][]byte) {
	publishAll(j, messages)
}

// deleteResources also discards the stream's unflushed data, whose writeback would slow down another server's run.
func (j *jetStream) deleteResources() {
	exitOnError(j.js.DeleteStream(background, *name))
}

func (j *jetStream) consume(received func([]byte), acked func(int)) {
	must(j.consumer.Consume(func(message jetstream.Msg) {
		received(message.Data())
		exitOnError(message.Ack())
		acked(1)
	}, jetstream.PullMaxMessages(getWindow())))
}

func (j *jetStream) flushAcks() {
	for start := time.Now(); time.Since(start) < *timeout && must(j.consumer.Info(background)).NumAckPending > 0; {
		time.Sleep(time.Millisecond)
	}
}
