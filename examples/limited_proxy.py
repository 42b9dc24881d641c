#!/usr/bin/env python3
"""A proxy in front of some other service, such as a language model, that obeys Weirgate's limits.

Set WEIRGATE_TOKEN to a token with the role roles/weirgate.limitChecker. Callers name their end user
in the X-RenLayer-User header.
"""

import argparse
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("project")
parser.add_argument("upstream", help="the URL that admitted requests go to")
parser.add_argument("--agent", default="chat", help="the name that this proxy is limited under")
parser.add_argument("--endpoint", default="http://127.0.0.1:8080")
parser.add_argument("--port", type=int, default=9001)
args = parser.parse_args()
authorization = {"authorization": f"Bearer {os.environ['WEIRGATE_TOKEN']}"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        # Use the model's own tokenizer here.
        tokens = len(body.split())
        check = {"agent": args.agent, "user": self.headers.get("x-renlayer-user", ""), "tokens": tokens}
        url = f"{args.endpoint}/v1/projects/{args.project}:checkLimits"
        reply = requests.post(url, json=check, headers=authorization, timeout=5)
        if reply.ok:
            reply = requests.post(args.upstream, data=body, timeout=300)
        self.send_response(reply.status_code)
        for name in ["content-type", "retry-after"]:
            if name in reply.headers:
                self.send_header(name, reply.headers[name])
        self.end_headers()
        self.wfile.write(reply.content)


server = ThreadingHTTPServer(("127.0.0.1", args.port), Handler)
print(f"listening on http://127.0.0.1:{server.server_port}/", flush=True)
server.serve_forever()
