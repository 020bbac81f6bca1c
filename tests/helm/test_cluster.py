"""The chart on a real API server that enforces the restricted level, with its pods run locally."""

import json
import secrets
import shutil
import ssl
from contextlib import closing

import httpx
import pytest
import trustme

from kvplane.app.cli import main
from support import cluster as clusters
from support.cluster import CHART
from support.kubelet import Kubelet
from support.processes import eventually, kvplane, story

pytestmark = pytest.mark.system

CPU = ["-f", CHART / "values-cpu.yaml"]
WAIT = ["--wait", "--timeout", "10m"]
TINY_NODE = {
    "model": "/models/tiny",
    "modelVolume": {"persistentVolumeClaim": {"claimName": "models"}},
    "preStopSeconds": 1,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with clusters.running(tmp_path_factory.mktemp("cluster")) as started:
        started.define("monitoring.coreos.com", "v1", "ServiceMonitor")
        started.define("monitoring.coreos.com", "v1", "PrometheusRule")
        started.define("keda.sh", "v1alpha1", "ScaledObject")
        yield started


@pytest.fixture
def kubelet(cluster, tiny_model, tmp_path):
    namespace = cluster.restricted_namespace(f"test-{secrets.token_hex(4)}")
    with closing(Kubelet(cluster, namespace, tmp_path)) as started:
        shutil.copytree(tiny_model, started.claim("models") / "tiny")
        yield started


def helm(kubelet, verb, *args, values=None):
    chart = [CHART, *CPU] if verb in ("install", "upgrade") else []
    command = verb, "kvplane", *chart, "-n", kubelet.namespace, *args
    return kubelet.cluster.helm(*command, values=values)


def test_gpu_pods_are_admitted_where_a_plain_pod_is_not(cluster):
    namespace = cluster.restricted_namespace("gpu")
    plain = {"metadata": {"name": "plain"}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    assert "PodSecurity" in cluster.api.post("/api/v1/namespaces/gpu/pods", json=plain).text

    def gpus():
        containers = [pod["spec"]["containers"][0] for pod in cluster.items(namespace, "pods")]
        return sorted(c["resources"]["limits"].get("nvidia.com/gpu", "0") for c in containers)

    cluster.helm("install", "a", CHART, "-n", namespace)
    eventually(lambda: gpus() == ["0", "1"])
    values = {
        "node": {"gpus": 4, "spool": {"persistent": False}},
        "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
    }
    cluster.helm("upgrade", "a", CHART, "-n", namespace, values=values)
    eventually(lambda: gpus() == ["0", "4"])
    cluster.helm("rollback", "a", "-n", namespace)
    eventually(lambda: gpus() == ["0", "1"])
    cluster.helm("uninstall", "a", "-n", namespace)
    eventually(lambda: gpus() == [])
    kept = {claim["metadata"]["name"] for claim in cluster.items("gpu", "persistentvolumeclaims")}
    assert kept == {"a-kvplane-scheduler", "spool-a-kvplane-node-0"}


def test_a_first_try_on_cpus_compiles_its_kernels_and_completes(kubelet):
    helm(kubelet, "install", *WAIT, values={"node": TINY_NODE | {"flags": {"kv-blocks": 64}}})
    helm(kubelet, "test", "--timeout", "5m")
    [node], [test] = kubelet.ready("node"), kubelet.of("test")
    assert "cpu kernels" in node.log
    assert list(node.folder.glob("cache/**/*.so"))
    completion = json.loads(test.log.splitlines()[-1])
    audit = f"sqlite:///{kubelet.claim('kvplane-scheduler')}/audit.db"
    assert (
        story(audit, completion["id"])["output_tokens"] == completion["usage"]["completion_tokens"]
    )


def create_secrets(kubelet, db_url, authority):
    """Return the values that name them, and the texts that must stay hidden."""

    def tls(*names):
        issued = authority.issue_cert(*names)
        pems = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
        return {
            key: pem.bytes().decode()
            for key, pem in zip(("tls.crt", "tls.key", "ca.crt"), pems, strict=True)
        }

    hidden = {name: secrets.token_hex(12) for name in ("key", "token", "gateway", "password")}
    contents = {
        "db": {"url": db_url.replace("@", f":{hidden['password']}@")},
        "keys": {"keys.json": json.dumps([{"key": hidden["key"], "tenant": "probe"}])},
        "client-key": {"key": hidden["key"]},
        "token": {"token": hidden["token"]},
        "gateway-key": {"key": hidden["gateway"]},
        "node-tls": tls("kvplane"),
        "scheduler-tls": tls("kvplane-scheduler"),
        "gateway-tls": tls("kvplane-gateway"),
        "client-tls": tls("client"),
    }
    for name, content in contents.items():
        kubelet.cluster.create(f"{kubelet.path}/secrets", name, stringData=content)
    gateway = {"apiKeySecret": "gateway-key", "tlsSecret": "gateway-tls"}
    values = {
        "database": {"urlSecret": "db"},
        "gateway": gateway | {"enabled": True, "replicas": 1, "podCidrs": ["127.0.0.0/8"]},
        "security": {
            "apiKeysSecret": "keys",
            "schedulerTokenSecret": "token",
            "nodeTls": {"secret": "node-tls", "mutual": True},
            "schedulerTls": {"secret": "scheduler-tls", "clientSecret": "client-tls"},
            "client": {"keySecret": "client-key", "tlsSecret": "client-tls"},
        },
    }
    return values, hidden


def chat_through(gateway, authority, key):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with httpx.Client(verify=context, timeout=120, trust_env=False) as client:
        return client.post(
            f"https://{gateway.address}:8000/v1/chat/completions",
            json={
                "model": "tiny",
                "messages": [{"role": "user", "content": "Hi"}],
                "max_tokens": 3,
            },
            headers={"authorization": f"Bearer {key}"},
            extensions={"sni_hostname": "kvplane-gateway"},
        )


def test_a_secured_fleet_installs_changes_its_policy_rolls_and_goes(kubelet, postgres_server):
    authority, db_url = trustme.CA(), postgres_server.new_database()
    values, hidden = create_secrets(kubelet, db_url, authority)
    options = "networkPolicy", "serviceMonitor", "alerts", "dashboard"
    values |= {option: {"enabled": True} for option in options}
    values["node"] = TINY_NODE | {"flags": {"fake-step-ms": 1, "served-model-name": "tiny"}}
    values["scheduler"] = {"preStopSeconds": 1}
    helm(kubelet, "install", *WAIT, values=values)
    assert [len(kubelet.ready(part)) for part in ("scheduler", "node", "gateway")] == [2, 1, 1]
    [node], [gateway] = kubelet.ready("node"), kubelet.ready("gateway")
    helm(kubelet, "test", "--timeout", "5m")
    assert eventually(lambda: chat_through(gateway, authority, hidden["gateway"]).is_success)
    assert chat_through(gateway, authority, "wrong").status_code == 401

    gold = {"name": "gold", "priority": 0, "ttft_s": 1, "tpot_s": 0.1}
    values["scheduler"] |= {"flags": {"scheduling-policy": "slo"}, "classes": [gold]}
    helm(kubelet, "upgrade", *WAIT, values=values)
    eventually(lambda: "decides, by slo" in node.log)
    assert kubelet.of("node") == [node]
    assert node.passes("livenessProbe")

    values["node"]["flags"] |= {"max-num-seqs": 8, "enable-prefix-caching": False}
    helm(kubelet, "upgrade", *WAIT, values=values)
    eventually(lambda: kubelet.ready("node") not in ([], [node]), timeout_s=200)
    eventually(lambda: chat_through(gateway, authority, hidden["gateway"]).is_success)
    assert [pod.status for pod in kubelet.of("migration")] == [0, 0, 0]

    shown = json.dumps(kubelet.cluster.items(kubelet.namespace, "pods")) + helm_manifest(kubelet)
    helm(kubelet, "uninstall")
    eventually(lambda: all(pod.status is not None for pod in kubelet.pods.values()), timeout_s=200)
    assert {pod.status for pod in kubelet.of("node") + kubelet.of("scheduler")} == {0}
    shown += "".join(pod.log for pod in kubelet.pods.values())
    assert [name for name, text in hidden.items() if text in shown] == []
    verified = kvplane("audit", "verify", "--db", db_url)
    assert verified.returncode == 0, verified.stdout + verified.stderr


def test_secured_routers_serve_pools_to_clients_and_to_smg(kubelet, postgres_server, capsys):
    authority, db_url = trustme.CA(), postgres_server.new_database()
    values, hidden = create_secrets(kubelet, db_url, authority)
    values |= {
        option: {"enabled": True} for option in ("networkPolicy", "serviceMonitor", "alerts")
    }
    values["node"] = TINY_NODE | {"flags": {"fake-step-ms": 1, "served-model-name": "tiny"}}
    values["scheduler"] = {"replicas": 1, "preStopSeconds": 0}
    values["router"] = {"enabled": True, "autoscaling": {"enabled": True}}
    values["pools"] = {"prefill": {}, "decode": {}}
    helm(kubelet, "install", *WAIT, values=values)
    [router], [gateway] = kubelet.ready("router"), kubelet.ready("gateway")

    def listed():
        tls = router.folder / "tls"
        flags = ["--bearer", hidden["key"], "--router-server-name", "kvplane", "--json"]
        flags += ["--router-ca-certs", tls / "ca.crt", "--router-certfile", tls / "tls.crt"]
        flags += ["--router-keyfile", tls / "tls.key"]
        assert main.run(["nodes", f"https://{router.address}:8000", *map(str, flags)]) == 0
        nodes = map(json.loads, capsys.readouterr().out.splitlines())
        return {node["role"]: node["address"] for node in nodes if node["state"] == "ready"}

    pools = {role: f"{kubelet.ready(role)[0].address}:50051" for role in values["pools"]}
    eventually(lambda: listed() == pools)
    helm(kubelet, "test", "--timeout", "5m")
    eventually(lambda: chat_through(gateway, authority, hidden["gateway"]).is_success)

    helm(kubelet, "uninstall")
    eventually(lambda: all(pod.status is not None for pod in kubelet.pods.values()), timeout_s=200)
    assert {pod.status for part in ("router", *pools) for pod in kubelet.of(part)} == {0}
    logs = "".join(pod.log for pod in kubelet.pods.values())
    assert [name for name, text in hidden.items() if text in logs] == []
    verified = kvplane("audit", "verify", "--db", db_url)
    assert verified.returncode == 0, verified.stdout + verified.stderr


def helm_manifest(kubelet):
    return kubelet.cluster.helm("get", "all", "kvplane", "-n", kubelet.namespace)
