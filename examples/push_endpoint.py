#!/usr/bin/env python3
"""Receives telemetry from a push subscription.

Set PUSH_SECRET to the subscription's bearer-secret attribute.
"""

import argparse
import base64
import hmac
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=9000)
args = parser.parse_args()
expected = f"Bearer {os.environ['PUSH_SECRET']}".encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if not hmac.compare_digest(self.headers.get("authorization", "").encode(), expected):
            return self.send_error(401)
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))["message"]
        print(f"{message['attributes']['deviceId']}: {base64.b64decode(message.get('data', ''))!r}", flush=True)
        # Anything but a success makes the gateway send the message again.
        self.send_response(204)
        self.end_headers()


server = ThreadingHTTPServer(("127.0.0.1", args.port), Handler)
print(f"listening on http://127.0.0.1:{server.server_port}/", flush=True)
server.serve_forever()
