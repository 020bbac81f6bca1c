"""How `serve --data-parallel-size` shares a machine among its nodes."""

import pytest

from kvplane.app.cli.main import parse
from kvplane.app.processes import local_nodes
from kvplane.common.errors import UserError


@pytest.fixture
def shares(tmp_path, monkeypatch):
    """On a machine with nine cores and four GPUs."""
    monkeypatch.setattr(local_nodes, "usable_threads", lambda: 9)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidia5", "nvidiactl"):
        (tmp_path / name).touch()
    return lambda flags: local_nodes.environments(parse(["serve", "m", *flags.split()]), tmp_path)


def test_each_node_has_its_own_gpus(shares, monkeypatch):
    assert [each["CUDA_VISIBLE_DEVICES"] for each in shares("-dp 2 -tp 2")] == ["0,1", "2,3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-ab")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in shares("-dp 2")] == ["3", "GPU-ab"]


def test_nodes_on_the_cpu_share_its_cores(shares):
    assert shares("-dp 2 --device cpu") == [{"OMP_NUM_THREADS": "4"}] * 2
    assert shares("-dp 12 --fake-step-ms 1") == [{"OMP_NUM_THREADS": "1"}] * 12


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-dp 3 -tp 2", "needs 6 GPUs, but this machine shows 4"),
        ("-dp 2 --device cuda:1", "one GPU"),
    ],
)
def test_nodes_do_not_share_a_gpu(shares, flags, complaint):
    with pytest.raises(UserError, match=complaint):
        shares(flags)
