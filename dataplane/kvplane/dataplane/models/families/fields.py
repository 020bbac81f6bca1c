"""The parts of config.json that all families spell alike."""

from typing import Any

Fields = dict[str, Any]

FULL = "full_attention"
SLIDING = "sliding_attention"


def with_defaults(given: Fields, **defaults: Any) -> Fields:
    """A null overrides a default: `"sliding_window": null` means that there is no window."""
    return without_nulls(defaults | given)


def without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def rope(fields: Fields) -> Fields:
    """transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters."""
    parameters = without_nulls(fields.get("rope_parameters", {}))
    given = without_nulls(fields.get("rope_scaling", {})) or parameters
    longest = fields["max_position_embeddings"]
    original = fields.get("original_max_position_embeddings") or given.get(
        "original_max_position_embeddings", longest
    )
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": parameters.get("rope_theta", fields.get("rope_theta", 10_000.0)),
        "partial_rotary_factor": fields.get("partial_rotary_factor", 1),
        "factor": longest / original,
        **given,
        "original_max_position_embeddings": original,
    }
