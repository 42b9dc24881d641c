"""A kept session on Eclipse Paho, with manual acknowledgements. Arguments: MQTT level, port.

Twenty messages wait on each of the subfolders a and b, and then held/A, held/B and held/C.
"""

import os
import queue
import sys

import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

level, port = map(int, sys.argv[1:])
inbox = queue.Queue()
answers = queue.Queue()

options = {} if level == 5 else {"clean_session": False}
client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "reader", protocol=level, manual_ack=True, **options)
client.username_pw_set("projects/farm/topics/events", os.environ["WEIRGATE_TOKEN"])
client.tls_set(ca_certs="data/certs/ca.pem")
client.on_message = lambda _client, _userdata, message: inbox.put(message)
client.on_unsubscribe = lambda *_: answers.put("UNSUBACK")


def connect():
    if level == 5:
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval = 3600
        client.connect("localhost", port, clean_start=False, properties=properties)
    else:
        client.connect("localhost", port)
    client.loop_start()


def reconnect():
    # The answer shows that the gateway has read the acknowledgements before it.
    client.unsubscribe("/devices/+/state")
    answers.get(timeout=20)
    client.disconnect()
    client.loop_stop()
    connect()


def receive(payload):
    message = inbox.get(timeout=20)
    assert message.payload.decode() == payload, (message.payload, payload)
    return message


def receive_again(first):
    message = receive(first.payload.decode())
    assert message.mid == first.mid, (message.mid, first.mid)
    assert message.dup


connect()
for subfolder in "ab":
    client.subscribe(f"/devices/+/events/{subfolder}", qos=1)
    for _ in range(20):
        client.ack(receive(subfolder).mid, 1)

client.subscribe("/devices/+/events/held/+", qos=1)
a, b, c = (receive(f"held/{letter}") for letter in "ABC")
client.ack(a.mid, 1)
reconnect()
receive_again(b)
receive_again(c)
client.ack(b.mid, 1)
reconnect()
receive_again(c)
print(c.payload.decode(), "is left")
