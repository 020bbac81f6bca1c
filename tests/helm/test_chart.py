"""What the chart renders and refuses. test_cluster.py installs it."""

import json
import re
import tomllib
from contextlib import closing

import pytest

from support import needs
from support.cluster import CHART, helm, render
from support.collector import Collector
from support.flags import COMMANDS, flags_of
from support.processes import eventually, free_port
from support.smg import start_smg, tracing

pytestmark = pytest.mark.system

CPU = "-f", CHART / "values-cpu.yaml"
COMPONENT = "app.kubernetes.io/component"
KEYS = {"apiKeysSecret": "keys"}
GATEWAY = {"enabled": True, "podCidrs": ["10.0.0.0/8"], "apiKeySecret": "key"}
ON = {"enabled": True}
ROUTERS = {"router": ON}
POOLS = ROUTERS | {"pools": {"prefill": {}, "decode": {}}}
AUTOSCALING = ON | {"prometheusUrl": "http://prometheus:9090"}
# These have values of their own, or would put a secret in a pod's spec.
NOT_IN_FLAGS = re.compile(
    r"help|config|host|(grpc-)?port|grpc|model|device|kernels|scheduler|db|classes|spool.*"
    r"|shutdown-timeout|api-key.*|hf-token|ssl-(certfile|keyfile|ca-certs|grpc)|no-.*"
    r"|(scheduler|node)-(token-file|ca-certs|certfile|keyfile|server-name)|nodes|role"
)


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def parsed(workload):
    words = container(workload)["command"] + container(workload)["args"]
    return flags_of(words[1:])


def listed_flags(command):
    schema = json.loads((CHART / "values.schema.json").read_text())
    return set(schema["properties"][command]["properties"]["flags"]["propertyNames"]["enum"])


def peers(objects, component):
    rules = objects[f"NetworkPolicy/kvplane-{component}"]["spec"]["ingress"]
    return {
        rule["ports"][0]["port"]: [
            peer["podSelector"].get("matchLabels", {}).get(COMPONENT, "any")
            for peer in rule["from"]
        ]
        for rule in rules
    }


@pytest.mark.parametrize("profile", [(), CPU], ids=["gpu", "cpu"])
def test_the_chart_passes_lint(tmp_path, profile):
    run = helm(tmp_path, "lint", "--strict", CHART, *profile)
    assert run.returncode == 0, run.stdout


