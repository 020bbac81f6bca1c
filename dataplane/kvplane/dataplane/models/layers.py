"""The decoder that all families share, as a list of operations from token ids to logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from kvplane.dataplane.models import rope
from kvplane.dataplane.models.config import ModelConfig, Rope
from kvplane.dataplane.models.weights.checkpoint import ReadTensor
from kvplane.kernels.interface import Kernels
from kvplane.kernels.operations import (
    Activation,
    Add,
    AllReduce,
    Attend,
    Buffer,
    Embed,
    Heads,
    KeepSampled,
    Matrix,
    Norm,
    Operation,
    Project,
    Rotations,
)
from kvplane.kernels.weights import as_tensor, joined


@dataclass(frozen=True)
class TensorParallel:
    """What a worker must know to compute its part of a model."""

    leads: bool  # a sum over workers must count a bias once, so only the leader adds it
    first_token_id: int
    all_reduce: Callable[[Tensor], None]


def heads_of(config: ModelConfig) -> Heads:
    return Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)


def cache_dtype(config: ModelConfig, dtype: torch.dtype) -> torch.dtype:
    return torch.float8_e4m3fn if config.fp8_kv else dtype


def forward_pass(
    config: ModelConfig, read: ReadTensor, kernels: Kernels, parallel: TensorParallel | None = None
) -> list[Operation]:
    """Load the weights into the back end. With `parallel`, `config` is that of a shard."""
    layers = _Layers(config, read, kernels, parallel)
    embeddings = layers.vocabulary("model.embed_tokens")
    # Early, so that its copies on the way in use memory that the layers have yet to take.
    head = embeddings if config.tie_word_embeddings else layers.vocabulary("lm_head")
    layers.embed(embeddings)
    for index in range(config.num_hidden_layers):
        layers.decoder_layer(f"model.layers.{index}", index)
    layers.logits(head, "model.norm")
    return layers.operations


class _Layers:
    """Names are those of the checkpoint's modules, without `.weight` or `.bias`."""

    def __init__(
        self,
        config: ModelConfig,
        read: ReadTensor,
        kernels: Kernels,
        parallel: TensorParallel | None,
    ) -> None:
        self.operations: list[Operation] = []
        self._config = config
        self._traits = config.traits
        self._groups = config.groups
        self._read = read
        self._kernels = kernels
        self._parallel = parallel
        self._heads = heads = heads_of(config)
        self._hidden = Buffer(config.hidden_size)
        self._branch = Buffer(config.hidden_size)
        self._qkv = Buffer((heads.query + 2 * heads.kv) * heads.size)
        self._attended = Buffer(heads.query * heads.size)
        self._inner = Buffer(config.intermediate_size)
        self._rotations: dict[Rope, Buffer] = {}

    def vocabulary(self, name: str) -> Matrix:
        return self._matrix({name: self._config.vocab_size}, self._hidden, bias=False)

    def embed(self, table: Matrix) -> None:
        first_id = self._parallel.first_token_id if self._parallel else 0
        scale = self._traits.embedding_scale
        self.operations.append(Embed(table, out=self._hidden, scale=scale, first_id=first_id))
        self._all_reduce(self._hidden)

    def decoder_layer(self, name: str, index: int) -> None:
        self._attention(f"{name}.self_attn", index, self._norm(f"{name}.input_layernorm"))
        if index == self._config.num_hidden_layers - 1:
            self._drop_unsampled_tokens()
        after_attention = after_mlp = None
        before_mlp = self._norm(f"{name}.post_attention_layernorm")
        if self._traits.output_norms:  # Checkpoints then mean another norm by the same name.
            after_attention = before_mlp
            before_mlp = self._norm(f"{name}.pre_feedforward_layernorm")
            after_mlp = self._norm(f"{name}.post_feedforward_layernorm")
        bias = self._traits.output_bias
        self._add_to_hidden(f"{name}.self_attn.o_proj", self._attended, bias, after_attention)
        self._gate(f"{name}.mlp", before_mlp)
        self._add_to_hidden(f"{name}.mlp.down_proj", self._inner, self._traits.mlp_bias, after_mlp)

    def logits(self, head: Matrix, norm_name: str) -> None:
        out = Buffer(head.outputs, sampled_only=True)
        self.operations.append(Project(self._hidden, head, out, norm=self._norm(norm_name)))

    def _attention(self, name: str, index: int, norm: Norm) -> None:
        heads = self._heads
        traits = self._traits
        counts = {"q_proj": heads.query, "k_proj": heads.kv, "v_proj": heads.kv}
        parts = {f"{name}.{part}": count * heads.size for part, count in counts.items()}
        to_qkv = list(self._to_qkv(parts, norm))
        head_norms = None
        if traits.head_norms:
            head_norms = (
                self._norm(f"{name}.q_norm", heads.size),
                self._norm(f"{name}.k_norm", heads.size),
            )
        own_rope = traits.sliding_rope if self._config.windows[index] else None
        rotations = self._rotations_by(own_rope or self._config.rope)
        scale = traits.attention_scale or heads.size**-0.5
        group, layer = self._groups.places[index]
        window = self._groups.windows[group]
        self.operations += [
            *to_qkv,
            Attend(
                qkv=self._qkv,
                rotations=rotations,
                heads=heads,
                layer=layer,
                out=self._attended,
                scale=scale,
                group=group,
                window=window,
                head_norms=head_norms,
                cache_scales=self._config.cache_scales(index),
            ),
        ]

    def _to_qkv(self, parts: dict[str, int], norm: Norm) -> Iterator[Project]:
        """One product, unless the parts' formats differ."""
        column = 0
        for _, names in groupby(parts, lambda name: self._config.formats.get(f"{name}.weight")):
            alike = {name: parts[name] for name in names}
            matrix = self._matrix(alike, self._hidden, self._traits.qkv_bias)
            yield Project(self._hidden, matrix, self._qkv, norm=norm, first_column=column)
            column += matrix.outputs

    def _rotations_by(self, settings: Rope) -> Buffer:
        if settings not in self._rotations:
            self._rotations[settings] = out = Buffer(self._heads.size)
            frequencies = rope.frequencies(settings, out.width).to(self._kernels.device)
            self.operations.append(Rotations(frequencies, rope.amplitude(settings), out))
        return self._rotations[settings]

    def _gate(self, name: str, norm: Norm) -> None:
        parts = dict.fromkeys((f"{name}.gate_proj", f"{name}.up_proj"), self._inner.width)
        gate_up = self._matrix(parts, self._hidden, self._traits.mlp_bias, gated=True)
        activation = Activation[self._config.activation.upper()]
        self.operations.append(
            Project(self._hidden, gate_up, self._inner, norm=norm, activation=activation)
        )

    def _drop_unsampled_tokens(self) -> None:
        """Once the last keys and values are in the cache, the other tokens have no reader."""
        hidden = Buffer(self._hidden.width, sampled_only=True)
        attended = Buffer(self._attended.width, sampled_only=True)
        self._inner = Buffer(self._inner.width, sampled_only=True)
        self._branch = Buffer(self._branch.width, sampled_only=True)
        self.operations.append(KeepSampled(self._hidden, hidden))
        self.operations.append(KeepSampled(self._attended, attended))
        self._hidden = hidden
        self._attended = attended

    def _add_to_hidden(self, name: str, x: Buffer, bias: bool, norm: Norm | None) -> None:
        leads = self._parallel is None or self._parallel.leads
        matrix = self._matrix({name: self._hidden.width}, x, bias and leads)
        if norm is None and self._parallel is None:
            self.operations.append(Project(x, matrix, self._hidden, accumulate=True))
            return
        # Workers sum the branch, which a GPU keeps in 16 bits, and not the residual stream.
        self.operations.append(Project(x, matrix, self._branch))
        self._all_reduce(self._branch)
        self.operations.append(Add(self._branch, self._hidden, norm))

    def _all_reduce(self, buffer: Buffer) -> None:
        if self._parallel is not None:
            self.operations.append(AllReduce(buffer, self._parallel.all_reduce))

    def _norm(self, name: str, width: int | None = None) -> Norm:
        weight = self._vector(f"{name}.weight", width or self._config.hidden_size)
        on_device = weight.to(self._kernels.device, torch.float32) + self._traits.norm_offset
        return Norm(on_device, self._config.rms_norm_eps)

    def _vector(self, name: str, size: int) -> Tensor:
        return as_tensor(self._read(name, (size,)))

    def _matrix(self, parts: dict[str, int], x: Buffer, bias: bool, gated: bool = False) -> Matrix:
        """Stack modules that read the same input, given with their output sizes."""
        weight = joined([self._read(f"{name}.weight", (n, x.width)) for name, n in parts.items()])
        biases = [self._vector(f"{name}.bias", n) for name, n in parts.items() if bias]
        return self._kernels.pack(weight, torch.cat(biases) if bias else None, gated=gated)
