"""From a picture's file to its pixels, upright and in RGB. Its limits are checked before that."""

import io
import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from kvplane.dataplane.images.limits import MAX_PIXELS, MAX_SIDE, ImageError, check_file_size

_FORMATS = "PNG", "JPEG", "WEBP"  # Pillow reads a phone's MPO as a JPEG
_CONVERT = "Send PNG, JPEG or WebP."
_DAMAGED = "is damaged or cut short. Send the whole file."
# A progressive JPEG has about ten, and each is a pass over all of its pixels.
_MOST_SCANS = 1000
_START_OF_SCAN = b"\xff\xda"

# For messages alone: the offset, the bytes there, and the kind of file.
_OURS = (0, b"\x89PNG"), (0, b"\xff\xd8\xff"), (8, b"WEBP")
_OTHERS = (
    (4, b"ftypavi", "AVIF"),
    (4, (b"ftyphe", b"ftypmif", b"ftypmsf"), "HEIC"),
    (4, b"ftyp", "a video"),
    (0, b"GIF8", "GIF"),
    (0, b"BM", "BMP"),
    (0, (b"II*\0", b"MM\0*"), "TIFF or a camera's raw file"),
    (0, (b"\xff\x0a", b"\0\0\0\x0cJXL"), "JPEG XL"),
    (0, b"%PDF", "PDF"),
    (0, b"<", "SVG or a web page"),
)

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow would put a picture's EXIF in a debug log, and remark on its flaws in any.
logging.getLogger("PIL").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(frozen=True)
class Picture:
    """A file within the limits. Its sides are as stored, before any rotation."""

    data: bytes = field(repr=False)
    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height


def read_header(data: bytes) -> Picture:
    check_file_size(len(data))
    limits = f"An image may have {MAX_PIXELS} pixels, and {MAX_SIDE} on a side. Scale it down."
    try:
        image = _open(data)
    except UnidentifiedImageError:
        raise ImageError(_why_unread(data)) from None
    except Image.DecompressionBombError:
        raise ImageError(f"has far too many pixels. {limits}") from None
    except Exception:  # Pillow raises many kinds
        raise ImageError(_DAMAGED) from None
    picture = Picture(data=data, width=image.width, height=image.height)
    if picture.pixels > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise ImageError(f"has {image.width} x {image.height} pixels. {limits}")
    if image.info.get("progressive") and data.count(_START_OF_SCAN) > _MOST_SCANS:
        raise ImageError(f"is a JPEG of over {_MOST_SCANS} scans. Save it again.")
    return picture


def decode(picture: Picture) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        image = _open(picture.data)
        image.load()
        turn = _turn_of(image)
        image = _in_rgb(image)
    except Exception:
        raise ImageError(_DAMAGED) from None
    return image if turn is None else image.transpose(turn)


def _open(data: bytes) -> Image.Image:
    """By its content, since the media type that comes with it is often wrong."""
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _why_unread(data: bytes) -> str:
    if not data:
        return f"is empty. {_CONVERT}"
    if any(data.startswith(start, at) for at, start in _OURS):
        return _DAMAGED
    for at, start, kind in _OTHERS:
        if data.startswith(start, at):
            return f"is {kind}, which is not supported. {_CONVERT}"
    return f"is not a picture of any known format. {_CONVERT}"


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """A viewer shows a photo whose EXIF is broken. `ImageOps.exif_transpose` can fail on one."""
    with suppress(Exception):
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip it to white, and not scale it
        grey = np.asarray(image)
        high_bytes = (grey >> 8).astype(np.uint8)
        high_bytes[grey == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(high_bytes)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        on_white = Image.new("RGB", image.size, "white")
        on_white.paste(image, mask=image)
        return on_white
    return image if image.mode == "RGB" else image.convert("RGB")
