package main

import (
	"context"
	"runtime"
	"slices"
	"sync/atomic"

	pb "cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// pubSub uses the generated stubs, without the client library's batching timers and lease management.
type pubSub struct {
	publisher           pb.PublisherClient
	subscriber          pb.SubscriberClient
	topic, subscription string
	// isDeleting makes the consumers' calls fail, which is then no error.
	isDeleting atomic.Bool
}

var background = context.Background()

func dialPubSub(topic, subscription string) *pubSub {
	connection := must(grpc.NewClient("passthrough:///"+*address,
		grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(64<<20))))
	return &pubSub{publisher: pb.NewPublisherClient(connection), subscriber: pb.NewSubscriberClient(connection),
		topic: topic, subscription: subscription}
}

func connectPubSub() *pubSub {
	p := dialPubSub("projects/bench/topics/"+*name, "projects/bench/subscriptions/"+*name)
	must(p.publisher.CreateTopic(background, &pb.Topic{Name: p.topic}))
	must(p.subscriber.CreateSubscription(background,
		&pb.Subscription{Name: p.subscription, Topic: p.topic, AckDeadlineSeconds: 60,
			EnableMessageOrdering: *keyCount > 0}))
	return p
}

func (p *pubSub) publish(data [][]byte) {
	messages := make([]*pb.PubsubMessage, len(data))
	for i := range data {
		messages[i] = &pb.PubsubMessage{Data: data[i]}
	}
	must(p.publisher.Publish(background, &pb.PublishRequest{Topic: p.topic, Messages: messages}))
}

func (p *pubSub) consume(received func([]byte), acked func(int)) {
	ackIDs := func(messages []*pb.ReceivedMessage) []string {
		ids := make([]string, len(messages))
		for i, message := range messages {
			received(message.Message.Data)
			ids[i] = message.AckId
		}
		return ids
	}
	ack := func(ids []string) {
		request := &pb.AcknowledgeRequest{Subscription: p.subscription, AckIds: ids}
		_, err := p.subscriber.Acknowledge(background, request)
		p.exitOnConsumerError(err)
		acked(len(ids))
	}
	if *kind == "pull" {
		request := &pb.PullRequest{Subscription: p.subscription, MaxMessages: int32(*batch)}
		for range *inFlight {
			go func() {
				for {
					response, err := p.subscriber.Pull(background, request)
					p.exitOnConsumerError(err)
					if ids := ackIDs(response.ReceivedMessages); len(ids) > 0 {
						ack(ids)
					}
				}
			}()
		}
		return
	}
	stream := must(p.subscriber.StreamingPull(background))
	exitOnError(stream.Send(&pb.StreamingPullRequest{Subscription: p.subscription, StreamAckDeadlineSeconds: 60,
		MaxOutstandingMessages: int64(*batch * *inFlight)}))
	pending := make(chan []string, 1<<16)
	go func() {
		for {
			response, err := stream.Recv()
			p.exitOnConsumerError(err)
			for ids := range slices.Chunk(ackIDs(response.ReceivedMessages), *batch) {
				pending <- ids
			}
		}
	}()
	for range *inFlight {
		go func() {
			for ids := range pending {
				ack(appendPendingIDs(ids, pending))
			}
		}()
	}
}

// exitOnConsumerError ends only the calling goroutine if err is caused by the deletion of the subscription.
func (p *pubSub) exitOnConsumerError(err error) {
	if err != nil && p.isDeleting.Load() {
		runtime.Goexit()
	}
	exitOnError(err)
}

// appendPendingIDs fills ids up to the batch size without blocking, for a server that streams one message at a time.
func appendPendingIDs(ids []string, pending chan []string) []string {
	for len(ids) < *batch {
		select {
		case more := <-pending:
			ids = append(ids, more...)
		default:
			return ids
		}
	}
	return ids
}

// flushAcks has nothing to wait for, because consume counts an Acknowledge only after its response.
func (p *pubSub) flushAcks() {}

func (p *pubSub) deleteResources() {
	p.isDeleting.Store(true)
	must(p.subscriber.DeleteSubscription(background, &pb.DeleteSubscriptionRequest{Subscription: p.subscription}))
	must(p.publisher.DeleteTopic(background, &pb.DeleteTopicRequest{Topic: p.topic}))
}