def test_the_workers_of_a_node_share_memory(tmp_path):
    node = render(tmp_path, {"node": {"gpus": 2}})["StatefulSet/kvplane-node"]
    mounts = {mount["mountPath"]: mount["name"] for mount in container(node)["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in node["spec"]["template"]["spec"]["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}


def test_a_node_names_its_back_end_and_gets_its_flags_whole(tmp_path):
    flags = {"kv-blocks": 2_000_000, "enable-prefix-caching": False, "queue-timeout": 0.5}
    flags |= {"served-model-name": ["a", "b"], "hf-overrides": {"rope_theta": 5}}
    values = {"node": {"gpus": 4, "flags": flags, "shutdownTimeoutSeconds": 0}}
    args = parsed(render(tmp_path, values)["StatefulSet/kvplane-node"])
    assert (args.kernels, args.device, args.tensor_parallel_size) == ("cuda", "cuda", 4)
    assert (args.kv_blocks, args.queue_timeout, args.shutdown_timeout) == (2_000_000, 5e8, 0)
    assert (args.enable_prefix_caching, args.hf_overrides) == (False, {"rope_theta": 5})

    node = render(tmp_path, None, *CPU)["StatefulSet/kvplane-node"]
    assert (parsed(node).kernels, parsed(node).device) == ("cpu", "cpu")
    assert "nvidia" not in json.dumps(node)


@pytest.mark.parametrize("model", ["owner/model-GGUF:F16", "/models/model-F16.gguf"])
def test_a_node_may_quantise_a_gguf_model_and_its_cache(tmp_path, model):
    flags = {"quantization": "int8", "kv-cache-dtype": "fp8"}
    objects = render(tmp_path, {"node": {"model": model, "flags": flags}})
    args = parsed(objects["StatefulSet/kvplane-node"])
    assert (args.model, args.quantization, args.kv_cache_dtype) == (model, "int8", "fp8")


def test_the_scheduler_may_run_another_packages_policy(tmp_path, packages):
    packages.install(name="shortest-first")
    values = {"scheduler": {"flags": {"scheduling-policy": "shortest-first"}}}
    scheduler = render(tmp_path, values)["Deployment/kvplane-scheduler"]
    assert parsed(scheduler).scheduling_policy == "shortest-first"


@pytest.mark.parametrize("command", ["node", "router", "scheduler"])
def test_the_schema_lists_each_flag_of_the_command(command):
    spellings = COMMANDS[command].spellings().items()
    flags = {name[2:] for name, flag in spellings if flag.help and name.startswith("--")}
    assert listed_flags(command) == {flag for flag in flags if not NOT_IN_FLAGS.fullmatch(flag)}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"nodes": {}}, "'nodes' not allowed"),
        ({"node": {"spool": {"size": 1}}}, "'size' not allowed"),
        ({"node": {"flags": {"max-num-seq": 1}}}, "max-num-seq"),
        ({"node": {"flags": {"api-key": "secret"}}}, "api-key"),
        ({"gateway": {"flags": {"api-key": "secret"}}}, "api-key"),
        ({"node": {"kernels": "auto"}}, "/node/kernels"),
        ({"database": {"urlSecret": "postgresql://me:pw@host/db"}}, "/database/urlSecret"),
        ({"node": {"gpus": 0}}, "values-cpu.yaml"),
        ({"node": {"kernels": "cpu"}}, "leave the GPUs idle"),
        ({"scheduler": {"replicas": 2}}, "SQLite allows one scheduler"),
        ({"security": {"nodeTls": {"mutual": True}}}, "needs security.nodeTls.secret"),
        ({"security": KEYS, "serviceMonitor": ON}, "security.client.keySecret"),
        ({"security": KEYS, "gateway": ON}, "pod CIDRs in gateway.podCidrs"),
        ({"security": KEYS, "gateway": GATEWAY}, "Set networkPolicy.enabled"),
        (
            {"security": KEYS, "gateway": GATEWAY | {"apiKeySecret": ""}, "networkPolicy": ON},
            "gateway.apiKeySecret",
        ),
        ({"tracing": {"endpoint": "http://fd00::1:4317"}}, "fd00::1"),
        ({"tracing": {"endpoint": "http://collector:43170000"}}, "a port from 1 to 65535"),
        ({"tracing": {"endpoint": "http://:4317"}}, "Give a host"),
        ({"autoscaling": ON}, "autoscaling.prometheusUrl"),
        ({"autoscaling": AUTOSCALING | {"minReplicas": 9}}, "is above"),
        ({"autoscaling": AUTOSCALING | {"classes": ["gold"]}}, "which is no class"),
        (ROUTERS | {"security": KEYS}, "security.schedulerTokenSecret"),
        ({"router": {"flags": {"kv-blocks": 1}}}, "kv-blocks"),
        ({"router": ON | {"autoscaling": ON | {"minReplicas": 9}}}, "router.autoscaling.min"),
        (POOLS | {"router": {}}, "Set router.enabled"),
        (ROUTERS | {"pools": {"prefill": {}}}, "pools has only prefill"),
        (ROUTERS | {"pools": {"encode": {}}}, "encode"),
        (ROUTERS | {"pools": {"both": {"flags": {"kv-cache-dtype": "fp8"}}}}, "kv-cache-dtype"),
        (ROUTERS | {"pools": {"both": {"gpus": 2}}}, "'gpus' not allowed"),
        (POOLS | {"fullnameOverride": "n" * 45}, "-prefill has more than the 52 characters"),
        (
            ROUTERS
            | {"autoscaling": AUTOSCALING, "pools": {"both": {"autoscaling": {"minReplicas": 9}}}},
            "for pools.both",
        ),
    ],
)
def test_a_mistake_in_the_values_is_named(tmp_path, values, complaint):
    run = helm(tmp_path, "template", CHART, values=values)
    assert (run.returncode, complaint in run.stderr) == (1, True), run.stderr


def test_only_the_gateway_reaches_the_port_that_trusts_an_address(tmp_path):
    objects = render(tmp_path, {"security": KEYS, "gateway": GATEWAY, "networkPolicy": ON})
    assert peers(objects, "node") == {"grpc": ["gateway"], "http": ["test", "any"]}
    assert peers(objects, "scheduler") == {"grpc": ["node"]}
    assert peers(objects, "gateway") == {"http": ["any"]}
    assert [port["name"] for port in objects["Service/kvplane"]["spec"]["ports"]] == ["http"]
    assert peers(render(tmp_path, {"networkPolicy": ON}), "node")["grpc"] == ["gateway", "any"]


