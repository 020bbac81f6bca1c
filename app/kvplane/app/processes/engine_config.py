"""What the front end tells the engine process at its start."""

import msgspec

from kvplane.common.access import Access
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.runner.options import ModelOptions


class EngineConfig(msgspec.Struct):
    """The model's place, and the flags of the same names."""

    model: str
    folder: str
    revision: str
    scheduler: str
    access: Access
    spool: str
    spool_max_bytes: int
    options: ModelOptions
    block_size: int
    kv_blocks: int | None
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    bounds: QueueBounds
    swap_space: float | None
    waiting_window: int | None
    enable_prefix_caching: bool
    scheduler_timeout: float
    audit_required: bool
    async_scheduling: bool | None
    fake_step_ms: int | None
