"""Turns `Experts`, and the product of its router, into kernel launches.

A **pair** is a token with one of its experts: pair `t * chosen + i` has token t's i-th choice. A
**batch** is up to 16, 32 or 64 pairs of one expert, which a block multiplies together.

    choose_experts    each pair's expert and weight
    sort_pairs        the list of batches, and the pairs of each
    multiply_experts  gate and up with the activation, then down: a row of results for each pair
    sum_pairs         each token's weighted sum, in a fixed order

The host never learns the choices. A grid has room for the most batches that the step could have,
and the blocks of the empty ones return at once, so an expert that nobody chose is not read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvplane.kernels.cuda.calls import Calls, over_rows, rows_of
from kvplane.kernels.cuda.device import start
from kvplane.kernels.cuda.launch import (
    FLOATS,
    HALVES,
    INT,
    INTS,
    ROW_THREADS,
    VECTOR,
    WARP,
    Launch,
    Module,
    Struct,
)
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.cuda.stacks import BATCH, MULTIPLY_EXPERTS, Stack
from kvplane.kernels.cuda.tiling import BAND, BLOCK_BANDS, TiledMatrix
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import ExpertMatrices, Experts, Project

MOST_EXPERTS = 1024
"""The sort has a thread for each."""

MOST_CHOSEN = WARP

SCORE_WARPS = 8
SCORE_TOKENS = 32
SCORE_EXPERTS = 16

SKEW = 2
"""A batch has room for so many times an expert's mean share, since routers have favourites."""

ROUTER_KERNELS = {
    "score_experts": Struct(
        "Scoring", {HALVES: "x weights bias", FLOATS: "logits", INT: "tokens inputs experts"}
    ),
    "choose_experts": Struct(
        "Choosing",
        {
            FLOATS: "logits choice_bias scales weights",
            INTS: "entries choices",
            INT: "experts chosen sigmoid renormalise groups chosen_groups",
        },
    ),
    "sort_pairs": Struct(
        "Sorting", {INTS: "choices batches sorted", INT: "pairs batch_size most_batches"}
    ),
    "sum_pairs": Struct(
        "Summing", {HALVES: "results out", FLOATS: "weights", INTS: "choices", INT: "width chosen"}
    ),
}


@dataclass(frozen=True)
class Router(Module):
    """The kernels that do not depend on the experts' format."""

    files = ("routing.cu",)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}-routing"

    @property
    def constants(self) -> Mapping[str, object]:
        return {
            "BFLOAT16": int(self.dtype == torch.bfloat16),
            "ROW_THREADS": ROW_THREADS,
            "MOST_EXPERTS": MOST_EXPERTS,
            "SCORE_WARPS": SCORE_WARPS,
            "SCORE_TOKENS": SCORE_TOKENS,
            "SCORE_EXPERTS": SCORE_EXPERTS,
        }

    @property
    def kernels(self) -> Mapping[str, Struct]:
        return ROUTER_KERNELS

    @property
    def structs(self) -> tuple[Struct, ...]:
        return (*super().structs, BATCH)

    def threads(self, kernel: str) -> int:
        return {
            "score_experts": SCORE_WARPS * WARP,
            "choose_experts": WARP,
            "sort_pairs": MOST_EXPERTS,
            "sum_pairs": ROW_THREADS,
        }[kernel]

    def shared_bytes(self, kernel: str) -> int:
        words = {
            "score_experts": SCORE_WARPS * SCORE_TOKENS * SCORE_EXPERTS,
            "choose_experts": 2 * MOST_EXPERTS + MOST_EXPERTS // 2,
            "sort_pairs": MOST_EXPERTS + WARP,
        }
        return 4 * words.get(kernel, 0)


