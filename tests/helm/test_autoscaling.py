"""An upgrade leaves the number of nodes to the autoscaler."""

import pytest

from support import cluster as clusters
from support.cluster import CHART

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

AUTOSCALING = {"autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with clusters.running(tmp_path_factory.mktemp("cluster")) as started:
        started.define("keda.sh", "v1alpha1", "ScaledObject")
        yield started


# Helm 4 applies on the server, and Helm 3 patches from the client.
@pytest.mark.parametrize("server_side", ["true", "false"])
def test_no_upgrade_changes_the_number_of_nodes(cluster, server_side):
    namespace = cluster.restricted_namespace(f"server-side-{server_side}")
    workloads = f"/apis/apps/v1/namespaces/{namespace}"

    def nodes(kind="statefulsets"):
        return cluster.api.get(f"{workloads}/{kind}/kvplane-node").json()["spec"]["replicas"]

    def upgrade(values, *flags):
        flags = "--install", "-n", namespace, f"--server-side={server_side}", *flags
        cluster.helm("upgrade", "kvplane", CHART, *flags, values=values)

    def autoscale(count):
        cluster.api.patch(
            f"{workloads}/statefulsets/kvplane-node/scale?fieldManager=autoscaler",
            json={"spec": {"replicas": count}},
            headers={"content-type": "application/merge-patch+json"},
        ).raise_for_status()

    upgrade({"node": {"replicas": 4}})
    for _ in range(2):
        upgrade(AUTOSCALING)
        assert nodes() == 4
    for count in (6, 5):
        autoscale(count)
        upgrade(AUTOSCALING)
        assert nodes() == count
    cluster.helm("rollback", "kvplane", "-n", namespace)
    assert nodes() == {"true": 5, "false": 6}[server_side]

    autoscale(7)
    force = ["--force-conflicts"] * (server_side == "true")
    cluster.helm("rollback", "kvplane", 2, "-n", namespace, *force)
    assert nodes() == 4

    autoscale(7)
    upgrade({"node": {"replicas": 3}}, *force)
    assert nodes() == 3
    upgrade(AUTOSCALING | {"node": {"spool": {"persistent": False}}})
    assert nodes("deployments") == 3
