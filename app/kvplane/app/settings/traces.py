"""How `simulate` and `bench` read a trace."""

from kvplane.app.settings.flags import flag, settings
from kvplane.app.settings.kinds import one_of, whole_number


@settings
class TraceFormat:
    time_unit: str | None = flag(one_of("s", "ms"), "of times that are plain numbers")
    hash_block_size: int | None = flag(
        whole_number(1, metavar="TOKENS"), "the prompt tokens that one of the hash_ids stands for"
    )
    decimal_mark: str | None = flag(
        one_of("point", "comma"), "in times: 1,250 is 1250 with point, and 1.25 with comma"
    )
    date_order: str | None = flag(
        one_of("mdy", "dmy"), "03/04/2025 is in March with mdy, and in April with dmy"
    )
