#!/usr/bin/env python3
"""A device on the HTTP bridge: it reads its config, and sends its state and gzipped telemetry."""

import argparse
import base64
import gzip
import json
import time
from pathlib import Path
from urllib.parse import quote

import jwt
import requests

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", help="projects/P/locations/L/registries/R/devices/D")
parser.add_argument("--key", type=Path, required=True, help="the device's private key")
parser.add_argument("--algorithm", choices=["ES256", "RS256"], default="ES256")
parser.add_argument("--ca", default="ca.pem")
parser.add_argument("--url", default="https://localhost:8443")
parser.add_argument("--count", type=int, default=10, help="how many readings to send")
parser.add_argument("--interval", type=float, default=1.0, help="seconds between them")
args = parser.parse_args()

session = requests.Session()
token, token_time = "", 0


def current_token():
    # The gateway remembers a token that it has verified, so reusing one is cheaper for both sides.
    global token, token_time
    if time.time() - token_time > 1800:
        token_time = int(time.time())
        claims = {"aud": args.device.split("/")[1], "iat": token_time, "exp": token_time + 3600}
        token = jwt.encode(claims, args.key.read_text(), args.algorithm)
    return token


def call(method, suffix, body=None):
    while True:
        headers = {"authorization": f"Bearer {current_token()}", "content-encoding": "gzip"}
        data = body and gzip.compress(json.dumps(body).encode())
        url = f"{args.url}/v1/{quote(args.device)}{suffix}"
        reply = session.request(method, url, headers=headers, data=data, verify=args.ca, timeout=30)
        if reply.ok:
            return reply.json()
        # The header is there only when waiting helps.
        if "retry-after" not in reply.headers:
            raise SystemExit(reply.json()["error"]["message"])
        time.sleep(int(reply.headers["retry-after"]))


def encode(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


config = call("GET", "/config?localVersion=0")
print(f"config {config['version']}: {base64.b64decode(config.get('binaryData', ''))!r}")
call("POST", ":setState", {"state": {"binaryData": encode({"firmware": "1.0"})}})
for number in range(args.count):
    call("POST", ":publishEvent", {"binaryData": encode({"reading": number})})
    time.sleep(args.interval)
