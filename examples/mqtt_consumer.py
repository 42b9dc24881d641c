#!/usr/bin/env python3
"""Reads telemetry over MQTT, in a session that keeps what comes while it is away.

Set WEIRGATE_TOKEN to an operator token.
"""

import argparse
import os

import paho.mqtt.client as mqtt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("topic", help="projects/P/topics/T")
parser.add_argument("--ca", default="ca.pem")
parser.add_argument("--host", default="localhost")
parser.add_argument("--port", type=int, default=8883)
args = parser.parse_args()


def on_connect(client, _userdata, _flags, reason, _properties):
    if reason.is_failure:
        raise SystemExit(f"refused: {reason}")
    client.subscribe("/devices/+/events/#", qos=1)


def on_subscribe(_client, _userdata, _mid, reasons, _properties):
    if any(reason.is_failure for reason in reasons):
        raise SystemExit("the filter was refused; the project's activity history says why")


def on_message(_client, _userdata, message):
    # Paho acknowledges the message when this returns, so finish with it here.
    print(f"{message.topic.split('/')[2]}: {message.payload!r}", flush=True)


client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id="example-consumer", clean_session=False)
client.username_pw_set(args.topic, os.environ["WEIRGATE_TOKEN"])
client.tls_set(ca_certs=args.ca)
client.on_connect = on_connect
client.on_subscribe = on_subscribe
client.on_message = on_message
client.connect(args.host, args.port)
client.loop_forever()
