import json
import re
from fractions import Fraction

import pytest

from kvplane.common.errors import UserError
from kvplane.tools.traces.trace import at_rate, mean_rate, part
from kvplane.tools.traces.trace_file import read_trace
from support.needs import shared

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
ROWS = [
    "2025-03-04 13:59:59.5000001,1200,10",
    "2025-03-04 14:00:00.2500001,30,1",
    "2025-03-04 14:00:02.0000001,700,25",
]
CSV = "\n".join([HEADER, *ROWS]) + "\n"
SIZES = [(0, 0, 1200, 10), (1, 750_000_000, 30, 1), (2, 2_500_000_000, 700, 25)]

OBJECTS = [
    {"timestamp": 1000, "input_length": 1200, "output_length": 10, "hash_ids": [7, 8, 9]},
    {"timestamp": 1750, "input_length": 30, "output_length": 1, "hash_ids": [8]},
    {"timestamp": 3500, "input_length": 700, "output_length": 25, "hash_ids": [7, 3]},
]
JSONL = "".join(json.dumps(entry) + "\n" for entry in OBJECTS)


def with_times(*times, header=HEADER):
    rows = (f'"{time}",{row.partition(",")[2]}' for time, row in zip(times, ROWS, strict=True))
    return "\n".join([header, *rows])


def shared_tokens(one, other):
    same = [a == b for a, b in zip(one.prompt(), other.prompt(), strict=False)]
    return [*same, False].index(False)


