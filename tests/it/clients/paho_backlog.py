"""A 3.1.1 gateway on Eclipse Paho that loses its link and queues 60 readings. Argument: the MQTT port."""

import queue
import socket
import sys
import time
from pathlib import Path

import jwt
import paho.mqtt.client as mqtt

DEVICES = [f"pump-{number}" for number in range(30)]
acknowledged = queue.Queue()
attaches = queue.Queue()
readings = []


def on_connect(client, _userdata, _flags, reason, _properties):
    if not reason.is_failure:
        client.subscribe("/devices/hub/errors", 0)
        attaches.put([client.publish(f"/devices/{device}/attach", "", qos=1).mid for device in DEVICES])


def on_disconnect(client, *_):
    # Paho keeps these, and sends them by itself once it is back.
    for number in range(len(readings), 60):
        readings.append(client.publish(f"/devices/{DEVICES[number % 30]}/events", str(number), qos=1).mid)


def wait_for(ids):
    while not seen.issuperset(ids):
        seen.add(acknowledged.get(timeout=20))


seen = set()
now = int(time.time())
token = jwt.encode({"aud": "farm", "iat": now, "exp": now + 600}, Path("hub.pem").read_text(), "ES256")
hub = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "projects/farm/locations/local/registries/fleet/devices/hub")
hub.username_pw_set("unused", token)
hub.tls_set(ca_certs="data/certs/ca.pem")
hub.on_connect = on_connect
hub.on_disconnect = on_disconnect
hub.on_publish = lambda _client, _userdata, mid, *_: acknowledged.put(mid)
hub.connect("localhost", int(sys.argv[1]))
hub.loop_start()

wait_for(attaches.get(timeout=20))
# Below TLS, so that the link breaks as a network's does.
with socket.fromfd(hub.socket().fileno(), hub.socket().family, socket.SOCK_STREAM) as link:
    link.shutdown(socket.SHUT_RDWR)
wait_for(attaches.get(timeout=20))
wait_for(readings)
print(len(readings), "acknowledged")
