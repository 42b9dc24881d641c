"""Pulls and streams with Google's Pub/Sub library, and prints each stage as it is reached."""

import os
import queue
import sys
import threading

from google.cloud import pubsub_v1
from google.oauth2.credentials import Credentials

client = pubsub_v1.SubscriberClient(
    credentials=Credentials(token=os.environ["WEIRGATE_TOKEN"]),
    client_options={"api_endpoint": f"localhost:{sys.argv[1]}"},
)
name = client.create_subscription(name="projects/farm/subscriptions/python", topic="projects/farm/topics/events").name


def pull():
    return client.pull(subscription=name, max_messages=10).received_messages


first, second = pull()
assert (first.message.data, first.message.attributes["deviceId"]) == (b"pulled-1", "pump")
client.modify_ack_deadline(subscription=name, ack_ids=[first.ack_id], ack_deadline_seconds=600)
client.modify_ack_deadline(subscription=name, ack_ids=[second.ack_id], ack_deadline_seconds=0)
(again,) = pull()
assert again.message == second.message
client.acknowledge(subscription=name, ack_ids=[first.ack_id, again.ack_id])
print("pulled", flush=True)

inbox = queue.Queue()
stream = client.subscribe(name, inbox.put)
refused, held = sorted([inbox.get(timeout=20), inbox.get(timeout=20)], key=lambda message: message.data, reverse=True)
held.modify_ack_deadline(600)
refused.nack()
again = inbox.get(timeout=20)
assert (again.data, held.data) == (b"nack", b"hold")
again.ack()
print("holding", flush=True)

# The gateway is killed now. What was held comes again, with what was published since. In a cluster
# its lease outlasts the node, so it is given back.
owed = {b"hold", b"after"}
while owed:
    message = inbox.get(timeout=60)
    assert not message.data.startswith(b"pulled")
    owed.discard(message.data)
    message.ack()
    if b"hold" in owed:
        held.nack()
threading.Thread(target=lambda: [repeat.ack() for repeat in iter(inbox.get, None)], daemon=True).start()
print("streamed", flush=True)
sys.stdin.read()
stream.cancel()
