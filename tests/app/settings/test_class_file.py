import re

import pytest

from kvplane.app.settings.class_file import read_classes
from kvplane.common.errors import UserError
from kvplane.contract.settings import ServiceClass

TEXT = """[
  {"name": "slow", "priority": 5, "ttft_s": 60, "tpot_s": 1},
  {"name": "fast", "priority": -1,
   "ttft_s": 0.5, "tpot_s": 0.03}
]"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "classes.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_classes(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("ttft_s", "TTFT-S").replace("name", "Name"),
        TEXT.replace("0.5", '" 0.5"'),
        f'{{"classes": {TEXT}}}',
    ],
    ids=["clean", "Windows", "UTF-16", "letter case", "quoted number", "wrapped"],
)
def test_classes_come_in_the_order_of_the_file(read, content):
    assert read(content) == (
        ServiceClass("slow", 5, 60_000_000_000, 1_000_000_000),
        ServiceClass("fast", -1, 500_000_000, 30_000_000),
    )


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            '"ttft_s": 0.5',
            '"ttf_s": 0.5',
            "class 2: there is no key 'ttf_s'. Did you mean 'ttft_s'",
        ),
        ("0.03", "0", "class 2: tpot_s is 0"),
        ("0.03", "NaN", "class 2: tpot_s is NaN"),
        (', "tpot_s": 1', "", "class 1: Object missing required field `tpot_s`"),
        ('"fast"', '"Slow"', "class 2: the name 'Slow' is taken"),
        ('"fast"', '"fast\\u0000"', "control character"),
        ("-1", "5", "class 2: 'slow' has priority 5 too"),
        ("0.03}", "0.03},", "remove the comma"),
        ("[", "// ours\n[", "line 1, column 1: this is not valid JSON (it has no comments"),
        ("]", "]]", "line 5, column 2: this is not valid JSON"),
        (TEXT, "[]", "one or more classes"),
        (TEXT, "\n", "is empty"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, old, new, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        read(TEXT.replace(old, new))
