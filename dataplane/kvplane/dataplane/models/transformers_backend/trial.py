"""Compares a model's packed and chunked requests with plain runs of it, at start-up.

In 16 bits, logits drift apart through the layers until rounding hides faults. So the two runs are
compared at each **stage**: each block's output, and attention's inputs and output. After each
stage the packed run goes on from the plain run's values, so rounding never adds up, and the first
stage that differs is the one at fault.
"""

import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvplane.dataplane.models.cache_map import CacheMap
from kvplane.dataplane.models.implementation import UnfitError
from kvplane.dataplane.models.transformers_backend import hook
from kvplane.dataplane.models.transformers_backend.hook import Call
from kvplane.dataplane.models.transformers_backend.program import TransformersProgram, on_device
from kvplane.dataplane.models.transformers_backend.survey import Survey
from kvplane.kernels.layout import Layout

CHUNKS = ((26, 1, 9), (1, 14, 1), (11, 4, 1))
"""Of each request, by step. The last request's positions are the last of the context."""

TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}
"""Of the norm of a token's values at a stage. It is a few roundings."""

OUTLIERS = 0.25
"""Of a request's tokens, at a stage. Rounding can settle a router's near tie either way."""

_Stage = tuple[str, int]
"""A name, and how often it has come before in the pass."""

_Watcher = Callable[[str, Tensor], Tensor]
"""It gets a stage's name and values, and returns the values to go on from."""


@dataclass(frozen=True)
class _Request:
    token_ids: list[int]
    chunks: tuple[int, ...]
    first_position: int  # Attention sees nothing before it, in either run.
    plain: dict[_Stage, Tensor]  # [tokens, values]


