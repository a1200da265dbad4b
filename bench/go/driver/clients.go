package main

import (
	"context"
	"os"
	"strconv"

	"cloud.google.com/go/pubsub/v2"
)

// confirmation blocks until the broker has confirmed one published message.
type confirmation func()

// client is a broker whose client library takes single messages and batches them itself.
type client interface {
	broker
	// publishAsync returns immediately. sequence is the number of messages published before data.
	publishAsync(data []byte, sequence int64) confirmation
}

// googleClient uses Google's client library with its default batching and lease management.
type googleClient struct {
	resources  *pubSub
	publisher  *pubsub.Publisher
	subscriber *pubsub.Subscriber
	stop       func()
}

func connectGoogleClient() *googleClient {
	resources := connectPubSub()
	exitOnError(os.Setenv("PUBSUB_EMULATOR_HOST", *address))
	library := must(pubsub.NewClient(background, "bench"))
	g := &googleClient{resources: resources, publisher: library.Publisher(resources.topic), subscriber: library.Subscriber(resources.subscription)}
	g.publisher.EnableMessageOrdering = *keyCount > 0
	// The default of 1,000 messages and the 100 ms ack timer limit the client to 10,000 messages per second.
	g.subscriber.ReceiveSettings.MaxOutstandingMessages = *maxPending
	return g
}

func (g *googleClient) publishAsync(data []byte, sequence int64) confirmation {
	message := &pubsub.Message{Data: data}
	if *keyCount > 0 {
		message.OrderingKey = "key-" + strconv.FormatInt(sequence%*keyCount, 10)
	}
	result := g.publisher.Publish(background, message)
	return func() { must(result.Get(background)) }
}

func (g *googleClient) publish(messages [][]byte) {
	publishAll(g, messages)
}

func (g *googleClient) consume(received func([]byte), acked func(int)) {
	receiving, cancel := context.WithCancel(background)
	stopped := make(chan error)
	go func() {
		stopped <- g.subscriber.Receive(receiving, func(_ context.Context, message *pubsub.Message) {
			received(message.Data)
			message.Ack()
			acked(1)
		})
	}()
	g.stop = func() {
		cancel()
		exitOnError(<-stopped)
	}
}

// flushAcks stops Receive, which returns after it has sent the pending acknowledgements.
func (g *googleClient) flushAcks() {
	g.stop()
}

func (g *googleClient) deleteResources() {
	g.resources.deleteResources()
}

// publishAll sends each message asynchronously, then waits for all confirmations.
func publishAll(c client, messages [][]byte) {
	confirmations := make([]confirmation, len(messages))
	for i, data := range messages {
		confirmations[i] = c.publishAsync(data, int64(i))
	}
	for _, waitForConfirmation := range confirmations {
		waitForConfirmation()
	}
}

// publishEach publishes count single messages from one goroutine, with at most maxPending unconfirmed.
func publishEach(c client) {
	messages := newRandomBatch()
	confirmations := make(chan confirmation, *maxPending)
	go func() {
		defer close(confirmations)
		for i := range *count {
			confirmations <- c.publishAsync(messages[i%int64(len(messages))], i)
		}
	}()
	for waitForConfirmation := range confirmations {
		waitForConfirmation()
	}
}
