"""What a step costs in time. A node measures it, and a policy sizes steps by it."""

from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from kvplane.contract.footprint import Column, Count

PS_PER_NS = 1000
PERMILLE = 1000
MILLION = 10**6
DENSE = 0
"""In place of the experts that a token reads, for a model that has none."""


def pairs(computed: Count, chunk: Count) -> Count:
    """The query-key pairs of a chunk: each token attends to itself and to all before it."""
    count: Count = chunk * computed + chunk * (chunk + 1) // 2
    return count


@lru_cache(maxsize=4096)
def read_ppm(expert_permille: int, tokens: int) -> int:
    """The millionths of the experts that a step reads, if each token chooses its own by chance."""
    if expert_permille == DENSE or expert_permille * tokens > 14 * PERMILLE:  # e^-14 < 1 ppm
        return MILLION
    unread: int = MILLION * (PERMILLE - expert_permille) ** tokens // PERMILLE**tokens
    return MILLION - unread


class Work(NamedTuple):
    """The size of a step. A chunk of one token counts as a decode.

    Each token of a draft adds a token, a sample and its pairs to those of its decode.
    """

    tokens: int
    samples: int  # rows that yield a token
    context: int  # tokens that the decodes attend to, their own included
    pairs: int  # of the longer chunks
    draft_passes: int = 0  # the longest draft that the drafter is asked for
    draft_tokens: int = 0  # that it is asked for, and that it must read first
    encoded: int = 0  # embedding tokens that the encoder makes

    @classmethod
    def of(cls, starts: list[int], lengths: list[int], samples: int) -> "Work":
        context = 0
        prefill_pairs = 0
        for start, length in zip(starts, lengths, strict=True):
            if length == 1:
                context += start + 1
            else:
                prefill_pairs += pairs(start, length)
        return cls(tokens=sum(lengths), samples=samples, context=context, pairs=prefill_pairs)


@dataclass(frozen=True, slots=True)
class StepCost:
    """Picoseconds. All zero means that nothing is measured yet.

    To read all the weights takes `floor_ps`. Part of the tokens' arithmetic hides behind that, so
    each adds only `floor_token_ps`, until the arithmetic alone takes longer.

    In a mixture of experts the floor is that of the experts, and a small step pays only for those
    that it reads. The other weights are few, and count towards `base_ps`.
    """

    base_ps: int = 0
    floor_ps: int = 0
    token_ps: int = 0
    sample_ps: int = 0
    context_ps: int = 0
    pair_ps: int = 0
    swap_ps: int = 0  # for one token's KV in all layer groups, one way
    floor_token_ps: int = 0
    expert_permille: int = DENSE  # of a layer's experts, the thousandths that one token reads
    drafting_ps: int = 0  # once for a step that asks for drafts, with the overlap that it loses
    draft_pass_ps: int = 0
    draft_token_ps: int = 0
    encode_ps: int = 0  # for each embedding token

    def products_ps(self, tokens: int) -> int:
        """The matrix products of a step."""
        floor_ps = self.floor_ps * read_ppm(self.expert_permille, tokens) // MILLION
        return max(floor_ps + self.floor_token_ps * tokens, self.token_ps * tokens)

    def step_ns(self, work: Work) -> int:
        products = self.products_ps(work.tokens) + self.sample_ps * work.samples
        attention = self.context_ps * work.context + self.pair_ps * work.pairs
        besides = self.drafter_ps(work) + self.encode_ps * work.encoded
        return (self.base_ps + products + attention + besides) // PS_PER_NS

    def drafter_ps(self, work: Work) -> int:
        """Making a step's drafts. Verifying them is the model's work."""
        if not work.draft_passes:
            return 0
        passes = self.draft_pass_ps * work.draft_passes
        return self.drafting_ps + passes + self.draft_token_ps * work.draft_tokens

    def prefill_ns(self, computed: Column, tokens: Column) -> Column:
        """The time that these tokens add to steps that are past their floor."""
        attention = pairs(computed, tokens) // PS_PER_NS * self.pair_ps
        return tokens * self.token_ps // PS_PER_NS + attention

    def swap_ns(self, tokens: Count) -> Count:
        """The time to copy so many tokens' worth of KV to or from host memory."""
        return tokens * self.swap_ps // PS_PER_NS

    def scaled(self, factor: float) -> "StepCost":
        times = {name: value for name, value in asdict(self).items() if name.endswith("_ps")}
        return replace(self, **{name: round(ps * factor) for name, ps in times.items()})