@dataclass(frozen=True, kw_only=True)
class Trial:
    program: TransformersProgram
    survey: Survey
    cache_map: CacheMap
    context: int
    block_size: int
    dtype: torch.dtype

    def run(self) -> None:
        """Raise UnfitError if the two differ."""
        chance = random.Random(0)
        differ = "its packed requests differ from plain runs"
        with hook.blaming_model("in its trial"):
            near = [self._plain_run(chunks, chance, far=False) for chunks in CHUNKS[:-1]]
            if fault := self._first_fault(near):
                raise UnfitError(f"{differ}: {fault}")
            far = self._plain_run(CHUNKS[-1], chance, far=True)
            if fault := self._first_fault([*near, far]):
                raise UnfitError(
                    f"{differ} once one is {self.context:,} tokens long: {fault}. A lower "
                    "max_position_embeddings in --hf-overrides may avoid that"
                )

    def _plain_run(self, chunks: tuple[int, ...], chance: random.Random, far: bool) -> _Request:
        """With the model's own attention, masks and cache, and the positions that it works out.

        It takes two passes, so that whatever else the model keeps in its cache has its effect.
        """
        model = self.program.model
        if sum(chunks) > self.context:
            chunks = (1,) * self.context
        length = sum(chunks)
        first_position = self.context - length if far else 0
        token_ids = chance.choices(_text_tokens(model, self.survey.vocab_size), k=length)
        cache = _LongCache(model.config, first_position)
        first = self._plain_pass(token_ids[: length // 2], cache)
        second = self._plain_pass(token_ids[length // 2 :], cache)
        return _Request(
            token_ids=token_ids,
            chunks=chunks,
            first_position=first_position,
            plain={at: torch.cat((first[at], second[at])) for at in first if at in second},
        )

    def _plain_pass(self, token_ids: list[int], cache: DynamicCache) -> dict[_Stage, Tensor]:
        model = self.program.model
        stages: dict[_Stage, Tensor] = {}
        seen: Counter[str] = Counter()

        def keep(name: str, values: Tensor) -> Tensor:
            if values.shape[:2] == (1, len(token_ids)):
                stages[name, seen[name]] = values.reshape(len(token_ids), -1).to("cpu", copy=True)
            seen[name] += 1
            return values

        with torch.no_grad(), self._watching(keep), _eager(model, partial(self._attend, keep)):
            input_ids = torch.tensor([token_ids], device=model.device)
            logits = model(
                input_ids=input_ids, cache=cache, use_cache=True, return_dict=True
            ).logits
        if not logits.max(dim=-1).values.isfinite().all():
            raise UnfitError("its logits are not finite, which a wider --dtype may mend")
        keep("the logits", logits[..., : self.survey.vocab_size])
        return stages

    def _attend(
        self,
        watch: _Watcher,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **arguments: Any,
    ) -> tuple[Tensor, None]:
        """The model's eager attention, but in float32: scores in 16 bits would be far off."""
        eager = sys.modules[type(module).__module__].eager_attention_forward
        name = self._names[module]
        new = slice(-query.shape[2], None)
        _watch_inputs(watch, name, query, key[:, :, new], value[:, :, new])
        parts = query.float(), key.float(), value.float()
        attended, _ = eager(module, *parts, attention_mask, **arguments)
        return watch(f"the attention of {name}", attended.to(query.dtype)), None

    def _first_fault(self, requests: Sequence[_Request]) -> str | None:
        errors: dict[tuple[_Stage, int], list[float]] = {}
        groups = self.cache_map.groups.windows
        width = -(-max(map(sum, CHUNKS)) // self.block_size) * len(groups)
        shape = self.cache_map.shape(width * len(requests), self.block_size)
        # In float32, since kernels round more with a narrower cache, by how large the keys are.
        cache = torch.full(shape, torch.nan, device=self.program.model.device)
        for step in zip_longest(*(_stretches(request.chunks) for request in requests)):
            rows = {row: stretch for row, stretch in enumerate(step) if stretch}
            layout = Layout.of(
                token_ids=[requests[row].token_ids[at] for row in rows for at in rows[row]],
                starts=[stretch.start for stretch in rows.values()],
                lengths=[len(stretch) for stretch in rows.values()],
                block_tables=[range(row, shape[2], len(requests)) for row in rows],
                sampled=range(sum(map(len, rows.values()))),
                block_size=self.block_size,
                windows=groups,
            )
            tokens = [(row, at) for row in rows for at in rows[row]]
            for stage, by_token in self._packed_step(requests, tokens, layout, cache).items():
                for (row, _), error in zip(tokens, by_token.tolist(), strict=True):
                    errors.setdefault((stage, row), []).append(error)
        for ((name, _), _), each in errors.items():
            error = float(torch.tensor(each).nan_to_num(nan=1.0).quantile(1 - OUTLIERS))
            if error > TOLERANCE[self.dtype]:
                return f"{name} by {error:.2g}, where {TOLERANCE[self.dtype]:g} is allowed"
        return None

    def _packed_step(
        self,
        requests: Sequence[_Request],
        tokens: Sequence[tuple[int, int]],
        layout: Layout,
        cache: Tensor,
    ) -> dict[_Stage, Tensor]:
        """Each token's error at each stage. A token is a request's row, and an index in it."""
        errors = {}
        seen: Counter[str] = Counter()

        def correct(name: str, values: Tensor) -> Tensor:
            stage = name, seen[name]
            seen[name] += 1
            if not all(stage in request.plain for request in requests):
                return values
            plain = torch.stack([requests[row].plain[stage][at] for row, at in tokens]).to(values)
            if values.numel() != plain.numel():
                raise UnfitError(f"it does not compute {name} from each token's own position")
            errors[stage] = _relative(values.reshape(plain.shape).float(), plain.float())
            return plain.view(values.shape)

        def attend(call: Call) -> Tensor:
            name = self._names[call.module]
            query, key, value = _watch_inputs(correct, name, call.query, call.key, call.value)
            attended = self.program.attend(replace(call, query=query, key=key, value=value))
            return correct(f"the attention of {name}", attended)

        positions = [requests[row].first_position + at for row, at in tokens]
        self.program.attention.begin(layout, cache)
        with self._watching(correct):
            logits = self.program.logits(
                token_ids=on_device(layout.token_ids, cache.device),
                positions=torch.tensor(positions, device=cache.device),
                sampled=on_device(layout.sampled, cache.device),
                attention=attend,
            )
        correct("the logits", logits)
        return errors

    @contextmanager
    def _watching(self, watch: _Watcher) -> Iterator[None]:
        """The blocks are the modules that hold an attention module, and their siblings."""
        attending = {asked.module for asked in self.survey.calls}

        def after(name: str, _: nn.Module, inputs: object, output: Any) -> Any:
            first = output[0] if type(output) is tuple else output
            if not isinstance(first, Tensor) or not first.is_floating_point():
                return output
            first = watch(f"the output of {name}", first)
            return (first, *output[1:]) if type(output) is tuple else first

        with ExitStack() as hooks:
            for holder in self.program.model.modules():
                if holder not in attending and not attending.isdisjoint(holder.modules()):
                    for block in holder.children():
                        watcher = partial(after, self._names[block])
                        hooks.enter_context(block.register_forward_hook(watcher))
            yield

    @cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.program.model.named_modules()}


class _LongCache(DynamicCache):
    """It tells the model that so many tokens went before the first that it holds."""

    def __init__(self, config: Any, tokens: int) -> None:
        super().__init__(config=config)
        self._tokens = tokens

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._tokens + super().get_seq_length(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """For masks, which go by the keys that there are."""
        return super().get_seq_length(layer_idx)


@contextmanager
def _eager(model: nn.Module, attention: Callable[..., Any]) -> Iterator[None]:
    def choose(name: str) -> None:
        for module in model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = name

    choose("eager")
    ALL_ATTENTION_FUNCTIONS["eager"] = attention
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS.pop("eager")
        choose(hook.NAME)


def _watch_inputs(watch: _Watcher, name: str, *parts: Tensor) -> list[Tensor]:
    return [
        watch(f"the {what} of {name}", part.transpose(1, 2)).transpose(1, 2)
        for what, part in zip(("queries", "keys", "values"), parts, strict=True)
    ]


def _text_tokens(model: Any, vocab_size: int) -> list[int]:
    """Not padding, nor the tokens that stand for images."""
    configs = model.config, model.config.get_text_config()
    fields = (field for config in configs for field in vars(config).items())
    special = {value for name, value in fields if "token_i" in name and isinstance(value, int)}
    return [token for token in range(vocab_size) if token not in special]


def _stretches(chunks: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(chunks, initial=0))]


def _relative(actual: Tensor, expected: Tensor) -> Tensor:
    """A model may rule tokens out with logits of minus infinity."""
    difference = (actual - expected).where(actual != expected, 0)
    size = expected.nan_to_num(neginf=0).norm(dim=1)
    relative: Tensor = difference.norm(dim=1) / size.clamp(min=torch.finfo().tiny)
    return relative
