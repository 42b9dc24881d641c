#!/usr/bin/env python3
"""Reads telemetry with Google's Pub/Sub library. Only the endpoint and the credentials differ.

Set WEIRGATE_TOKEN to an operator token, and GRPC_DEFAULT_SSL_ROOTS_FILE_PATH to the gateway's CA.
"""

import argparse
import os

from google.cloud import pubsub_v1
from google.oauth2.credentials import Credentials

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("subscription", help="projects/P/subscriptions/S")
parser.add_argument("--endpoint", default="localhost:8080")
args = parser.parse_args()


def handle(message):
    print(f"{message.attributes['deviceId']}: {message.data!r}", flush=True)
    message.ack()


credentials = Credentials(token=os.environ["WEIRGATE_TOKEN"])
with pubsub_v1.SubscriberClient(credentials=credentials, client_options={"api_endpoint": args.endpoint}) as client:
    client.subscribe(args.subscription, handle).result()
