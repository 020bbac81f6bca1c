"""The drafter and the encoder of a simulated node, from the flags of `simulate` and `replay`."""

from dataclasses import replace

from kvplane.app.settings.tools import DRAFT_MODEL_COST, SimulatedDrafts, SimulatedEncoder
from kvplane.common.errors import SettingsError
from kvplane.contract.cost import PS_PER_NS, StepCost, Work
from kvplane.contract.settings import Limits
from kvplane.dataplane.drafting.options import DRAFT_MODEL
from kvplane.tools.simulator.simulator import SimulatedNode

_ONE_DECODE = Work(tokens=1, samples=1, context=0, pairs=0)


def with_drafter(node: SimulatedNode, flags: SimulatedDrafts) -> SimulatedNode:
    """What the flags leave open stays as the node has it."""
    had_drafter = bool(node.limits.num_speculative_tokens)
    config = flags.speculative_config
    if not (config or had_drafter):
        if flags != SimulatedDrafts():
            raise SettingsError(
                "The node has no drafter for --draft-acceptance, --draft-misses or --draft-cost to "
                """describe. Add one, such as --speculative-config '{"method": "ngram"}'."""
            )
        return node
    if node.state_blocks:
        raise SettingsError(
            "Speculation does not work with recurrent state, which this model has. "
            "Leave out --speculative-config."
        )
    keeps_kv = config.method == DRAFT_MODEL if config else node.drafter_keeps_kv
    most_tokens = config.num_speculative_tokens if config else node.limits.num_speculative_tokens
    cost = node.cost
    is_timed = bool(cost.drafting_ps or cost.draft_pass_ps or cost.draft_token_ps)
    is_another_kind = had_drafter and keeps_kv != node.drafter_keeps_kv
    if flags.draft_cost is not None:
        cost = _as_fraction(cost, flags.draft_cost)
    elif is_another_kind or not is_timed:
        cost = _as_fraction(cost, DRAFT_MODEL_COST * keeps_kv)
    return replace(
        node,
        limits=replace(node.limits, num_speculative_tokens=most_tokens),
        cost=cost,
        drafter_keeps_kv=keeps_kv,
        draft_acceptance=flags.draft_acceptance or node.draft_acceptance,
        draft_misses=node.draft_misses if flags.draft_misses is None else flags.draft_misses,
    )


def with_encoder(limits: Limits, flags: SimulatedEncoder) -> Limits:
    """As on a real node, a step encodes no more than the cache holds."""
    if not limits.encoder_budget:
        return limits
    cache = flags.encoder_cache_size or limits.encoder_cache
    budget = flags.max_num_encoder_input_tokens or limits.encoder_budget
    if not flags.encoder_cache_size and budget > limits.encoder_budget:
        cache = max(cache, 2 * budget)
    return replace(limits, encoder_budget=min(budget, cache), encoder_cache=cache)


def require_encoding_cost(cost: StepCost, source: object) -> None:
    if not cost.encode_ps:
        raise SettingsError(
            f"{source} has no encode_ps, so encoding images would take no time. "
            "Add it, or calibrate a model that takes images."
        )


def _as_fraction(cost: StepCost, fraction: float) -> StepCost:
    """The drafter as a model that is so much smaller."""
    return replace(
        cost,
        drafting_ps=0,
        draft_pass_ps=round(fraction * cost.step_ns(_ONE_DECODE) * PS_PER_NS),
        draft_token_ps=round(fraction * cost.token_ps),
    )
