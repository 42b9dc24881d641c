#!/usr/bin/env python3
"""A device on the MQTT bridge: it sends telemetry and its state, and takes configs and commands."""

import argparse
import json
import time
from pathlib import Path

import jwt
import paho.mqtt.client as mqtt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", help="projects/P/locations/L/registries/R/devices/D")
parser.add_argument("--key", type=Path, required=True, help="the device's private key")
parser.add_argument("--algorithm", choices=["ES256", "RS256"], default="ES256")
parser.add_argument("--ca", default="ca.pem")
parser.add_argument("--host", default="localhost")
parser.add_argument("--port", type=int, default=8883)
parser.add_argument("--count", type=int, default=10, help="how many readings to send")
parser.add_argument("--interval", type=float, default=1.0, help="seconds between them")
args = parser.parse_args()

project = args.device.split("/")[1]
topics = "/devices/" + args.device.split("/")[-1]


def sign_in(client, _userdata):
    # Runs before every connect: the gateway closes a connection when its token runs out.
    now = int(time.time())
    claims = {"aud": project, "iat": now, "exp": now + 3600}
    client.username_pw_set("unused", jwt.encode(claims, args.key.read_text(), args.algorithm))


def on_connect(client, _userdata, _flags, reason, _properties):
    print(f"connect: {reason}", flush=True)
    if not reason.is_failure:
        # No session is kept, so each connection subscribes anew.
        client.subscribe([(f"{topics}/config", 1), (f"{topics}/commands/#", 1)])


def on_message(_client, _userdata, message):
    print(f"{message.topic}: {message.payload!r}", flush=True)


client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id=args.device)
client.tls_set(ca_certs=args.ca)
client.on_pre_connect = sign_in
client.on_connect = on_connect
client.on_message = on_message
client.reconnect_delay_set(min_delay=1, max_delay=60)
client.connect(args.host, args.port, keepalive=60)
client.loop_start()

# At QoS 1 Paho sends a message again after a reconnect, until the gateway has it on disk.
sent = [client.publish(f"{topics}/state", json.dumps({"firmware": "1.0"}), qos=1)]
for number in range(args.count):
    sent.append(client.publish(f"{topics}/events", json.dumps({"reading": number}), qos=1))
    time.sleep(args.interval)
for message in sent:
    message.wait_for_publish(timeout=30)
client.disconnect()
client.loop_stop()
if not all(message.is_published() for message in sent):
    raise SystemExit("some messages were not acknowledged; `weirgate why` gives the reason")
