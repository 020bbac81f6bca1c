"""The chart's alerts, dashboard and autoscaling queries."""

import json
import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvplane.app.cli import main
from support import needs
from support.cluster import render

pytestmark = pytest.mark.system

ON = {"enabled": True}
POD = 'namespace="llm",job="kvplane-node",pod="a"'
SCHEDULER = 'namespace="llm",job="kvplane-scheduler"'
ROUTER = 'namespace="llm",job="kvplane-router",pod="r"'
RESUMED = f'{ROUTER},verdict="resumed"'
SHED, MISSED = 'class="batch",outcome="shed"', 'class="batch",result="missed"'
# An hour of each series, a sample a minute, in promtool's notation.
HEALTHY = {
    ("up", ""): "1x60",
    ("vllm:num_requests_running", ""): "200x60",
    ("vllm:generation_tokens_total", ""): "0+9000x60",
    ("kvplane:queue_depth", 'class="standard"'): "5x60",
    ("kvplane:queue_depth", 'class="batch"'): "900x60",
    ("kvplane:requests_total", 'class="batch",outcome="stop"'): "0+1000x60",
    ("kvplane:requests_total", 'class="batch",outcome="error"'): "0x60",
    ("kvplane:requests_total", SHED): "0+1x60",
    ("kvplane:attainment_total", 'class="batch",result="met"'): "0+1000x60",
    ("kvplane:attainment_total", MISSED): "0+10x60",
    ("kvplane:decisions_total", ""): "0+1000x60",
    ("kvplane:fallback_decisions_total", ""): "0+1x60",
    ("kvplane:decision_seconds_bucket", 'le="0.01"'): "0+990x60",
    ("kvplane:decision_seconds_bucket", 'le="0.1"'): "0+1000x60",
    ("kvplane:decision_seconds_bucket", 'le="+Inf"'): "0+1000x60",
    ("kvplane:audit_lag_seconds", ""): "1x60",
    ("kvplane:audit_spool_bytes", ""): "1000000x60",
    ("kvplane:audit_lost_entries_total", ""): "0x60",
    ("up", SCHEDULER): "1x60",
    ("kvplane:scheduler_audit_up", ""): "1x48 0 1x10",
    ("kvplane:scheduler_segments_total", 'result="refused"'): "0x60",
    ("kvplane:scheduler_segments_total", 'result="failed"'): "0x45 3x15",
    ("kvplane:scheduler_database_replacements_total", ""): "0x60",
    ("kvplane:scheduler_prune_failures_total", ""): "0x45 1x15",
    ("kvplane:scheduler_policy_info", 'pod="a",settings="1"'): "1x60",
    ("kvplane:scheduler_policy_info", 'pod="b",settings="1"'): "1x60",
    ("up", ROUTER): "1x60",
    ("kvplane:router_nodes", 'state="ready"'): "2x60",
    ("kvplane:router_nodes", 'state="unusable"'): "0x48 1x12",
    ("kvplane:placements_total", f'{ROUTER},verdict="placed"'): "0+1000x60",
    ("kvplane:placements_total", RESUMED): "0x42 200x18",  # one node has died
    ("kvplane:fallback_placements_total", ROUTER): "0+1x60",
}
STILL = {("vllm:generation_tokens_total", ""): "7x60", ("kvplane:decisions_total", ""): "7x60"}
STILL[("kvplane:fallback_decisions_total", "")] = "0x60"
TROUBLES = [
    ([], {}),
    ([], STILL | {("vllm:num_requests_running", ""): "0x60"}),
    (["EngineStalled"], STILL),
    (["NoNodes", "NodeDown"], {("up", ""): "0x60"}),
    (["RequestErrors"], {("kvplane:requests_total", 'class="batch",outcome="error"'): "0+1x60"}),
    (["SheddingLoad"], {("kvplane:requests_total", SHED): "0+50x60"}),
    (["TargetsMissed"], {("kvplane:attainment_total", MISSED): "0+500x60"}),
    (["DecidingInProcess"], {("kvplane:fallback_decisions_total", ""): "0+1000x60"}),
    (["SlowDecisions"], {("kvplane:decision_seconds_bucket", 'le="0.01"'): "0+100x60"}),
    (["AuditLagging"], {("kvplane:audit_lag_seconds", ""): "0+60x60"}),
    (["SpoolFilling"], {("kvplane:audit_spool_bytes", ""): "5000000000x60"}),
    (["AuditGap"], {("kvplane:audit_lost_entries_total", ""): "0+3x60"}),
    (["AuditFailing"], {("kvplane:scheduler_audit_up", ""): "1x45 0x15"}),
    (["SegmentsRefused"], {("kvplane:scheduler_segments_total", 'result="refused"'): "0x45 1x15"}),
    (["DatabaseReplaced"], {("kvplane:scheduler_database_replacements_total", ""): "0x45 1x15"}),
    (["PruningFailing"], {("kvplane:scheduler_prune_failures_total", ""): "0+1x60"}),
    (["SchedulerDown"], {("up", SCHEDULER): "0x60"}),
    (["PoliciesDiffer"], {("kvplane:scheduler_policy_info", 'pod="c",settings="2"'): "1x60"}),
]
ROUTER_TROUBLES = [
    ([], {}),
    ([], {("kvplane:requests_total", SHED): "0+500x60"}),  # which another node has served
    (["SheddingLoad"], {("kvplane:requests_total", f"{ROUTER},{SHED}"): "0+50x60"}),
    (["NoRouters", "RouterDown"], {("up", ROUTER): "0x60"}),
    (["RouterWithoutNodes"], {("kvplane:router_nodes", 'state="ready"'): "2x40 0x20"}),
    (["NodesUnusable"], {("kvplane:router_nodes", 'state="unusable"'): "1x60"}),
    (["PlacingInProcess"], {("kvplane:fallback_placements_total", ROUTER): "0+1000x60"}),
    (["StreamsResuming"], {("kvplane:placements_total", RESUMED): "0+50x60"}),
    (["RouterAuditLagging"], {("kvplane:audit_lag_seconds", ROUTER): "0+60x60"}),
    (["RouterSpoolFilling"], {("kvplane:audit_spool_bytes", ROUTER): "1500000000x60"}),
]
MONITORED = {"alerts": ON, "dashboard": ON, "serviceMonitor": ON}
MONITORED["autoscaling"] = ON | {"prometheusUrl": "http://prometheus:9090"}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    return render(tmp_path_factory.mktemp("monitoring"), MONITORED)


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    pools = {"both": {}, "prefill": {"autoscaling": {"queuedPerNode": 2}}}
    return render(tmp_path_factory.mktemp("routed"), MONITORED | {"router": ON, "pools": pools})


