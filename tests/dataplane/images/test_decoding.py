import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from kvplane.dataplane.frontend.images.attachments import file_of
from kvplane.dataplane.images.decoding import decode, read_header
from kvplane.dataplane.images.limits import MAX_FILE_BYTES, ImageError
from support.pictures import drawn, saved

ORANGE = 250, 120, 10
WHITE = 255, 255, 255
ORIENTATION = 0x112


def pixels(file):
    image = decode(read_header(file))
    assert image.mode == "RGB"
    return np.asarray(image)


def plain(mode, colour):
    return Image.new(mode, (16, 16), colour)


def with_palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


def claiming(width, height):
    """A PNG whose header says so, and whose pixels are not there."""
    file = saved(drawn(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def two_frames(format):
    return saved(plain("RGB", ORANGE), format, save_all=True, append_images=[plain("RGB", "blue")])


KINDS = {
    "grey": (saved(plain("L", 90)), (90, 90, 90)),
    "grey JPEG": (saved(plain("L", 90), "JPEG"), (90, 90, 90)),
    "one bit": (saved(plain("1", 1)), WHITE),
    "16 bits": (saved(plain("I;16", 90 * 257)), (90, 90, 90)),
    "16 bits, clear": (saved(plain("I;16", 300), transparency=300), WHITE),
    "palette": (saved(with_palette()), ORANGE),
    "palette, clear": (saved(with_palette(), transparency=1), WHITE),
    "colour key": (saved(plain("RGB", ORANGE), transparency=ORANGE), WHITE),
    "half clear": (saved(plain("RGBA", (0, 0, 255, 128))), (127, 127, 255)),
    "grey, clear": (saved(plain("LA", (0, 0))), WHITE),
    "clear WebP": (saved(plain("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "CMYK": (saved(plain("RGB", ORANGE).convert("CMYK"), "JPEG"), ORANGE),
    "progressive": (saved(plain("RGB", ORANGE), "JPEG", progressive=True), ORANGE),
    "motion photo": (saved(plain("RGB", ORANGE), "JPEG") + b"\0\0\0\x18ftypmp42" * 99, ORANGE),
    "broken EXIF": (saved(plain("RGB", ORANGE), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff"), ORANGE),
    "MPO": (two_frames("MPO"), ORANGE),
    "animated PNG": (two_frames("PNG"), ORANGE),
    "animated WebP": (two_frames("WEBP"), ORANGE),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_shows_as_in_a_viewer(kind):
    file, colour = KINDS[kind]
    assert np.abs(pixels(file) - np.array(colour)).max() <= 4  # some are lossy


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        file = saved(drawn(8, 5), format, exif=exif)
        assert pixels(file).shape[:2] == ((5, 8) if orientation < 5 else (8, 5))
        assert np.array_equal(pixels(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


REFUSED = {
    "HEIC": (b"\0\0\0\x18ftypheic" + bytes(99), "is HEIC"),
    "AVIF": (b"\0\0\0\x1cftypavif" + bytes(99), "is AVIF"),
    "GIF": (saved(drawn(), "GIF"), "is GIF"),
    "TIFF": (saved(drawn(), "TIFF"), "is TIFF"),
    "SVG": (b"<svg/>", "is SVG"),
    "text": (b"Not found", "not a picture"),
    "empty": (b"", "is empty"),
    "many pixels": (claiming(9000, 9000), "has 9000 x 9000 pixels"),
    "a bomb": (claiming(30_000, 30_000), "too many pixels"),
    "a thread": (claiming(40_000, 1), "has 40000 x 1 pixels"),
    "scans": (saved(drawn(), "JPEG", progressive=True) + b"\xff\xda" * 1000, "1000 scans"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_the_header_is_enough_to_refuse(kind):
    file, cause = REFUSED[kind]
    with pytest.raises(ImageError, match=cause):
        read_header(file)


def test_a_large_file_is_refused():
    with pytest.raises(ImageError, match=f"over {MAX_FILE_BYTES} bytes"):
        read_header(saved(drawn()) + bytes(MAX_FILE_BYTES))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_file_that_is_cut_anywhere_is_called_damaged(format):
    file = saved(drawn(), format)
    for length in range(12, len(file) * 9 // 10, 37):
        with pytest.raises(ImageError, match="damaged"):
            pixels(file[:length])


def test_base64_is_read_as_any_tool_writes_it():
    file = bytes(range(256))
    usual = base64.b64encode(file).decode()
    lines = base64.encodebytes(file).decode()
    safe = base64.urlsafe_b64encode(file).decode()
    for text in usual, usual.rstrip("="), lines, lines.replace("\n", "\r\n"), safe, quote(usual):
        for header in "data:image/jpg;base64", "DATA:;charset=utf-8;BASE64":
            assert file_of(f"{header},{text}") == file


@pytest.mark.parametrize("url", ["data:image/png,abcd", "data:image/png;base64", "data:;base64,a"])
def test_what_is_not_base64_is_refused(url):
    with pytest.raises(ImageError, match="base64"):
        file_of(url)


@pytest.mark.parametrize(
    ("payload", "stray"),
    [("b'iVBORw0K'", "'"), ("data:image/png;base64,iVBORw0K", ":"), ("{base64_image}", "{")],
)
def test_a_slip_in_making_the_url_is_named(payload, stray):
    with pytest.raises(ImageError) as refused:
        file_of(f"data:image/png;base64,{payload}")
    assert f"has {stray!r} in its base64" in str(refused.value)
