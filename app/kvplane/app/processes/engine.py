"""The engine process: it loads the model, sizes the pool and runs the loop."""

import hashlib
import logging
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace
from tokenizers import Tokenizer

from kvplane.app.processes.preparing import Prepared, node_name
from kvplane.app.processes.workers import load_model
from kvplane.app.settings.engine import EngineSettings
from kvplane.app.settings.serving import EngineProcessSettings
from kvplane.common import garbage, logs
from kvplane.common.child import as_socket
from kvplane.common.errors import SettingsError, UserError
from kvplane.contract.settings import Limits, PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.dataplane.audit.seat import take_seat
from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.drafting.fake import FakeDraftModel
from kvplane.dataplane.drafting.ngram import NgramDrafter
from kvplane.dataplane.drafting.options import NGRAM, SpeculativeConfig
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.link import FrontEndLink
from kvplane.dataplane.engine.loop import Pace
from kvplane.dataplane.engine.requests import classify
from kvplane.dataplane.engine.server import EngineServer
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.limits import span_bounds
from kvplane.dataplane.protocol.messages import Failed, Ready, Vocabulary
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.runner.encoder_room import EncoderRoom
from kvplane.dataplane.runner.fake_model import FakeModel
from kvplane.dataplane.runner.interface import BlockStore, Drafter
from kvplane.dataplane.runner.threaded import Threaded
from kvplane.dataplane.sampling.grammar import Grammars, Tokens
from kvplane.dataplane.scheduler_client.decider import Decider, InProcess
from kvplane.dataplane.scheduler_client.remote import Remote
from kvplane.dataplane.scheduler_client.replicas import Replicas
from kvplane.dataplane.text.detokenizer import stop_string_spotter

if TYPE_CHECKING:
    from kvplane.dataplane.runner.model_runner import ModelRunner


log = logging.getLogger(__name__)

_FIRST_CONTACT_S = 5


def main(front_end: Connection, settings: EngineProcessSettings, prepared: Prepared) -> None:
    logs.configure("engine")
    link = FrontEndLink(as_socket(front_end))
    front_end.close()
    fallback = InProcess(decide, PolicySettings())
    remote = Remote(
        Replicas(prepared.scheduler, prepared.access),
        settings.scheduler_timeout,
        fallback,
        prepared.spool,
    )
    try:
        engine, store, grammars, ready, async_scheduling = load_engine(
            settings, prepared, remote, link.vocabulary
        )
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
    host = socket.gethostname()
    with take_seat(prepared.spool, host) as seat:
        name = node_name(settings, host, seat)
        log.info("The audit knows this node as %s", name)
        revision = prepared.revision + ("+fp8-kv" if ready.kv_cache_dtype == "fp8" else "")
        spool = SpoolWriter(
            folder=prepared.spool,
            max_bytes=settings.spool.max_bytes,
            node=name,
            model=settings.model.name,
            revision=revision,
            seat=seat,
            host=host,
        )
        garbage.keep_pauses_short()
        link.send(replace(ready, node_name=name, revision=revision))
        audit_required = settings.spool.audit_required
        server = EngineServer(engine, store, grammars, link, spool, audit_required=audit_required)
        server.serve(Pace(async_scheduling=async_scheduling))
    remote.close()
    os._exit(0)  # all is written, and unloading torch takes a second


class Loaded(NamedTuple):
    engine: Engine
    store: BlockStore
    grammars: Grammars
    ready: Ready
    async_scheduling: bool


