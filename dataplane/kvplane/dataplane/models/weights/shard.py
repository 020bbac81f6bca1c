"""Which part of each weight a worker holds. With one worker, the part is the whole.

Workers split the heads, the MLP's inner width and the vocabulary. Each has all the norms.
The inner width is cut between groups of quantised weights, but heads may force a cut inside one.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec

from kvplane.common.errors import SettingsError
from kvplane.dataplane.models.config import ModelConfig
from kvplane.kernels.formats import SMALLEST_GROUP, Format

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

INNER_UNIT = 8
"""The CUDA kernels need the MLP's width to be a multiple of this."""


@dataclass(frozen=True)
class Cut:
    """The shape of a stored tensor, and the stretch of each axis to take from it."""

    shape: tuple[int, ...]
    taken: tuple[range, ...]

    @classmethod
    def of(cls, *axes: tuple[int, range]) -> "Cut":
        return cls(*zip(*axes, strict=True))

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self.taken))

    def nbytes(self, format: Format | None, itemsize: int) -> int:
        return format.nbytes(*map(len, self.taken)) if format else self.size * itemsize

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(axis.start, axis.stop) for axis in self.taken)


@dataclass(frozen=True)
class Shard:
    whole: ModelConfig
    worker: int
    query_heads: range
    kv_heads: range
    inner: range
    vocabulary: range

    @property
    def config(self) -> ModelConfig:
        """The shard as a narrower model."""
        return msgspec.structs.replace(
            self.whole,
            num_attention_heads=len(self.query_heads),
            num_key_value_heads=len(self.kv_heads),
            intermediate_size=len(self.inner),
            vocab_size=len(self.vocabulary),
            formats=self.formats,
        )

    @property
    def parameters(self) -> int:
        return sum(cut.size for cut in self.cuts().values())

    @cached_property
    def formats(self) -> dict[str, Format]:
        """Of the weights that the worker keeps quantised."""
        stored = self.whole.formats
        cuts = self.cuts() if stored else {}
        kept = {name: format for name, format in stored.items() if name not in self.dequantised}
        starts = {name: cuts[name].taken[1].start for name in kept if name in cuts}
        return {name: kept[name].from_column(start) for name, start in starts.items()}

    @cached_property
    def dequantised(self) -> set[str]:
        """Gate and up are one matrix, which cannot have two formats."""
        stored = self.whole.formats
        pairs = (
            {f"model.layers.{layer}.mlp.{part}_proj.weight" for part in ("gate", "up")}
            for layer in range(self.whole.num_hidden_layers)
        )
        unlike = (pair for pair in pairs if len(set(map(stored.get, pair))) > 1)
        return {name for pair in unlike for name in pair if name in stored}

    def sizes(self, itemsize: int) -> dict[str, int]:
        """The bytes of each tensor in memory, where those not quantised have items of that size."""
        return {
            name: cut.nbytes(self.formats.get(name), itemsize) for name, cut in self.cuts().items()
        }

    def weight_bytes(self, itemsize: int) -> int:
        return sum(self.sizes(itemsize).values())

    def cuts(self) -> dict[str, Cut]:
        """Every tensor that the worker reads, by name."""
        whole = self.whole
        hidden = _all_of(self.whole.hidden_size)
        table = Cut.of((whole.vocab_size, self.vocabulary), hidden)
        cuts = {EMBEDDINGS: table, "model.norm.weight": Cut.of(hidden)}
        if not whole.tie_word_embeddings:
            cuts[HEAD] = table
        of_layer = dict(self._cuts_of_layer())
        for layer in range(whole.num_hidden_layers):
            cuts |= {f"model.layers.{layer}.{name}": cut for name, cut in of_layer.items()}
        return cuts

    def _cuts_of_layer(self) -> Iterator[tuple[str, Cut]]:
        whole = self.whole
        traits = self.whole.traits
        size = self.whole.head_dim
        hidden = _all_of(whole.hidden_size)
        inner = (whole.intermediate_size, self.inner)
        queries = whole.num_attention_heads * size, _scaled(self.query_heads, size)
        keys = whole.num_key_value_heads * size, _scaled(self.kv_heads, size)
        for name, outputs, inputs, bias in (
            ("self_attn.q_proj", queries, hidden, traits.qkv_bias),
            ("self_attn.k_proj", keys, hidden, traits.qkv_bias),
            ("self_attn.v_proj", keys, hidden, traits.qkv_bias),
            ("self_attn.o_proj", hidden, queries, traits.output_bias and self.worker == 0),
            ("mlp.gate_proj", inner, hidden, traits.mlp_bias),
            ("mlp.up_proj", inner, hidden, traits.mlp_bias),
            ("mlp.down_proj", hidden, inner, traits.mlp_bias and self.worker == 0),
        ):
            yield f"{name}.weight", Cut.of(outputs, inputs)
            if bias:
                yield f"{name}.bias", Cut.of(outputs)
        around_mlp = ("pre_feedforward", "post_feedforward") if traits.output_norms else ()
        for name in ("input", "post_attention", *around_mlp):
            yield f"{name}_layernorm.weight", Cut.of(hidden)
        for name in ("q_norm", "k_norm") if traits.head_norms else ():
            yield f"self_attn.{name}.weight", Cut.of(_all_of(size))


