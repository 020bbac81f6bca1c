"""A model's config.json, read and judged without torch or transformers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from kvplane.common.errors import Problems, SettingsError, UserError
from kvplane.contract.cost import DENSE, PERMILLE
from kvplane.contract.footprint import Footprint
from kvplane.dataplane.models.blocks.attention import Attention
from kvplane.dataplane.models.blocks.cuts import Axis, Cuts, linear, norms, of_first_expert
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.layer import Layer
from kvplane.dataplane.models.cache_map import CacheMap
from kvplane.dataplane.models.families import FAMILIES, Family
from kvplane.dataplane.models.families.decoder import Decoder, Traits
from kvplane.dataplane.models.families.fields import Fields, UnsupportedError
from kvplane.dataplane.models.json_files import read_json
from kvplane.dataplane.models.quantisation.declared import Declared, declared, within
from kvplane.dataplane.models.quantisation.scheme import Scheme, modules
from kvplane.dataplane.models.quantisation.side_files import SIDE_FILES, side_file
from kvplane.dataplane.models.vision.config import Vision
from kvplane.kernels.formats import Format

LAYERS = "model.layers."


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model, or one worker's part of it. Where transformers has a name, it is used."""

    vocabulary: Axis
    hidden_size: int
    layers: tuple[Layer, ...]
    max_position_embeddings: int
    eos_token_ids: frozenset[int]
    suppress_tokens: tuple[int, ...] = ()  # which it never draws
    traits: Traits = Traits()
    dtype: str = "float32"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    formats: dict[str, Format] = {}  # of those distinct tensors that are quantised, by name
    quant_method: str | None = None  # of the checkpoint
    schemes: dict[str, Scheme] = {}  # how safetensors files hold those that come quantised
    fp8_kv: bool = False  # whether the KV cache is FP8, and not in the model's dtype
    kv_scales: tuple[tuple[float, float], ...] = ()  # of FP8 keys and values, by layer
    vision: Vision | None = None  # None if it takes no images
    why_no_images: str = ""  # with the cure, unless it is simply a text model

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def expert_permille(self) -> int:
        """Of a layer's experts, the thousandths that one token reads."""
        mixtures = (layer.mlp for layer in self.layers if isinstance(layer.mlp, Mixture))
        shares = (math.ceil(PERMILLE * each.routing.chosen / each.experts) for each in mixtures)
        return max(shares, default=DENSE)

    @property
    def longest_context(self) -> int:
        """YaRN is often switched on by adding a factor, with the old length left in place."""
        ropes = {attention.rope for attention in self.attentions}
        stretched = (
            int(rope.original_max_position_embeddings * rope.factor)
            for rope in ropes
            if rope and rope.rope_type == "yarn"
        )
        return max(self.max_position_embeddings, max(stretched, default=0))

    def require_context(self, flag: str, tokens: int | None) -> None:
        if tokens and tokens > self.longest_context:
            raise SettingsError(
                f"{flag} is {tokens}, but the model's context is {self.longest_context} tokens. "
                f"Lower it to {self.longest_context} or leave it out."
            )

    @property
    def cache_map(self) -> CacheMap:
        return CacheMap.of([layer.mixer for layer in self.layers], self.longest_context)

    def cache_itemsize(self, dtype_bytes: int) -> int:
        return 1 if self.fp8_kv else dtype_bytes

    def cache_scales(self, layer: int) -> tuple[float, float]:
        """What a layer's keys and values are divided by in the cache."""
        return self.kv_scales[layer] if self.fp8_kv and self.kv_scales else (1.0, 1.0)

    def footprint(self, block_size: int, dtype_bytes: int) -> Footprint:
        if not 1 <= block_size <= self.longest_context:
            raise SettingsError(
                f"--block-size is {block_size}. It must be at least 1, and at most the model's "
                f"context of {self.longest_context}."
            )
        cache = self.cache_map
        state_blocks = cache.state_blocks(block_size, self.cache_itemsize(dtype_bytes))
        return Footprint(block_size, cache.groups.windows, state_blocks)

    def tensors(self) -> Cuts:
        """Every tensor that the model reads. Experts may make that 100,000."""
        cuts: Cuts = {}
        for name, cut in self.distinct_tensors().items():
            one = replace(cut, copies=1)
            cuts |= {name.replace(".experts.0.", f".experts.{i}."): one for i in range(cut.copies)}
        return cuts

    def distinct_tensors(self) -> Cuts:
        """A layer's experts are alike, so the first stands for all."""
        hidden = self.hidden_size
        cuts = linear("model.embed_tokens", self.vocabulary, hidden) | norms(hidden, "model.norm")
        if not self.tie_word_embeddings:
            cuts |= linear("lm_head", self.vocabulary, hidden)
        if own_input := self.layers[0].own_input:
            cuts |= own_input.shared_tensors(hidden, self.vocabulary, len(self.layers))
        of_layer = {layer: layer.tensors(hidden) for layer in set(self.layers)}
        for index, layer in enumerate(self.layers):
            cuts |= {f"{LAYERS}{index}.{name}": cut for name, cut in of_layer[layer].items()}
        return cuts

    def format_of(self, name: str) -> Format | None:
        return self.formats.get(of_first_expert(name))

    def with_formats(self, formats: dict[str, Format]) -> "ModelConfig":
        return msgspec.structs.replace(self, formats=formats)

    def with_fp8_kv(self, fp8_kv: bool = True) -> "ModelConfig":
        return msgspec.structs.replace(self, fp8_kv=fp8_kv)

    def text_only(self, why: str) -> "ModelConfig":
        return msgspec.structs.replace(self, vision=None, why_no_images=why)

    def miniature(self, vocab_size: int) -> "ModelConfig":
        """The first layer with each kind of block or format, or to share a page, made small."""
        formats = {}
        by_layer: dict[int, dict[str, Format]] = defaultdict(dict)
        for name, format in self.formats.items():
            if name.startswith(LAYERS):
                index, _, below = name.removeprefix(LAYERS).partition(".")
                by_layer[int(index)][below] = format
            else:
                formats[name] = format
        layers: list[Layer] = []
        covered: set[object] = set()
        places = self.cache_map.places
        for number, layer in enumerate(map(Layer.miniature, self.layers)):
            own = by_layer[number]
            shares_page = number in places and places[number].column > 0
            if not covered >= (kinds := {(layer.mixer, shares_page), layer.mlp, *own.values()}):
                covered |= kinds
                formats |= {f"{LAYERS}{len(layers)}.{name}": f for name, f in own.items()}
                layers.append(layer)
        vocabulary = Axis.of(min(vocab_size, self.vocab_size))
        return msgspec.structs.replace(
            self, vocabulary=vocabulary, layers=tuple(layers), formats=formats
        )


