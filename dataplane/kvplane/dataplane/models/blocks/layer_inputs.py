"""Gemma 4's per-layer embeddings: each layer gates a small embedding of the token, and adds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvplane.dataplane.models.blocks.cuts import Axis, Cut, Cuts, linear, norms
from kvplane.kernels.operations import Activation, Add, Buffer, Gate, Norm

if TYPE_CHECKING:
    from kvplane.dataplane.models.builder import Builder

TABLE = "model.embed_tokens_per_layer"
_PROJECTION = "model.per_layer_model_projection"
_NORM = "model.per_layer_projection_norm"
_HALF = 0.5**0.5
"""Of each of the input's two terms, so that their sum keeps their spread."""


@dataclass(frozen=True)
class LayerInput:
    """Workers divide the table by tokens, and each has all of the small matrices."""

    size: int
    activation: Activation

    def tensors(self, hidden: int) -> Cuts:
        return {
            **linear("per_layer_input_gate", self.size, hidden),
            **linear("per_layer_projection", hidden, self.size),
            **norms(hidden, "post_per_layer_input_norm"),
        }

    def shared_tensors(self, hidden: int, vocabulary: Axis, layers: int) -> Cuts:
        """Those of the model. The table may be half of it, so each layer reads its own part."""
        return {
            **{f"{TABLE}.{layer}.weight": Cut.of(vocabulary, self.size) for layer in range(layers)},
            **linear(_PROJECTION, layers * self.size, hidden, delicate=True),
            **norms(self.size, _NORM),
        }

    def embed(self, model: Builder) -> Buffer:
        """The token's row of the layer's table, plus a projection of its usual embedding."""
        own = range(model.layer * self.size, (model.layer + 1) * self.size)
        table = model.pack(model.outside(f"{TABLE}.{model.layer}"))
        given = model.embed("layer input", table, self.size**0.5 * _HALF)
        projection = model.shared(_PROJECTION).rows(own)
        projected = model.project("projected", [projection], x=model.embeddings)
        # transformers first divides by sqrt(hidden size), which a norm feels only in its epsilon.
        epsilon = model.config.rms_norm_eps * model.config.hidden_size
        gains = model.floats(model.shared(_NORM).weight) * _HALF
        model.emit(Add(projected, given, Norm(gains, epsilon)))
        return given

    def add(self, model: Builder, given: Buffer) -> None:
        gate = model.project("gate", [model.linear("per_layer_input_gate")])
        model.emit(Gate(gate, given, self.activation))
        branch = model.project("branch", [model.linear("per_layer_projection")], x=given)
        model.emit(Add(branch, model.hidden, model.norm("post_per_layer_input_norm")))