def rules(objects):
    return objects["PrometheusRule/kvplane"]["spec"]["groups"][0]["rules"]


def scaling_queries(objects, pool="node"):
    triggers = objects[f"ScaledObject/kvplane-{pool}"]["spec"]["triggers"]
    return {trigger["name"]: trigger["metadata"]["query"] for trigger in triggers}


def queries(objects):
    [dashboard] = map(json.loads, objects["ConfigMap/kvplane"]["data"].values())
    targets = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    drawn = [query.replace("$__rate_interval", "1m") for query in targets]
    return [*(rule["expr"] for rule in rules(objects)), *scaling_queries(objects).values(), *drawn]


def series(name, labels):
    if labels.startswith("namespace="):
        return f"{name}{{{labels}}}"
    source = {"kvplane:scheduler": SCHEDULER, "kvplane:router": ROUTER}.get(name.split("_")[0], POD)
    return f"{name}{{{source},{labels}}}"


def promtool(folder, rule_list, cases):
    """Each case is the series that differ from HEALTHY, and the samples that each query gives."""
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": series(name, labels), "values": values}
                for (name, labels), values in (HEALTHY | changed).items()
            ],
            "promql_expr_test": [
                {"expr": query, "eval_time": "50m", "exp_samples": samples}
                for query, samples in expected.items()
            ],
        }
        for changed, expected in cases
    ]
    (folder / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rule_list}]}))
    (folder / "tests.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": tests}))
    command = [needs.program("promtool"), "test", "rules", folder / "tests.yaml"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_each_alert_fires_for_its_trouble_alone_and_is_explained(objects, routed, tmp_path):
    firing = 'group by (alertname) (ALERTS{alertstate="firing"})'

    def samples(names):
        return [{"labels": f'{{alertname="Kvplane{name}"}}', "value": 1} for name in names]

    for release, troubles in (objects, TROUBLES), (routed, ROUTER_TROUBLES):
        cases = [(changed, {firing: samples(names)}) for names, changed in troubles]
        promtool(tmp_path, rules(release), cases)
    alerts = {rule["alert"] for rule in rules(routed)}
    assert alerts == {f"Kvplane{name}" for names, _ in TROUBLES + ROUTER_TROUBLES for name in names}
    manual = (needs.REPOSITORY / "docs/operations.md").read_text()
    assert alerts == set(re.findall(r"^\| `(Kvplane\w+)`", manual, re.M))


def test_every_query_is_valid_and_scaling_counts_only_the_chosen_classes(objects, tmp_path):
    scaling = scaling_queries(objects)
    expected = {
        scaling["queued-per-node"]: [{"labels": "{}", "value": 5}],
        scaling["running-per-node"]: [{"labels": "{}", "value": 200}],
        scaling["refusals-per-second-per-node"]: [],
    }
    recorded = [{"record": f"q{n}", "expr": query} for n, query in enumerate(queries(objects))]
    promtool(tmp_path, recorded, [({}, expected)])


def test_a_pool_scales_by_its_own_queue_and_by_what_routers_refuse(routed, tmp_path):
    scaling = scaling_queries(routed, "prefill")
    prefill = POD.replace("kvplane-node", "kvplane-prefill")
    changed = {
        ("kvplane:queue_depth", f'{prefill},class="standard"'): "7x60",
        ("kvplane:requests_total", f'{ROUTER},class="standard",outcome="shed"'): "0+120x60",
    }
    expected = {
        scaling["queued-per-node"]: [{"labels": "{}", "value": 7}],
        scaling["running-per-node"]: [],
        # With a sample a minute, a rate needs a longer window.
        scaling["refusals-per-second-per-node"].replace("1m", "5m"): [{"labels": "{}", "value": 2}],
    }
    recorded = [{"record": f"q{n}", "expr": query} for n, query in enumerate(queries(routed))]
    promtool(tmp_path, recorded, [(changed, expected)])
    for pool, threshold in ("prefill", "2"), ("node", "8"):
        spec = routed[f"ScaledObject/kvplane-{pool}"]["spec"]
        assert spec["scaleTargetRef"]["name"] == f"kvplane-{pool}"
        assert spec["triggers"][0]["metadata"]["threshold"] == threshold


def test_prometheus_scrapes_routers_and_each_pool_once(routed):
    selector = routed["ServiceMonitor/kvplane"]["spec"]["selector"]
    [among] = selector["matchExpressions"]
    services = [each["metadata"] for each in routed.values() if each["kind"] == "Service"]
    assert {
        each["name"]
        for each in services
        if selector["matchLabels"].items() <= each["labels"].items()
        and each["labels"][among["key"]] in among["values"]
    } == {"kvplane-node", "kvplane-prefill", "kvplane-router"}


def test_real_processes_have_every_series_that_a_query_names(
    objects, routed, tiny_model, processes
):
    services = {name: o for name, o in objects.items() if o["kind"] == "Service"}
    for monitor, job in (("kvplane", "kvplane-node"), ("kvplane-scheduler", "kvplane-scheduler")):
        spec = objects[f"ServiceMonitor/{monitor}"]["spec"]
        scraped = spec["selector"]["matchLabels"].items()
        jobs = [name for name, o in services.items() if scraped <= o["metadata"]["labels"].items()]
        assert jobs == [f"Service/{job}"]
        assert spec["endpoints"][0]["port"] in [
            p["name"] for p in services[jobs[0]]["spec"]["ports"]
        ]

    scheduler = processes.scheduler()
    node = processes.node(tiny_model, "--fake-step-ms", 0, "--scheduler", scheduler.address)
    router = processes.router(tiny_model, [node.grpc_address], scheduler.address).ready()
    urls = {
        "kvplane-router": f"{router.url}/metrics",
        "kvplane-node": f"{node.url}/metrics",
        "kvplane-scheduler": scheduler.wait_for(r"metrics are at (\S+)")[1],
    }
    samples = {
        job: [s for f in text_string_to_metric_families(node.http.get(url).text) for s in f.samples]
        for job, url in urls.items()
    }
    named = re.findall(r"(\w+:\w+)\{([^}]*)\}", " ".join(queries(objects) + queries(routed)))
    assert len(named) > 40
    for name, selector in named:
        wanted = dict(re.findall(r'(\w+)="([^"]*)"', selector))
        assert wanted.pop("namespace") == "llm"
        served = samples[wanted.pop("job", "kvplane-node")]
        assert any(s.name == name and wanted.items() <= s.labels.items() for s in served), name


@pytest.mark.parametrize(("flags", "port"), [({}, 9400), ({"metrics-port": 7000}, 7000)])
def test_scrapers_reach_the_port_on_which_a_scheduler_serves_metrics(
    tmp_path, monkeypatch, flags, port
):
    scrapers = [{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}]
    values = {"scheduler": {"flags": flags}, "networkPolicy": ON | {"scrapers": scrapers}}
    objects = render(tmp_path, values)
    [container] = objects["Deployment/kvplane-scheduler"]["spec"]["template"]["spec"]["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    settings = main.parse([*container["command"][1:], *container["args"]])
    assert (settings.metrics_host, settings.metrics_port) == ("0.0.0.0", port)
    assert {"name": "metrics", "containerPort": port} in container["ports"]
    ingress = objects["NetworkPolicy/kvplane-scheduler"]["spec"]["ingress"]
    assert {"ports": [{"port": "metrics"}], "from": scrapers} in ingress
