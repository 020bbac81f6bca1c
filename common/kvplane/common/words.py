"""Numbers as people read them."""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if not seconds:
        return "0"
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0)):
        if seconds / size < 999.5:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:,.0f} s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
