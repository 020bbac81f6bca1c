"""`kvplane calibrate`"""

import asyncio
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from tempfile import TemporaryDirectory

import msgspec
from tqdm import tqdm

from kvplane.app.cli import extras
from kvplane.app.processes.preparing import fetch
from kvplane.app.settings.flags import group_of
from kvplane.app.settings.model import ModelSettings
from kvplane.app.settings.tools import CalibrateSettings
from kvplane.common.errors import UserError
from kvplane.common.words import duration
from kvplane.contract.cost import PERMILLE, StepCost
from kvplane.dataplane.engine.cost_meter import Sample
from kvplane.tools.simulator.cost_file import write_cost_file
from kvplane.tools.simulator.part_timing import exercise_drafter, exercise_encoder, recorded_cost
from kvplane.tools.simulator.real_node import RealNode, real_node
from kvplane.tools.simulator.step_timing import NODE_FLAGS, StepTimer

_POOR_FIT = 0.15  # as the median error


def run(settings: CalibrateSettings) -> int:
    extras.require_node()
    if settings.output.is_dir() or not settings.output.parent.is_dir():
        raise UserError(
            f"Cannot write {settings.output}. Give --output a file in a folder that exists."
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the node is stopped too
    model = settings.model
    model_flags = model_flags_of(model)
    if model.hf_token:
        os.environ["HF_TOKEN"] = model.hf_token
    # First, so that a mistake in --speculative-config comes out at once.
    of_drafter = _time_drafter(settings) if model.options.speculative_config else {}
    timer, encode_ps = _time_model(settings)
    from kvplane.dataplane.models.implementation import config_for
    from kvplane.dataplane.models.weights.shard import split

    config = config_for(fetch(model).folder, model.options)
    shard = split(config, model.options.tensor_parallel_size)[0]
    file = msgspec.structs.replace(
        timer.cost_file(config.expert_permille),
        about=" ".join([model.name, *model_flags, f"--temperature={settings.temperature:g}"]),
        layer_windows=shard.config.cache_map.groups.windows,
        encode_ps=encode_ps,
        **of_drafter,
    )
    print(_in_words(file.cost, timer.samples))
    print(f"A request spends {duration(file.request_ps / 1e12)} outside steps.")
    if file.encode_ps:
        print(f"Encoding takes {duration(file.encode_ps / 1e12)} for each token of an image.")
    if model.options.speculative_config:
        print(_drafter_in_words(file.cost))
    groups = len(file.layer_windows)
    in_groups = f" in each of {groups} layer groups" if groups > 1 else ""
    print(f"The KV pool holds {(file.pool_tokens or 0) // groups:,} tokens{in_groups}.")
    if file.state_tokens:
        print(f"A request's recurrent state takes the room of {file.state_tokens // groups:,}.")
    write_cost_file(file, settings.output)
    print(f"Next: kvplane simulate TRACE --cost {settings.output}")
    return 0


def model_flags_of(model: ModelSettings) -> list[str]:
    """Without the token, since others can read a command line or a cost file."""
    return list(group_of(ModelSettings).spell(replace(model, hf_token=None)))


def _time_model(settings: CalibrateSettings) -> tuple[StepTimer, int]:
    """And `encode_ps`. With drafts, a stream's tokens would not tell how long a step takes."""
    model = settings.model
    plain = replace(model, options=replace(model.options, speculative_config=None))
    print(f"Starting {model.name}, to time it for {settings.duration:g} s", file=sys.stderr)
    with _scratch_audit() as db:
        with real_node(model.name, [*model_flags_of(plain), *NODE_FLAGS], db=db) as node:
            timer = _time_with_progress(node, settings.duration, settings.temperature)
            has_encoded = asyncio.run(exercise_encoder(node))
        return timer, recorded_cost(db).encode_ps if has_encoded else 0


def _time_drafter(settings: CalibrateSettings) -> dict[str, int]:
    """Fields of the cost file. A draft model's weights and KV make the pool smaller too."""
    model = settings.model
    print(f"Starting {model.name}, to time its drafter", file=sys.stderr)
    with _scratch_audit() as db:
        with real_node(model.name, [*model_flags_of(model), *NODE_FLAGS], db=db) as node:
            asyncio.run(exercise_drafter(node, settings.temperature, settings.duration / 4))
        cost = recorded_cost(db)
    return {
        "drafting_ps": cost.drafting_ps,
        "draft_pass_ps": cost.draft_pass_ps,
        "draft_token_ps": cost.draft_token_ps,
        "pool_tokens": node.pool_tokens,
        "max_model_len": node.max_model_len,
    }


@contextmanager
def _scratch_audit() -> Iterator[str]:
    with TemporaryDirectory(prefix="kvplane-") as folder:
        yield f"sqlite:///{folder}/audit.db"


def _drafter_in_words(cost: StepCost) -> str:
    once, each_pass, each_token = (
        duration(ps / 1e12) for ps in (cost.drafting_ps, cost.draft_pass_ps, cost.draft_token_ps)
    )
    return f"Drafting takes {once} + {each_pass} a pass + {each_token} a token read or drafted."


def _time_with_progress(node: RealNode, duration_s: float, temperature: float) -> StepTimer:
    began = time.monotonic()
    layout = "Timing steps {percentage:3.0f}%|{bar}|"
    with tqdm(total=duration_s, bar_format=layout, leave=False, disable=None) as bar:

        def show() -> None:
            bar.update(min(duration_s, time.monotonic() - began) - bar.n)

        timer = StepTimer(node, temperature, show)
        asyncio.run(timer.measure(duration_s))
    return timer


def _in_words(cost: StepCost, samples: Sequence[Sample]) -> str:
    errors = sorted(abs(cost.step_ns(work) / took_ns - 1) for work, took_ns in samples)
    doubt = "\nThat is a poor fit. If the machine was busy, calibrate again when it is idle."
    took = {name: duration(ps / 1e12) for name, ps in asdict(cost).items()}
    floor = took["floor_ps"]
    if cost.expert_permille:
        floor += f" x (1 - {1 - cost.expert_permille / PERMILLE:g}^tokens) for the experts"
    return (
        f"A step takes {took['base_ps']}\n"
        f"  + max({floor} + {took['floor_token_ps']} a token, "
        f"{took['token_ps']} a token)\n"
        f"  + {took['sample_ps']} a sampled row\n"
        f"  + {took['context_ps']} a context token of a decode\n"
        f"  + {took['pair_ps']} a query-key pair of a prefill.\n"
        f"Fitted to {len(samples)} timings, of up to {max(w.samples for w, _ in samples)} requests "
        f"and {max(w.tokens for w, _ in samples):,} tokens a step. It is off by "
        f"{statistics.median(errors):.1%} at the median and {errors[len(errors) * 9 // 10]:.1%} "
        "at the 90th percentile."
    ) + (doubt if statistics.median(errors) > _POOR_FIT else "")