SAVED = {
    "clean": CSV,
    "byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "semicolons and decimal commas": "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
    "letter case": CSV.replace(HEADER, "Timestamp, context tokens, GENERATED_TOKENS"),
    "blank rows": CSV.replace("\n", "\n\n,,\n"),
    "title": "Requests of Tuesday, by timestamp\n\n" + CSV,
    "unsorted": "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0]]),
    "two files joined": "\n".join([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "another column": "".join(f"x,{line}\n" for line in CSV.splitlines()),
    "thousands and decimals": CSV.replace("1200", '"1,200"').replace("700", "700.0"),
    "slashes": CSV.replace("2025-03-04", "2025/03/04"),
    "one day, either order": CSV.replace("2025-03-04", "04.03.2025"),
    "month by name": CSV.replace("2025-03-04", "4 Mar 2025"),
    "twelve hours": with_times("3/4/25 12:59:59.5 PM", "3/4/25 1:00:00.25 PM", "3/4/25 1:00:02 PM"),
    "zones": with_times(
        "2025-03-04T13:59:59.5Z", "2025-03-04T15:00:00.25+01:00", "2025-03-04T09:00:02-05:00"
    ),
    "day first": with_times("31/05/25 23:59:59.5", "01/06/25 00:00:00.25", "01/06/25 00:00:02"),
    "month first": with_times("05/31/25 23:59:59.5", "06/01/25 00:00:00.25", "06/01/25 00:00:02"),
    "Unix seconds": with_times(1741096799.5, 1741096800.25, 1741096802),
    "Unix milliseconds": with_times(1741096799500, 1741096800250, 1741096802000),
    "a named unit": with_times(0, 0.75, 2.5, header=HEADER.replace("TIMESTAMP", "timestamp_s")),
}
SAVED_JSON = {
    "clean": JSONL,
    "Windows": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "letter case": JSONL.replace("input_length", "InputLength").replace("hash_ids", "HASH_IDS"),
    "unsorted": "\n".join(json.dumps(OBJECTS[index]) for index in (2, 0, 1)),
    "one indented list": json.dumps(OBJECTS, indent=2),
    "quoted numbers": re.sub(r"\d+", r'"\g<0>"', JSONL),
    "a comment": "# from the gateway\n" + JSONL,
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_csv_as_people_save_it(read, content):
    trace = read(content)
    assert [row[:4] for row in trace] == SIZES
    assert shared_tokens(trace[0], trace[2]) == 0


@pytest.mark.parametrize("content", SAVED_JSON.values(), ids=SAVED_JSON)
def test_json_lines_as_people_save_them(read, content):
    trace = read(content)
    assert [row[:4] for row in trace] == SIZES
    assert [len(row.prompt()) for row in trace] == [1200, 30, 700]
    assert (shared_tokens(trace[0], trace[2]), shared_tokens(trace[0], trace[1])) == (512, 0)


def test_a_prompt_shares_nothing_beyond_its_ids(read):
    trace = read(JSONL.replace("[7, 8, 9]", "[7]").replace("[7, 3]", "[7]"))
    assert shared_tokens(trace[0], trace[2]) == 512


def test_requests_of_one_instant_keep_their_order_even_if_the_newest_come_first(read):
    lines = JSONL.replace("1750", "1000").splitlines()
    for order in (lines, lines[::-1]):
        assert [row.prompt_tokens for row in read("\n".join(order))] == [1200, 30, 700]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "is empty"),
        (HEADER, "holds no requests"),
        ("\n".join(ROWS), "line 1: this is no trace"),
        (CSV.replace("ContextTokens", "ContexTokens"), "Did you mean 'ContextTokens'?"),
        (CSV.replace(",GeneratedTokens", ""), "line 1: the column GeneratedTokens is missing"),
        (CSV.replace(",30,", ",-30,"), 'line 3: ContextTokens is "-30"'),
        (CSV.replace(",30,", ",30.5,"), 'line 3: ContextTokens is "30.5"'),
        (CSV.replace(",30,", ",,"), "line 3: ContextTokens is empty"),
        (CSV.replace(ROWS[1], "#VALUE!,30,1"), "line 3: '#VALUE!' is not a date"),
        (CSV.encode() + b"\xe9", "line 5: this is not UTF-8"),
        ("version https://git-lfs.github.com/spec/v1\nsize 5", "Run `git lfs pull`"),
        (JSONL.replace(": 30,", ': 30, "timestamp": 2,'), "'timestamp' stands twice"),
        (CSV.replace(",30,", ",30.000,"), "may mean 30 or 30000"),
        (CSV.replace("1200", "1,200"), "line 2: the header has 3 cells, but this row has 4"),
        (CSV.replace("03-04 14:00:02", "02-30 14:00:02"), "line 4: '2025-02-30"),
        (CSV.replace("0001,30", "Z,30"), "only one has a time zone"),
        (with_times("1/2/25 23:59:59", "2/2/25 0:00:00", "2/2/25 0:00:02"), "day or the month"),
        (with_times("59:59.5", "00:00.3", "00:02.0"), "as a spreadsheet shows it"),
        (with_times(0, 750, 2500), "line 2: the time 0 has no unit"),
        (JSONL.replace("1750", '"n/a"'), "line 2: the time 'n/a' is not a plain number"),
        (JSONL.replace("[8]}", "[8]"), "line 3, column 1: this is not valid JSON"),
        (JSONL.replace("[8]", "[8, 9]"), "line 2: there are 2 hash_ids"),
        (JSONL.replace("[8]", "[[8]]"), "line 2: hash_ids should be a list of ids"),
        (JSONL.replace("hash_ids", "hash_id"), "Did you mean 'hash_ids'?"),
        (JSONL.replace(": 30,", ": true,"), "line 2: input_length is true"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named_with_its_line(read, content, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        read(content)


def test_a_part_keeps_its_row_numbers_and_a_rate_keeps_the_shape(read):
    trace = read(CSV)
    assert mean_rate(trace) == 0.8
    assert [row.arrival_ns for row in at_rate(trace, 8)] == [0, 75_000_000, 250_000_000]
    second_half = part(trace, Fraction(1, 2), Fraction(1))
    assert [row[:2] for row in second_half] == [(1, 0), (2, 1_750_000_000)]


def test_the_public_traces_are_read_whole_and_in_their_order():
    azure = read_trace(shared("traces/azure2023/AzureLLMInferenceTrace_code.csv"))
    assert (len(azure), azure[1][:4]) == (8819, (1, 52_000_000, 3180, 8))
    path = shared("traces/mooncake/conversation_trace.jsonl")
    lengths = [json.loads(line)["input_length"] for line in path.read_text().splitlines()]
    assert [row.prompt_tokens for row in read_trace(path)] == lengths
