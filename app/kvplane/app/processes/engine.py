"""The engine process: it loads the model, sizes the pool and runs the loop."""

import gc
import logging
import os
import socket
import sys
from pathlib import Path

import msgspec

from kvplane.common import logs
from kvplane.common.access import Access
from kvplane.common.child import attach
from kvplane.common.errors import UserError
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


log = logging.getLogger(__name__)

_FIRST_CONTACT_S = 5


def _main() -> None:
    config, connection = attach(EngineConfig)
    logs.configure("engine")
    # Imported only now: the parent needs just the class above, and signals are ignored by here.
    from kvplane.app.processes.loading import load_engine
    from kvplane.contract.settings import PolicySettings
    from kvplane.controlplane.policy import decide
    from kvplane.dataplane.audit.spool import SpoolWriter
    from kvplane.dataplane.engine.link import FrontEndLink
    from kvplane.dataplane.engine.loop import Loop
    from kvplane.dataplane.engine.requests.grammar_wait import Intake
    from kvplane.dataplane.protocol.messages import Failed
    from kvplane.dataplane.scheduler_client.decider import InProcess
    from kvplane.dataplane.scheduler_client.remote import Remote
    from kvplane.dataplane.scheduler_client.replicas import Replicas

    link = FrontEndLink(connection)
    fallback = InProcess(decide, PolicySettings())
    remote = Remote(
        Replicas(config.scheduler, config.access),
        config.scheduler_timeout,
        fallback,
        Path(config.spool),
    )
    try:
        engine, grammars, ready, asks_ahead = load_engine(config, remote, link.vocabulary)
    except UserError as error:
        link.send(Failed(str(error)))
        sys.exit(2)
    if not remote.wait_until_connected(_FIRST_CONTACT_S):
        log.warning(
            "No scheduler answers (%s). Until one does, this node decides in process, by %s, "
            "and its audit waits in the spool. Check --scheduler",
            remote.last_fault,
            remote.settings.scheduling_policy,
        )
    spool = SpoolWriter(
        Path(config.spool),
        config.spool_max_bytes,
        socket.gethostname(),
        config.model,
        config.revision,
    )
    gc.freeze()  # or each full collection walks all of torch and transformers, mid-stream
    link.send(ready)
    intake = Intake(engine, grammars, link.wake)
    modes = {"audit_required": config.audit_required, "asks_ahead": asks_ahead}
    Loop(engine, intake, link, spool, **modes).run()
    remote.close()
    os._exit(0)  # all is written, and unloading torch takes a second


if __name__ == "__main__":
    _main()
