"""A device, then a gateway, on Eclipse Paho. Arguments: MQTT level, transport, its port, the admin port."""

import base64
import json
import os
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jwt
import paho.mqtt.client as mqtt
import requests

level, transport, port, admin_port = sys.argv[1:]
DEVICES = "projects/farm/locations/local/registries/fleet/devices"
inbox = queue.Queue()


def admin(method, path, **body):
    headers = {"authorization": f"Bearer {os.environ['WEIRGATE_TOKEN']}"}
    reply = requests.request(method, f"http://127.0.0.1:{admin_port}/v1/{DEVICES}/{path}", json=body, headers=headers)
    assert reply.ok, reply.text
    return reply.json()


def token(device):
    now = int(time.time())
    return jwt.encode({"aud": "farm", "iat": now, "exp": now + 600}, Path(f"{device}.pem").read_text(), "ES256")


def connect(device):
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, f"{DEVICES}/{device}", protocol=int(level), transport=transport)
    client.username_pw_set("unused", token(device))
    client.tls_set(ca_certs="data/certs/ca.pem")
    client.on_message = lambda _client, _userdata, message: inbox.put((message.topic, message.payload))
    client.connect("localhost", int(port))
    client.loop_start()
    return client


def publish(client, topic, payload):
    sent = client.publish(topic, payload, qos=1)
    sent.wait_for_publish(20)
    assert sent.is_published()


def receive():
    return inbox.get(timeout=20)


def play(client, device):
    topics, config = f"/devices/{device}", bytes(range(256)) * 256
    client.subscribe([(f"{topics}/commands/#", 1), (f"{topics}/config", 1)])
    assert receive() == (f"{topics}/config", b"")
    admin("POST", f"{device}:modifyCloudToDeviceConfig", binaryData=base64.b64encode(config).decode())
    assert receive() == (f"{topics}/config", config)
    with ThreadPoolExecutor() as pool:
        command = pool.submit(admin, "POST", f"{device}:sendCommandToDevice", binaryData="b3Blbg==", subfolder="a/b")
        assert receive() == (f"{topics}/commands/a/b", b"open")
        assert command.result() == {}
    publish(client, f"{topics}/state", b"open")
    publish(client, f"{topics}/events", b"x" * 256 * 1024)
    seen = admin("GET", device)
    assert seen["state"]["binaryData"] == "b3Blbg==" and "deviceAckTime" in seen["config"], seen


play(connect("pump"), "pump")

hub = connect("hub")
hub.subscribe("/devices/hub/errors", 0)
hub.publish("/devices/valve/attach", json.dumps({"authorization": token("pump")}), qos=1)
assert json.loads(receive()[1])["error_type"] == "GATEWAY_ATTACHMENT_ERROR"
publish(hub, "/devices/valve/attach", json.dumps({"authorization": token("valve")}))
play(hub, "valve")
publish(hub, "/devices/valve/detach", "{}")
hub.publish("/devices/valve/events", b"late", qos=1)
assert json.loads(receive()[1])["error_type"] == "GATEWAY_DEVICE_NOT_FOUND"
