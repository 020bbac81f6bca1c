"""A worker's part of a model. With one worker, the part is the whole.

Workers split the heads, the MLPs' inner width and the vocabulary. Each has the norms and routers.
The inner width is cut between groups of quantised weights, but heads may force a cut inside one.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from kvplane.common.errors import SettingsError
from kvplane.contract.footprint import Footprint
from kvplane.dataplane.models.blocks.cuts import Cuts, even_parts
from kvplane.dataplane.models.blocks.mlp import DOWN_MATRICES
from kvplane.dataplane.models.config import ModelConfig
from kvplane.kernels.formats import SMALLEST_GROUP, Format

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Shard:
    whole: ModelConfig
    worker: int
    _narrowed: ModelConfig  # still with the formats of the whole

    @cached_property
    def config(self) -> ModelConfig:
        """The shard as a narrower model."""
        return self._narrowed.with_formats(self.formats)

    @cached_property
    def cuts(self) -> Cuts:
        """Every tensor that the worker reads."""
        return self._narrowed.tensors()

    @cached_property
    def distinct_cuts(self) -> Cuts:
        return self._narrowed.distinct_tensors()

    @property
    def parameters(self) -> int:
        return sum(cut.size * cut.copies for cut in self.distinct_cuts.values())

    @cached_property
    def formats(self) -> dict[str, Format]:
        """Of the weights that the worker keeps quantised."""
        return {
            name: format.from_column(self.distinct_cuts[name].first_column)
            for name, format in self.whole.formats.items()
            if name in self.distinct_cuts and name not in self.dequantised
        }

    @cached_property
    def dequantised(self) -> set[str]:
        """Gate and up are one matrix, which cannot have two formats."""
        stored = self.whole.formats
        gates = (name for name in self.distinct_cuts if name.endswith(".gate_proj.weight"))
        pairs = ({gate, gate.replace(".gate_proj.", ".up_proj.")} for gate in gates)
        unlike = (pair for pair in pairs if len(set(map(stored.get, pair))) > 1)
        return {name for pair in unlike for name in pair if name in stored}

    def sizes(self, itemsize: int) -> dict[str, int]:
        """The bytes of each distinct tensor, where those not quantised have items of that size."""
        return {
            name: cut.nbytes(self.formats.get(name), itemsize)
            for name, cut in self.distinct_cuts.items()
        }

    def weight_bytes(self, itemsize: int) -> int:
        sizes = self.sizes(itemsize)
        return sum(sizes[name] * cut.copies for name, cut in self.distinct_cuts.items())


def weights_by_format(config: ModelConfig) -> dict[str, int]:
    """How many of the matrices' weights each format holds, the commonest first."""
    [whole] = split(config, 1)
    counts: Counter[str] = Counter()
    for name, cut in whole.distinct_cuts.items():
        if len(cut.shape) == 2:
            counts[str(whole.formats.get(name, "not quantised"))] += cut.size * cut.copies
    return dict(counts.most_common())


def formats_in_words(config: ModelConfig) -> str:
    """Such as "87% int4 in groups of 128 and 13% not quantised"."""
    counts = weights_by_format(config)
    *most, last = (f"{count / sum(counts.values()):.0%} {name}" for name, count in counts.items())
    return f"{', '.join(most)} and {last}" if most else last


def most_workers(config: ModelConfig) -> int:
    return min(config.vocab_size, *(layer.most_workers for layer in config.layers))


def split(config: ModelConfig, workers: int) -> list[Shard]:
    most = most_workers(config)
    if not 1 <= workers <= most:
        raise SettingsError(
            f"--tensor-parallel-size is {workers}, but each worker needs a whole head of every "
            f"layer. Choose from 1 to {most}."
        )
    formats = {f for name, f in config.formats.items() if name.endswith(DOWN_MATRICES)}
    parts = {layer: layer.split(workers, formats) for layer in set(config.layers)}
    shards = []
    for worker, tokens in enumerate(even_parts(range(config.vocab_size), workers)):
        layers = tuple(parts[layer][worker] for layer in config.layers)
        vocabulary = config.vocabulary.part(tokens)
        narrowed = msgspec.structs.replace(config, layers=layers, vocabulary=vocabulary)
        shards.append(Shard(config, worker, narrowed))
    for shard in shards[1:] if config.formats else ():
        _require_cuts_between_groups(shard, workers)
    return shards


def footprint_of(shards: Sequence[Shard], block_size: int, dtype_bytes: int) -> Footprint:
    """All workers use the same blocks, so a state takes as many as the worker that needs most."""
    footprints = (shard.config.footprint(block_size, dtype_bytes) for shard in shards)
    return max(footprints, key=lambda footprint: footprint.state_blocks)


def _require_cuts_between_groups(shard: Shard, workers: int) -> None:
    for name, cut in shard.distinct_cuts.items():
        format = shard.whole.formats.get(name)
        if format and not format.can_cut_at(column := cut.first_column):
            raise SettingsError(
                f"--tensor-parallel-size {workers} would cut {name} at column {column}, but "
                f"{format} can be cut only at multiples of {format.subgroup or SMALLEST_GROUP}. "
                "Choose another size, or a checkpoint that is not quantised."
            )
