"""What no placement can save: a trace's work in full steps, with a cache that forgets nothing."""

from kvplane.contract.cost import PS_PER_NS, pairs
from kvplane.tools.traces.trace import NS_PER_S


def least_work_s(trace, node):
    cost = node.cost
    budget = node.limits.max_num_batched_tokens
    token_ps = (cost.base_ps + cost.products_ps(budget)) / budget
    total_ps = 0
    for row, cached in zip(trace, _hits(trace), strict=True):
        owed = row.prompt_tokens - cached
        decodes = max(0, row.output_tokens - 1)
        total_ps += token_ps * (owed + decodes) + cost.sample_ps * (1 + decodes)
        total_ps += cost.pair_ps * pairs(cached, owed)
        total_ps += cost.context_ps * pairs(row.prompt_tokens, decodes)
    return total_ps / PS_PER_NS / NS_PER_S


def _hits(trace):
    """For each prompt, the tokens that an earlier one had too."""
    tree = {}
    for row in trace:
        branch = tree
        pieces = 0
        for piece in row.pieces:
            pieces += piece in branch
            branch = branch.setdefault(piece, {})
        is_repeat = pieces == len(row.pieces)
        yield row.prompt_tokens - 1 if is_repeat else pieces * row.piece_tokens
