"""What a worker says when a collective fails."""

from unittest.mock import Mock

import pytest
import torch
from torch import distributed

from kvplane.dataplane.runner import collectives


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError, "^CUDA out of"),
        (
            distributed.DistBackendError("NCCL error. Cuda failure 2 'out of memory'"),
            torch.OutOfMemoryError,
            "^NCCL error",
        ),
        (RuntimeError("Connection closed by peer"), SystemExit, "lost touch: Connection closed"),
    ],
    ids=["torch's memory", "NCCL's memory", "a lost worker"],
)
def test_only_a_lost_worker_reads_as_one(monkeypatch, error, raised, message):
    monkeypatch.setattr(distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(distributed, "all_reduce", Mock(side_effect=error))
    monkeypatch.setattr(distributed, "gather", Mock(side_effect=error))
    with pytest.raises(raised, match=message):
        collectives.all_reduce(torch.ones(1))
    with pytest.raises(raised, match=message):
        collectives.gather_columns(torch.ones(1, 2), [2, 2])
