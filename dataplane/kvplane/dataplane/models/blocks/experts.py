"""Mixtures of experts. Every worker holds a part of each expert's width, so none is ever idle."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from kvplane.dataplane.models.blocks.cuts import Cut, Cuts, linear, norms
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.kernels.formats import Format
from kvplane.kernels.operations import (
    Activation,
    Add,
    Experts,
    Gate,
    Norm,
    Normalise,
    Project,
    Routing,
)

if TYPE_CHECKING:
    from kvplane.dataplane.models.builder import Builder

MINIATURE_EXPERTS = 2


@dataclass(frozen=True, kw_only=True)
class Mixture:
    experts: int
    expert: Mlp  # The tensors of expert 3 are below its name and ".3".
    routing: Routing
    router: str = "mlp.gate"
    router_bias: bool = False
    choice_bias: bool = False
    scale: float = 1.0  # of the experts' weights
    shared: Mlp | None = None  # an expert that every token passes through
    shared_gate: str | None = None  # a matrix of one row, whose sigmoid weighs that expert

    def __post_init__(self) -> None:
        routing = self.routing
        per_group, spare = divmod(self.experts, routing.groups)
        if spare or routing.chosen_groups > routing.groups or per_group < min(routing.groups, 2):
            raise ValueError(
                f"{self.experts} experts cannot form {routing.groups} groups of two or more, "
                f"of which {routing.chosen_groups} are chosen"
            )
        offered = per_group * routing.chosen_groups
        if not 0 < routing.chosen <= offered:
            raise ValueError(f"each token is to choose {routing.chosen} of {offered} experts")

    @property
    def each(self) -> list[Mlp]:
        name = self.expert.name
        return [replace(self.expert, name=f"{name}.{index}") for index in range(self.experts)]

    @property
    def most_workers(self) -> int:
        return min(mlp.most_workers for mlp in (self.expert, self.shared) if mlp)

    def floats_per_token(self, hidden: int) -> int:
        routed = self.routing.chosen * (len(self.expert.inner) + hidden)
        return self.experts + routed + (self.shared.floats_per_token(hidden) if self.shared else 0)

    def split(self, workers: int, formats: Collection[Format]) -> list[Self]:
        shared = self.shared.split(workers, formats) if self.shared else [None] * workers
        parts = zip(self.expert.split(workers, formats), shared, strict=True)
        return [replace(self, expert=expert, shared=shared) for expert, shared in parts]

    def miniature(self) -> Self:
        """Every token chooses all its experts, so rounding has no tie to settle."""
        experts = min(self.experts, MINIATURE_EXPERTS)
        routing = replace(self.routing, chosen=experts, groups=1, chosen_groups=1)
        return replace(self, experts=experts, routing=routing)

    def tensors(self, hidden: int) -> Cuts:
        cuts = linear(self.router, self.experts, hidden, bias=self.router_bias, delicate=True)
        if self.choice_bias:
            cuts[self._choice_bias] = Cut.of(self.experts)
        first = replace(self.expert, name=f"{self.expert.name}.0").tensors(hidden)
        cuts |= {name: replace(cut, copies=self.experts) for name, cut in first.items()}
        if self.shared:
            cuts |= self.shared.tensors(hidden)
        if self.shared_gate:
            cuts |= linear(self.shared_gate, 1, hidden, delicate=True)
        return cuts

    def add(self, model: Builder, norm: Norm, output_norm: Norm | None) -> None:
        # The experts come first, since they read the hidden state that the terms are added to.
        terms: list[Experts | Project] = [self._routed(model, norm, router_norm=norm)]
        if self.shared:
            terms.append(shared := self.shared.last_product(model, norm))
            if self.shared_gate:
                gate = model.project("gate", [model.linear(self.shared_gate)], norm)
                model.emit(Gate(gate, shared.x, Activation.SIGMOID))
        model.add(terms, output_norm)

    def _routed(self, model: Builder, norm: Norm, router_norm: Norm) -> Experts:
        each = self.each
        return Experts(
            x=model.hidden,
            logits=model.project("router", [model.linear(self.router)], router_norm),
            routing=self.routing,
            gate_up=model.expert_matrices([expert.gate_and_up for expert in each], gated=True),
            down=model.expert_matrices([[expert.down] for expert in each]),
            out=model.hidden,
            norm=norm,
            accumulate=True,
            activation=self.expert.activation,
            choice_bias=model.tensor(self._choice_bias) if self.choice_bias else None,
            scales=None if self.scale == 1 else self.scale * model.ones(self.experts),
        )

    @property
    def _choice_bias(self) -> str:
        return f"{self.router}.e_score_correction_bias"


@dataclass(frozen=True, kw_only=True)
class NormedMixture(Mixture):
    """Gemma 4's. The router, the experts and the shared expert each have norms of their own."""

    router: str = "router.proj"

    def tensors(self, hidden: int) -> Cuts:
        return {
            **super().tensors(hidden),
            **norms(hidden, "pre_feedforward_layernorm_2"),
            **norms(hidden, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
            "router.scale": Cut.of(hidden),
            "router.per_expert_scale": Cut.of(self.experts),
        }

    def add(self, model: Builder, norm: Norm, output_norm: Norm | None) -> None:
        assert self.shared is not None
        width = model.hidden.width
        router_norm = replace(norm, weight=model.tensor("router.scale") * width**-0.5)
        experts = self._routed(model, model.hidden_norm("pre_feedforward_layernorm_2"), router_norm)
        scales = model.tensor("router.per_expert_scale")
        routed = model.summed("routed", [replace(experts, scales=scales)])
        both = model.summed("branch", [self.shared.last_product(model, norm)])
        model.emit(
            Normalise(both, model.norm("post_feedforward_layernorm_1"), width),
            Add(routed, both, model.norm("post_feedforward_layernorm_2")),
            Add(both, model.hidden, output_norm),
        )
