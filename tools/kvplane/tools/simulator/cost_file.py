"""The cost file: what a node's steps cost and how much KV it has. `calibrate` writes it."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated

import msgspec

from kvplane.common import reading
from kvplane.common.errors import UserError
from kvplane.contract.bounds import Count, Positive
from kvplane.contract.cost import DENSE, PERMILLE, PS_PER_NS, StepCost
from kvplane.contract.footprint import FULL_ATTENTION

Picoseconds = Annotated[int, msgspec.Meta(ge=0, le=10**14)]
LayerWindows = Annotated[tuple[Count, ...], msgspec.Meta(min_length=1, max_length=256)]

# Estimated for an 8B model on an H100 from its bandwidth and arithmetic rate; not measured.
# `pair_ps` assumes 500 TFLOP/s of attention, and `encode_ps` Gemma 3's encoder at that rate.
DEFAULT_COST = StepCost(
    base_ps=1_000_000_000,
    floor_ps=5_300_000_000,
    token_ps=27_000_000,
    context_ps=47_000,
    pair_ps=1_050,
    swap_ps=5_000_000,
    encode_ps=40_000_000,
)


class CostFile(msgspec.Struct, frozen=True, omit_defaults=True):
    about: str = ""
    base_ps: Picoseconds = 0
    floor_ps: Picoseconds = 0
    floor_token_ps: Picoseconds = 0
    token_ps: Picoseconds = 0
    sample_ps: Picoseconds = 0
    context_ps: Picoseconds = 0
    pair_ps: Picoseconds = 0
    swap_ps: Picoseconds = 0
    expert_permille: Annotated[int, msgspec.Meta(ge=0, le=PERMILLE)] = DENSE
    drafting_ps: Picoseconds = 0
    draft_pass_ps: Picoseconds = 0
    draft_token_ps: Picoseconds = 0
    encode_ps: Picoseconds = 0
    request_ps: Picoseconds = 0  # what a request's first token takes besides steps
    pool_tokens: Positive | None = None
    max_model_len: Positive | None = None
    layer_windows: LayerWindows = (FULL_ATTENTION,)
    state_tokens: Count = 0  # of `pool_tokens`, what a request's recurrent state takes

    @property
    def cost(self) -> StepCost:
        return StepCost(**{field.name: getattr(self, field.name) for field in fields(StepCost)})

    @property
    def request_ns(self) -> int:
        return self.request_ps // PS_PER_NS


DEFAULT_COST_FILE = CostFile(**asdict(DEFAULT_COST))


def read_cost_file(path: Path) -> CostFile:
    value = reading.read_json(path)
    file = reading.convert(value, CostFile, str(path), kind="setting")
    if not (file.base_ps or file.floor_ps or file.floor_token_ps or file.token_ps):
        raise UserError(
            f"{path}: by this file a step takes no time. Give base_ps, floor_ps or token_ps, "
            "or have `kvplane calibrate` write the file."
        )
    return file


def write_cost_file(file: CostFile, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(file)) + b"\n")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Change --output.") from None
