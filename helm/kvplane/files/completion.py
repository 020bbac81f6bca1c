"""`helm test`: a router, if any, and a node complete a prompt, and a scheduler decides for it."""

import http.client
import json
import os
import re
import ssl
import sys
import time

ATTEMPTS = 30
PROMPT = {"prompt": "The capital of France is", "max_tokens": 4}


def connect(host):
    """One connection, so that every call reaches the same pod."""
    connection = http.client.HTTPConnection(host, 8000, timeout=120)
    connection.connect()
    if server_name := os.environ.get("SERVER_NAME"):
        context = ssl.create_default_context(cafile=os.environ["AUTHORITIES"])
        if folder := os.environ.get("CERTIFICATE"):
            context.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key")
        connection.sock = context.wrap_socket(connection.sock, server_hostname=server_name)
    return connection


def call(connection, method, path, body=None):
    headers = {"content-type": "application/json"}
    if key := os.environ.get("API_KEY"):
        headers["authorization"] = f"Bearer {key.strip()}"
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    text = response.read().decode()
    if response.status != 200:
        hint = " Check the chart's security.client." if response.status in (401, 403) else ""
        sys.exit(f"{method} {path} got {response.status}: {text}{hint}")
    return text


def scheduled_decisions(node):
    metrics = call(node, "GET", "/metrics")
    counts = dict(re.findall(r"^kvplane:(\w+)_total\{.*\} (\S+)$", metrics, re.M))
    return float(counts["decisions"]) - float(counts["fallback_decisions"])


def node_behind(router):
    print(call(router, "POST", "/v1/completions", PROMPT))
    for listed in json.loads(call(router, "GET", "/nodes"))["nodes"]:
        if listed["state"] == "ready":
            return connect(listed["address"].rpartition(":")[0].strip("[]"))
    sys.exit("The router has no node that is ready. `kvplane nodes` says why.")


front = connect(os.environ["SERVICE"])
node = node_behind(front) if "ROUTERS" in os.environ else front
# After an install, DNS may take some seconds to list the schedulers.
for _ in range(ATTEMPTS):
    before = scheduled_decisions(node)
    print(call(node, "POST", "/v1/completions", PROMPT))
    if scheduled_decisions(node) > before:
        sys.exit(0)
    time.sleep(2)
sys.exit("The node generates, but no scheduler decides for it. Its log says why.")
