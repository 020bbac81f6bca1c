"""The engine's limits, the bounds on its queue, and its spool."""

import re
from dataclasses import replace

from kvplane.app.settings.flags import flag, group, settings, switch
from kvplane.app.settings.kinds import (
    COUNT,
    GIBIBYTES,
    LENGTH_OR_AUTO,
    SECONDS_AS_NS,
    SIZE,
    SWITCH,
    Kind,
    text,
    whole_number,
)
from kvplane.contract.settings import Limits
from kvplane.dataplane.protocol.limits import QueueBounds

_SPOOL_SIZE = replace(
    SIZE, expected="a size that a spool can have, such as 1GiB", valid=lambda it: 0 < it <= 2**62
)
_NODE_NAME = Kind(
    "NAME",
    str,
    "a name of 1 to 253 ASCII letters, digits and signs, without spaces",
    lambda name: re.fullmatch("[!-~]{1,253}", name),
)


@settings
class BatchLimits:
    block_size: int = flag(COUNT, "tokens in a KV block", default=16)
    max_model_len: int | None = flag(
        LENGTH_OR_AUTO, "longest prompt plus output (default: the model's, or what the pool holds)"
    )
    max_num_seqs: int = flag(COUNT, "requests that may hold KV at once", default=256)
    max_num_batched_tokens: int = flag(COUNT, "tokens in one step", default=2048)


@settings
class EngineLimits(BatchLimits):
    """What a real engine and a simulated one both have."""

    kv_blocks: int | None = flag(
        COUNT,
        "blocks in the KV pool (default: sized from free memory, or by a simulation's --cost)",
        aliases=("--num-gpu-blocks-override",),
    )
    waiting_window: int | None = flag(
        COUNT, "requests of each queue that the scheduler sees (default: --max-num-seqs)"
    )
    enable_prefix_caching: bool = switch("reuse the KV of a prompt's known start", default=True)

    def for_pool(self, kv_blocks: int) -> Limits:
        return Limits(
            kv_blocks=kv_blocks,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            waiting_window=self.waiting_window or self.max_num_seqs,
        )


@settings
class EngineSettings(EngineLimits):
    swap_space: float | None = flag(
        GIBIBYTES, "host memory for the KV of evicted requests (default: 4 on a GPU, 0 on a CPU)"
    )
    async_scheduling: bool | None = flag(
        SWITCH, "ask for the next plan while a step computes (default: on, except on a CPU)"
    )
    fake_step_ms: int | None = flag(
        whole_number(0, 60_000, "MS"),
        "for load tests: load no weights, take this long for a step, and make tokens up",
    )


def queue_bounds(default_reqs: int | None = None) -> QueueBounds:
    return group(
        QueueBounds,
        "queue bounds, beyond which the worst class gets 429",
        max_num_queued_reqs=flag(COUNT, "requests that may wait to start", default=default_reqs),
        max_num_queued_tokens=flag(COUNT, "prompt tokens that may wait to start"),
        max_num_queued_reqs_per_tenant=flag(COUNT, "requests of one tenant that may wait to start"),
        queue_timeout_ns=flag(
            SECONDS_AS_NS, "how long a request may wait to start", name="--queue-timeout"
        ),
        shed_early=switch("under slo, turn away what would not be served in time", default=True),
    )


@settings
class SpoolLocation:
    folder: str | None = flag(
        text("DIR"), "where the audit waits (default: under ~/.local/state)", name="--spool"
    )
    max_bytes: int = flag(
        _SPOOL_SIZE, "beyond this the audit records a gap", default="1GiB", name="--spool-max-bytes"
    )


@settings
class SpoolSettings(SpoolLocation):
    node_name: str | None = flag(_NODE_NAME, "this node's name in the audit (default: HOST:PORT)")
    audit_required: bool = switch("refuse requests while the spool is full")