def weights_by_format(config: ModelConfig) -> dict[str, int]:
    """How many of the matrices' weights each format holds, the commonest first."""
    [whole] = split(config, 1)
    counts: Counter[str] = Counter()
    for name, cut in whole.cuts().items():
        if len(cut.shape) == 2:
            counts[str(whole.formats.get(name, "not quantised"))] += cut.size
    return dict(counts.most_common())


def formats_in_words(config: ModelConfig) -> str:
    """Such as "87% int4 in groups of 128 and 13% not quantised"."""
    counts = weights_by_format(config)
    *most, last = (f"{count / sum(counts.values()):.0%} {name}" for name, count in counts.items())
    return f"{', '.join(most)} and {last}" if most else last


def most_workers(config: ModelConfig) -> int:
    return min(config.num_attention_heads, config.intermediate_size, config.vocab_size)


def split(config: ModelConfig, workers: int) -> list[Shard]:
    """Shards as even as whole heads allow. With too few KV heads, several workers hold the same."""
    most = most_workers(config)
    if not 1 <= workers <= most:
        raise SettingsError(
            f"--tensor-parallel-size is {workers}, but each worker needs one of the model's "
            f"{config.num_attention_heads} query heads. Choose from 1 to {most}."
        )
    kv_heads = config.num_key_value_heads
    group = config.num_attention_heads // kv_heads
    if workers <= kv_heads:
        heads = [(_scaled(kv, group), kv) for kv in _parts(range(kv_heads), workers)]
    else:
        heads = [
            (queries, range(kv, kv + 1))
            for kv, holders in enumerate(_parts(range(workers), kv_heads))
            for queries in _parts(range(kv * group, (kv + 1) * group), len(holders))
        ]
    inner = _inner_parts(config, workers)
    vocabulary = _parts(range(config.vocab_size), workers)
    shards = [
        Shard(
            whole=config,
            worker=worker,
            query_heads=queries,
            kv_heads=kv,
            inner=inner[worker],
            vocabulary=vocabulary[worker],
        )
        for worker, (queries, kv) in enumerate(heads)
    ]
    for shard in shards[1:] if config.formats else ():
        _require_cuts_between_groups(shard, workers)
    return shards


def _inner_parts(config: ModelConfig, workers: int) -> list[range]:
    """In the largest unit that leaves some for each worker. The last unit may be short."""
    width = config.intermediate_size
    formats = {f for name, f in config.formats.items() if name.endswith("down_proj.weight")}
    units = [INNER_UNIT] if width % INNER_UNIT == 0 else []
    if formats:
        finest = math.lcm(*(format.subgroup or SMALLEST_GROUP for format in formats))
        units = [math.lcm(*(format.group or finest for format in formats)), finest]
    unit = next((unit for unit in units if width >= unit * workers), 1)
    parts = _parts(range(-(-width // unit)), workers)
    return [range(width)[part.start * unit : part.stop * unit] for part in parts]


def _require_cuts_between_groups(shard: Shard, workers: int) -> None:
    for name, cut in shard.cuts().items():
        format = shard.whole.formats.get(name)
        if format and not format.can_cut_at(column := cut.taken[1].start):
            raise SettingsError(
                f"--tensor-parallel-size {workers} would cut {name} at column {column}, but "
                f"{format} can be cut only at multiples of {format.subgroup or SMALLEST_GROUP}. "
                "Choose another size, or a checkpoint that is not quantised."
            )


def _parts(whole: range, count: int) -> list[range]:
    return [whole[len(whole) * i // count : len(whole) * (i + 1) // count] for i in range(count)]


def _scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)


def _all_of(size: int) -> tuple[int, range]:
    return size, range(size)
