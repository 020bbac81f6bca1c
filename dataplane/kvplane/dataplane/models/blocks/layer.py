"""A decoder layer: a mixer, which carries the context, and then an MLP."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kvplane.dataplane.models.blocks.attention import Attention
from kvplane.dataplane.models.blocks.cuts import Cut, Cuts, norms
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.layer_inputs import LayerInput
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.blocks.recurrent import DeltaNet, Mamba
from kvplane.kernels.formats import Format
from kvplane.kernels.operations import Scale

if TYPE_CHECKING:
    from kvplane.dataplane.models.builder import Builder

Mixer = Attention | DeltaNet | Mamba


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Tensors' names are those below `model.layers.N`."""

    mixer: Mixer
    mlp: Mlp | Mixture
    output_norms: bool = False  # of what the mixer and the MLP add to the hidden state
    own_input: LayerInput | None = None
    scaled: bool = False  # It ends by multiplying the hidden state by a stored number.

    @property
    def most_workers(self) -> int:
        return min(self.mixer.most_workers, self.mlp.most_workers)

    def split(self, workers: int, formats: Collection[Format]) -> list[Layer]:
        """`formats` are those of the MLPs' last matrices, whose groups a cut should not part."""
        mixers = self.mixer.split(workers)
        mlps = self.mlp.split(workers, formats)
        return [replace(self, mixer=mixers[worker], mlp=mlps[worker]) for worker in range(workers)]

    def miniature(self) -> Layer:
        return replace(self, mixer=self.mixer.miniature(), mlp=self.mlp.miniature())

    def tensors(self, hidden: int) -> Cuts:
        cuts = self.mixer.tensors(hidden) | self.mlp.tensors(hidden)
        cuts |= norms(hidden, "input_layernorm", "post_attention_layernorm")
        if self.output_norms:
            cuts |= norms(hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        if self.own_input:
            cuts |= self.own_input.tensors(hidden)
        if self.scaled:
            cuts["layer_scalar"] = Cut.of(1)
        return cuts

    def build(self, model: Builder) -> None:
        given = self.own_input and self.own_input.embed(model)
        mixed = self.mixer.mix(model, model.hidden_norm("input_layernorm"))
        if model.layer == len(model.config.layers) - 1:
            model.drop_unsampled_tokens()
            mixed = model.sampled(mixed)
            given = given and model.sampled(given)
        mixer_output = [model.back_to_hidden(self.mixer.output, mixed)]
        if self.output_norms:  # Checkpoints then mean another norm by "post_attention".
            model.add(mixer_output, model.norm("post_attention_layernorm"))
            before_mlp = model.hidden_norm("pre_feedforward_layernorm")
            self.mlp.add(model, before_mlp, model.norm("post_feedforward_layernorm"))
        else:
            model.add(mixer_output)
            self.mlp.add(model, model.hidden_norm("post_attention_layernorm"), None)
        if self.own_input and given:
            self.own_input.add(model, given)
        if self.scaled:
            model.emit(Scale(model.hidden, model.tensor("layer_scalar").item()))
