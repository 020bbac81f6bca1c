"""What a request may have: the longest length that fits the pool."""

from kvplane.common.errors import SettingsError
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import Limits

# One token of prompt and one of output.
SHORTEST_REQUEST = 2


def fit_max_model_len(
    footprint: Footprint, limits: Limits, model_limit: int, asked: int | None
) -> int:
    """Settle the longest request. It always fits an empty pool."""
    if asked is not None and asked > model_limit:
        raise SettingsError(
            f"--max-model-len is {asked}, but the model's context is {model_limit} tokens. "
            f"Lower it to {model_limit} or leave it out."
        )
    chunk = limits.max_num_batched_tokens
    fitted = footprint.most_tokens(limits.kv_blocks, chunk, up_to=asked or model_limit)
    wanted = asked or SHORTEST_REQUEST
    if fitted < wanted:
        needed = footprint.blocks(wanted, chunk)
        lower = f"Lower --max-model-len to {fitted} or raise" if asked else "Raise"
        state = footprint.state_blocks
        of_them = f", {state} of them for its recurrent state" if state else ""
        raise SettingsError(
            f"A request of {wanted} tokens needs {needed} KV blocks{of_them}, but the pool has "
            f"{limits.kv_blocks}. {lower} --kv-blocks to {needed}."
        )
    return fitted
