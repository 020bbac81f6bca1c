"""The upper edges of histograms' buckets. Rules match them by `le=`, so none may be taken away.

A histogram under a name of vLLM's has vLLM's edges too.
"""

SECONDS = [float(f"{step}e{power}") for power in range(-4, 4) for step in (1, 2.5, 5)]

# vLLM's stop at the model's length. These go beyond any model's.
TOKENS = [step * 10.0**power for power in range(8) for step in (1, 2, 5)]


def _seconds_and(*more: float) -> list[float]:
    return sorted({*SECONDS, *more})


TTFT = _seconds_and(0.02, 0.04, 0.06, 0.08, 0.75, 7.5, 20, 40, 80, 160, 640, 2560)
TPOT = _seconds_and(0.075, 0.15, 0.2, 0.3, 0.4, 0.75, 7.5, 20, 40, 80)
REQUEST = _seconds_and(0.3, 0.8, 1.5, 2, 15, 20, 30, 40, 60, 120, 240, 480, 960, 1920, 7680)
