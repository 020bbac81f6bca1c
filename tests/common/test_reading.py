import codecs

import pytest

from kvplane.common.errors import UserError
from kvplane.common.reading import read_text

TEXT = "Müller\n東京\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_each_documented_form_gives_the_same_text(tmp_path, mark, encoding, line_end):
    path = tmp_path / "saved"
    path.write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT


def test_another_encoding_is_refused_and_not_guessed(tmp_path):
    path = tmp_path / "saved"
    path.write_bytes("tenant\nMüller".encode("cp1252"))
    with pytest.raises(UserError, match="line 2: this is not UTF-8"):
        read_text(path)