def test_routers_take_the_nodes_place_before_clients_and_the_gateway(tmp_path):
    security = KEYS | {"schedulerTokenSecret": "token", "nodeTls": {"secret": "tls"}}
    values = POOLS | {"security": security, "gateway": GATEWAY, "networkPolicy": ON}
    objects = render(tmp_path, values)
    assert objects["Service/kvplane"]["spec"]["selector"][COMPONENT] == "router"
    assert f"{COMPONENT}=router" in container(objects["Deployment/kvplane-gateway"])["args"]
    router = parsed(objects["StatefulSet/kvplane-router"])
    assert (len(router.trusted_grpc_gateways), router.ssl_grpc) == (1, False)
    assert peers(objects, "router") == {"grpc": ["gateway"], "http": ["test", "any"]}
    fleet = ["router", "decode", "prefill"]
    assert peers(objects, "scheduler") == {"grpc": fleet}
    for pool in "prefill", "decode":
        node = parsed(objects[f"StatefulSet/kvplane-{pool}"])
        assert (node.trusted_grpc_gateways, node.ssl_grpc) == ((), True)
        assert node.node_server_name == router.node_server_name == "kvplane"
        assert peers(objects, pool) == {"grpc": fleet, "http": ["test"]}


def test_routers_answer_as_the_nodes_values_say_unless_they_have_their_own(tmp_path):
    flags = dict.fromkeys(listed_flags("node"), "node's")
    node = {"flags": flags, "serviceAccountName": "reader", "env": [{"name": "A", "value": "1"}]}
    own = {"flags": {"log-level": "own", "share-prefix-cache": False}, "env": []}
    values = {"node": node, "router": ON | own, "security": {"schedulerTokenSecret": "token"}}
    router = render(tmp_path, values)["StatefulSet/kvplane-router"]
    args = container(router)["args"]
    inherited = {arg[2:].partition("=")[0] for arg in args if arg.endswith("=node's")}
    shared = listed_flags("node") & listed_flags("router")
    assert inherited == shared - {"max-num-queued-reqs", "scheduler-timeout", *own["flags"]}
    assert {"--log-level=own", "--no-share-prefix-cache"} <= set(args)
    assert router["spec"]["template"]["spec"]["serviceAccountName"] == "reader"
    assert "A" not in [variable["name"] for variable in container(router)["env"]]


def test_turning_routers_on_restarts_no_node_without_tls(tmp_path):
    name = "StatefulSet/kvplane-node"
    assert render(tmp_path, ROUTERS | {"pools": {"both": {}}})[name] == render(tmp_path)[name]


def test_a_pool_has_its_role_and_its_own_values_over_the_nodes(tmp_path):
    node = {"replicas": 3, "flags": {"max-num-seqs": 64, "shed-early": True}}
    pools = {"prefill": {"replicas": 0, "flags": {"shed-early": False}}, "decode": {}}
    objects = render(tmp_path, ROUTERS | {"node": node, "pools": pools})
    assert "StatefulSet/kvplane-node" not in objects
    for role, replicas, sheds in ("prefill", 0, False), ("decode", 3, True):
        workload = objects[f"StatefulSet/kvplane-{role}"]
        args = parsed(workload)
        assert (args.role, args.max_num_seqs, args.shed_early) == (role, 64, sheds)
        assert workload["spec"]["replicas"] == replicas
    nodes = parsed(objects["StatefulSet/kvplane-router"]).nodes
    assert nodes == "kvplane-decode:50051,kvplane-prefill:50051"


def test_a_gateway_beside_tls_alone_does_not_shut_other_clients_out(tmp_path):
    objects = render(tmp_path, {"security": {"nodeTls": {"secret": "tls"}}, "gateway": ON})
    args = parsed(objects["StatefulSet/kvplane-node"])
    assert (args.trusted_grpc_gateways, args.ssl_grpc) == ((), False)
    assert [port["name"] for port in objects["Service/kvplane"]["spec"]["ports"]] == ["http"]


@pytest.mark.parametrize(
    ("security", "flags", "passes_tracestate"),
    [
        ({}, {}, True),
        ({}, {"enable-trace": False}, False),
        (KEYS, {}, False),
        (KEYS, {"enable-trace": True}, True),
    ],
)
def test_tracing_alone_lets_no_client_of_smg_pass_for_a_tenant(
    tmp_path, security, flags, passes_tracestate
):
    values = {"security": security, "gateway": GATEWAY | {"flags": flags}, "networkPolicy": ON}
    objects = render(tmp_path, values | {"tracing": {"endpoint": "http://collector:4317"}})
    args = container(objects["Deployment/kvplane-gateway"])["args"]
    assert args.count("--enable-trace") == passes_tracestate
    assert "--otlp-traces-endpoint=collector:4317" in args


