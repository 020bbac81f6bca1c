"""How much the encoder may do in a step and keep between steps, and the memory that this takes."""

from dataclasses import dataclass, replace

from kvplane.contract.settings import Limits
from kvplane.dataplane.models.vision.config import Vision
from kvplane.dataplane.runner.options import ModelOptions

LEAST_GPU_BUDGET = 2048
MOST_CPU_BUDGET = 2048
"""It holds a Full HD screenshot for Qwen3.5. A phone's photo would be 20 times the work."""

LEAST_CACHE = 16_384


@dataclass(frozen=True)
class EncoderRoom:
    """Both sizes are in embedding tokens."""

    vision: Vision
    budget: int
    cache: int

    @classmethod
    def of(cls, vision: Vision, options: ModelOptions, *, on_cpu: bool) -> "EncoderRoom":
        """Every stream waits for an encoder call, so a CPU's is no longer than it must be."""
        largest = vision.most_tokens
        usual = min(largest, MOST_CPU_BUDGET) if on_cpu else max(largest, LEAST_GPU_BUDGET)
        budget = options.max_num_encoder_input_tokens or usual
        cache = options.encoder_cache_size or max(2 * budget, LEAST_CACHE)
        return cls(vision=vision, budget=min(budget, cache), cache=cache)

    def within(self, limits: Limits) -> Limits:
        return replace(
            limits,
            encoder_budget=self.budget,
            encoder_cache=self.cache,
            whole_spans=self.vision.whole_spans,
        )

    def weight_bytes(self, dtype_bytes: int) -> int:
        return self.vision.parameters * dtype_bytes

    def cache_bytes(self, dtype_bytes: int) -> int:
        return self.cache * self.vision.text_size * dtype_bytes

    def activation_bytes(self, dtype_bytes: int) -> int:
        """An upper estimate for the largest call."""
        return self.budget * self.vision.floats_per_token * dtype_bytes