def load_engine(
    settings: EngineProcessSettings,
    prepared: Prepared,
    decider: Decider,
    await_vocabulary: Callable[[], Vocabulary],
) -> Loaded:
    config = settings.engine
    options = settings.model.options
    runner = load_model(
        prepared.model_folder,
        options,
        config.block_size,
        config.fake_step_ms,
        prepared.draft_folder,
    )
    vocabulary = await_vocabulary()
    limits = config.for_pool(config.kv_blocks or _blocks_from_memory(runner, config))
    room = runner.encoder_room
    limits = room.within(limits) if room else limits
    model_limit = runner.max_position_embeddings
    max_model_len = classify.fit_max_model_len(
        runner.footprint, limits, model_limit, config.max_model_len
    )
    runner.allocate(limits.kv_blocks)
    swap_blocks = runner.allocate_swap(config.swap_space)
    runner.warm_up(limits.max_num_batched_tokens, limits.max_num_seqs, max_model_len)
    log.info("Running %s on %s", settings.model.name, runner.description)
    log.info(
        "The KV pool has %d blocks of %d tokens (%.0f MiB); max_model_len is %d%s",
        limits.kv_blocks,
        config.block_size,
        limits.kv_blocks * runner.block_bytes / 2**20,
        max_model_len,
        f", fitted to the pool from the model's {model_limit}"
        if config.max_model_len is None and max_model_len < model_limit
        else "",
    )
    state_blocks = runner.footprint.state_blocks
    if state_blocks:
        log.info(
            "A request's recurrent state takes %d of those blocks, so at most %d run at once",
            state_blocks,
            min(limits.max_num_seqs, limits.kv_blocks // runner.footprint.held(1)),
        )
    if swap_blocks:
        log.info("The swap space has %d blocks", swap_blocks)
    tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)

    def watch_for_stop(submission: Submission) -> Callable[[int], bool]:
        to_text = partial(tokenizer.decode, skip_special_tokens=submission.skip_special_tokens)
        prompt = memoryview(submission.prompt).cast("i")
        return stop_string_spotter(to_text, prompt, submission.stop, submission.sampling.min_tokens)

    # On a CPU a plan made ahead takes a core from the step, and delays arrivals for nothing.
    blocking = not isinstance(runner, FakeModel) and runner.on_cpu
    async_scheduling = not blocking if config.async_scheduling is None else config.async_scheduling
    queued = Threaded(runner) if blocking and async_scheduling else runner
    engine = Engine(
        queued,
        Ledger(runner.footprint, limits.kv_blocks, config.enable_prefix_caching, swap_blocks),
        limits,
        decider,
        max_model_len=max_model_len,
        bounds=settings.queue,
        expert_permille=runner.expert_permille,
        stop_watcher=watch_for_stop,
        drafter=_drafter(runner, options.speculative_config),
    )
    eos_token_ids = runner.eos_token_ids | vocabulary.eos_token_ids
    vocab_size = max(runner.vocab_size, tokenizer.get_vocab_size())  # either may be the larger
    grammars = Grammars(Tokens(vocabulary.tokenizer_json, vocab_size, sorted(eos_token_ids)))
    ready = Ready(
        max_model_len=max_model_len,
        vocab_size=runner.vocab_size,
        eos_token_ids=runner.eos_token_ids,
        block_size=config.block_size,
        kv_blocks=limits.kv_blocks,
        max_num_seqs=limits.max_num_seqs,
        classes=decider.settings.classes,
        kv_cache_dtype="fp8" if runner.fp8_kv else "auto",
        state_blocks=state_blocks,
        kv_layout=_kv_layout(runner),
        most_span_tokens=_most_span_tokens(room, limits) if room else 0,
        why_no_images=runner.why_no_images,
    )
    return Loaded(
        engine=engine,
        store=queued,
        grammars=grammars,
        ready=ready,
        async_scheduling=async_scheduling,
    )


def _most_span_tokens(room: EncoderRoom, limits: Limits) -> int:
    log.info(
        "The encoder takes %d image tokens in a step, and its cache holds %d",
        room.budget,
        room.cache,
    )
    bounds = span_bounds(limits)
    for flag, tokens in bounds.items():
        if tokens < room.vision.most_tokens:
            log.warning(
                "An image can take %d tokens in one piece, but one of over %d is refused. Raise %s",
                room.vision.most_tokens,
                tokens,
                flag,
            )
    return min(bounds.values())


def _drafter(runner: "ModelRunner | FakeModel", config: SpeculativeConfig | None) -> Drafter | None:
    if config is None:
        return None
    source = config.model or "n-grams"
    log.info("Drafting up to %d tokens at a time, with %s", config.num_speculative_tokens, source)
    if config.method == NGRAM:
        return NgramDrafter(config)
    if isinstance(runner, FakeModel):
        return FakeDraftModel(runner, config.num_speculative_tokens)
    return runner.draft_model


def _kv_layout(runner: "ModelRunner | FakeModel") -> str:
    """Another release may arrange the same shapes in another way."""
    layout = f"{version('kvplane')} {runner.footprint} {runner.kv_layout()}"
    return hashlib.blake2b(layout.encode(), digest_size=8).hexdigest()


def _blocks_from_memory(runner: "ModelRunner | FakeModel", config: EngineSettings) -> int:
    affordable = runner.blocks_in_free_memory(config.max_num_batched_tokens, config.max_num_seqs)
    if affordable < 1:
        raise SettingsError(
            f"With the weights loaded, free memory has no room for a KV block of "
            f"{runner.block_bytes} bytes. Free some, or lower --max-num-batched-tokens."
        )
    return affordable