class Batching(NamedTuple):
    """How a step's pairs are cut into batches, whatever the router chooses."""

    experts: int
    chosen: int

    def size(self, tokens: int) -> int:
        wanted = min(tokens, SKEW * tokens * self.chosen / self.experts)
        return min((n for n in MULTIPLY_EXPERTS if n >= wanted), default=max(MULTIPLY_EXPERTS))

    def most(self, tokens: int, size: int) -> int:
        """Each expert in use may open a batch with one pair. It never falls as tokens grow."""
        pairs = tokens * self.chosen
        in_use = min(self.experts, pairs)
        return min(in_use + (pairs - in_use) // size, in_use * -(-tokens // size))


def check_routing(op: Experts) -> None:
    """Raise KernelError if there are no kernels for it."""
    if op.logits.width > MOST_EXPERTS or op.routing.chosen > MOST_CHOSEN:
        raise KernelError(
            f"they choose up to {MOST_CHOSEN} of up to {MOST_EXPERTS} experts, and the model "
            f"chooses {op.routing.chosen} of {op.logits.width}"
        )


def suits_router_kernel(op: Project) -> bool:
    """Otherwise the logits are rounded to 16 bits, like the result of any other product."""
    matrix = op.matrix
    plain = not (isinstance(matrix, TiledMatrix) or matrix.gated or op.accumulate)
    return plain and matrix.outputs == op.out.width and matrix.inputs % VECTOR == 0


class ExpertsLowering:
    def __init__(self, calls: Calls, memory: Memory) -> None:
        self._calls = calls
        self._memory = memory
        self._router = Router(calls.variant.dtype)

    def score(self, op: Project, x: Tensor) -> None:
        """A router's product, into float32. In bfloat16, close logits would tie."""
        device = self._calls.device
        device.load(self._router)
        launch = Launch.of(
            self._router,
            "score_experts",
            x=x,
            weights=op.matrix.data,
            bias=op.matrix.bias,
            logits=self._memory[op.out],
            inputs=op.matrix.inputs,
            experts=op.out.width,
            tokens=0,
        )
        expert_runs = -(-op.out.width // SCORE_EXPERTS)

        def run(rows: int) -> None:
            start(device, launch.counting(tokens=rows), (-(-rows // SCORE_TOKENS), expert_runs))

        self._calls.with_rows(op.out, run)

    def mix(self, op: Experts, x: Tensor, out: Tensor) -> None:
        """out = the mixture. Both `x` and `out` have 16 bits."""
        memory = self._memory
        routing = op.routing
        experts = op.logits.width
        # The kernels check nothing, and would index by these.
        assert len(op.gate_up.each) == len(op.down.each) == experts >= routing.chosen
        assert routing.groups == 1 or (experts % routing.groups == 0 and experts > routing.groups)
        choices = memory.scratch("choices", op.x, routing.chosen, torch.int32)
        weights = memory.scratch("weights of choices", op.x, routing.chosen, torch.float32)
        results = memory.scratch("results of pairs", op.x, routing.chosen * op.out.width)
        self._calls.launch(
            "choose_experts",
            lambda sizes: (rows_of(op.x, sizes), 1),
            self._router,
            logits=memory[op.logits],
            choice_bias=op.choice_bias,
            scales=op.scales,
            entries=None if op.x.sampled_only else memory.listed("entries"),
            choices=choices,
            weights=weights,
            experts=experts,
            chosen=routing.chosen,
            sigmoid=int(routing.sigmoid),
            renormalise=int(routing.renormalise),
            groups=routing.groups,
            chosen_groups=routing.chosen_groups,
        )
        self._sort_and_multiply(op, x, choices, results)
        self._calls.launch(
            "sum_pairs",
            over_rows(op.x, op.out.width),
            self._router,
            results=results,
            weights=weights,
            choices=choices,
            out=out,
            width=op.out.width,
            chosen=routing.chosen,
        )

    def _sort_and_multiply(self, op: Experts, x: Tensor, choices: Tensor, results: Tensor) -> None:
        device = self._calls.device
        memory = self._memory
        chosen = op.routing.chosen
        batching = Batching(experts=op.logits.width, chosen=chosen)
        most = {size: batching.most(len(x), size) for size in MULTIPLY_EXPERTS}
        lists: dict[str, Any] = {
            "batches": memory.indices("batches", len(BATCH.fields) * max(most.values())),
            "sorted": memory.indices("sorted pairs", max(size * n for size, n in most.items())),
        }
        inner = memory.scratch("inner of pairs", op.x, chosen * op.down.each[0].inputs)
        sort = Launch.of(
            self._router,
            "sort_pairs",
            **lists,
            choices=choices,
            pairs=0,
            batch_size=0,
            most_batches=0,
        )

        def product(matrices: ExpertMatrices, x: Tensor, per_row: int, out: Tensor) -> _Product:
            assert isinstance(matrices, Stack)
            arguments = matrices.arguments | lists
            arguments |= {"pairs_per_row": per_row, "activation": op.activation.value}
            launches = {
                size: Launch.of(matrices.module, kernel, x=x, out=out, **arguments)
                for size, kernel in MULTIPLY_EXPERTS.items()
            }
            return _Product(launches, band_runs=-(-matrices.each[0].rows // (BLOCK_BANDS * BAND)))

        products = product(op.gate_up, x, chosen, inner), product(op.down, inner, 1, results)

        def run(rows: int) -> None:
            size = batching.size(rows)
            batches = batching.most(rows, size)
            counts = {"pairs": rows * chosen, "batch_size": size, "most_batches": batches}
            start(device, sort.counting(**counts), (1, 1))
            for launches, band_runs in products:
                start(device, launches[size], (batches * band_runs, 1))

        self._calls.with_rows(op.x, run)


class _Product(NamedTuple):
    launches: dict[int, Launch]  # by the size of a batch
    band_runs: int  # and so the blocks of one batch