def read_config(folder: Path, overrides: Fields | None = None) -> ModelConfig:
    """Raise UserError unless the folder describes a model that kvplane can run."""
    given, generation = read_fields(folder, overrides)
    path = folder / "config.json"
    cure = "Check --hf-overrides." if overrides else "Restore the model's own file."
    problems = Problems()
    tensors = linear(f"{LAYERS}0.mlp.up_proj", 1, 1)  # to show a refused config's quantisation too
    with problems.noted(), _blaming(path, cure):
        config = _config_of(_family(given).read(given), generation)
        tensors = config.distinct_tensors()
    with problems.noted():
        quantisation = _read_quantisation(path, given, tensors, cure)
    problems.raise_any()
    return msgspec.structs.replace(
        config,
        formats=quantisation.formats,
        quant_method=quantisation.method,
        schemes=quantisation.schemes,
        fp8_kv=quantisation.fp8_kv,
    )


def read_fields(folder: Path, overrides: Fields | None) -> tuple[Fields, Fields]:
    """Of config.json with the overrides, and of generation_config.json."""
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(
            f"{folder} has no config.json. Name a model in the Hugging Face format, "
            "with config.json and safetensors weights."
        )
    given = _overridden(read_json(path), overrides or {})
    generation_path = folder / "generation_config.json"
    return given, read_json(generation_path) if generation_path.is_file() else {}


def eos_token_ids(*fields: object) -> frozenset[int]:
    """Each field has an id, a list of them, or null."""
    lists = (each if isinstance(each, list) else [each] for each in fields if each is not None)
    return frozenset(msgspec.convert([token for ids in lists for token in ids], list[int]))


@contextmanager
def _blaming(path: Path, cure: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} lacks {error}. {cure}") from error
    except (AttributeError, TypeError, ValueError, ArithmeticError, re.error) as error:
        raise UserError(f"{path} is not valid: {error}. {cure}") from error


def _overridden(given: Fields, overrides: Fields) -> Fields:
    """An override replaces a field whole, but reaches into the config of a text model."""
    inner = given.get("text_config"), overrides.get("text_config")
    if isinstance(inner[0], dict) and isinstance(inner[1], dict):
        return given | overrides | {"text_config": inner[0] | inner[1]}
    return given | overrides


def _family(given: Fields) -> Family:
    model_type = given.get("model_type", "of this config")
    named = given.get("architectures")
    family = FAMILIES.get(model_type)
    if family is None or (named and family.architecture not in named):
        known = ", ".join(family.architecture for family in FAMILIES.values())
        raise UnsupportedError(
            f"The architecture {named[0] if named else model_type} is not supported. "
            f"Choose a model of one of these: {known}."
        )
    return family


def _config_of(decoder: Decoder, generation: Fields) -> ModelConfig:
    suppressed = msgspec.convert(generation.get("suppress_tokens") or (), tuple[int, ...])
    config = ModelConfig(
        vocabulary=Axis.of(decoder.vocab_size),
        hidden_size=decoder.hidden_size,
        layers=decoder.layers(),
        max_position_embeddings=decoder.max_position_embeddings,
        eos_token_ids=eos_token_ids(decoder.eos_token_id, generation.get("eos_token_id")),
        suppress_tokens=tuple(token for token in suppressed if 0 <= token < decoder.vocab_size),
        traits=decoder.traits(),
        dtype=decoder.dtype or decoder.torch_dtype,
        rms_norm_eps=decoder.rms_norm_eps,
        tie_word_embeddings=decoder.tie_word_embeddings,
    )
    if not config.attentions:
        raise UnsupportedError(
            "A model with no attention layer is not supported. Choose a hybrid that has one."
        )
    config.cache_map  # noqa: B018 (it raises if a layer borrows KV that no other has)
    return config


def _read_quantisation(path: Path, given: Fields, tensors: Cuts, cure: str) -> Declared:
    with _blaming(path, cure):
        described = within(given)
    if described is None and (beside := side_file(path.parent)):
        path = beside
        described = {"quant_method": SIDE_FILES[path.name]} | read_json(path)
    with _blaming(path, cure):
        return declared(described or {}, modules(tensors, multimodal="text_config" in given))