def smg_tracing(tmp_path, endpoint, **flags):
    values = {"gateway": ON | {"flags": flags}, "tracing": {"endpoint": endpoint}}
    args = container(render(tmp_path, values)["Deployment/kvplane-gateway"])["args"]
    return [arg for arg in args if "-trace" in arg]


@pytest.mark.parametrize(
    ("endpoint", "address"),
    [
        ("http://collector", "collector:80"),
        ("http://collector:4317/v1/traces", "collector:4317"),
        ("http://[fd00::1]", "[fd00::1]:80"),
        ("http://[fd00::1]:4317/", "[fd00::1]:4317"),
    ],
)
def test_smg_gets_its_collector_as_host_and_port(tmp_path, endpoint, address):
    assert f"--otlp-traces-endpoint={address}" in smg_tracing(tmp_path, endpoint)


@pytest.mark.parametrize("endpoint", ["https://otlp.example.com", "https://otlp.example.com:4317"])
def test_smg_sends_nothing_in_the_clear_to_a_collector_with_tls(tmp_path, endpoint):
    assert smg_tracing(tmp_path, endpoint) == ["--enable-trace"]
    own = smg_tracing(tmp_path, endpoint, **{"otlp-traces-endpoint": "agent:4317"})
    assert own == ["--enable-trace", "--otlp-traces-endpoint=agent:4317"]


def test_smg_exports_with_the_flags_that_it_gets(tmp_path, processes):
    with closing(Collector()) as collector:
        smg = start_smg(processes, *smg_tracing(tmp_path, f"http://{collector.grpc_address}/"))
        eventually(lambda: smg._get("/liveness").is_success)
        smg.chat()
        assert eventually(lambda: collector.spans)[0].resource["service.name"] == "smg"


def test_smg_still_cannot_export_over_tls(processes):
    """Once it can, the chart should pass an https endpoint on."""
    smg = start_smg(processes, *tracing(f"https://127.0.0.1:{free_port()}"))
    smg.wait_for("no TLS feature is enabled")
    assert smg.popen.wait(100) != 0


def test_an_operators_volumes_and_account_reach_nodes_schedulers_and_the_migration(tmp_path):
    volume, mount = {"name": "own", "configMap": {"name": "a"}}, {"name": "own", "mountPath": "/a"}
    own = {"volumes": [volume], "volumeMounts": [mount], "serviceAccountName": "reader"}
    objects = render(tmp_path, {"node": own, "scheduler": own, "database": {"urlSecret": "db"}})
    for name in "StatefulSet/kvplane-node", "Deployment/kvplane-scheduler", "Job/kvplane-migration":
        pod = objects[name]["spec"]["template"]["spec"]
        assert (pod["volumes"][-1], container(objects[name])["volumeMounts"][-1]) == (volume, mount)
        assert pod["serviceAccountName"] == "reader"


def test_every_pod_is_read_only_and_gets_no_service_links(tmp_path):
    objects = render(tmp_path, {"database": {"urlSecret": "db"}, "gateway": ON} | ROUTERS).values()
    specs = [each["spec"].get("template", each)["spec"] for each in objects if "spec" in each]
    pods = [spec for spec in specs if "containers" in spec]
    assert len(pods) == 6
    for pod in pods:
        assert pod["enableServiceLinks"] is False
        assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


def test_the_chart_and_the_images_agree_with_the_package(tmp_path):
    package = tomllib.loads((needs.REPOSITORY / "pyproject.toml").read_text())
    project, roots = package["project"], package["tool"]["hatch"]["build"]["targets"]["wheel"]
    context = re.findall(r"^!(.+)$", (needs.REPOSITORY / ".dockerignore").read_text(), re.M)
    assert {*roots["sources"], project["readme"], "constraints.txt"} <= set(context)
    objects = render(tmp_path, ROUTERS | {"gateway": ON})
    for kind, part in (
        ("StatefulSet", "router"),
        ("StatefulSet", "node"),
        ("Deployment", "scheduler"),
        ("Deployment", "gateway"),
    ):
        recipe = (needs.REPOSITORY / f"docker/{part}.Dockerfile").read_text()
        workload = objects[f"{kind}/kvplane-{part}"]
        user = workload["spec"]["template"]["spec"]["securityContext"]["runAsUser"]
        assert container(workload)["image"] == f"kvplane-{part}:{project['version']}"
        assert f"USER {user}:" in recipe
        extras = re.findall(r"(?:/source\[|EXTRA=)(\w+)", recipe)
        assert set(extras) <= set(project["optional-dependencies"])
