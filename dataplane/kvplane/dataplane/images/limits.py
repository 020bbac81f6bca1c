"""The limits on an image, and on all those of a request."""

MAX_FILE_BYTES = 32 << 20
MAX_PIXELS = 1 << 26  # a phone's 64 megapixels are just under it
MAX_SIDE = 1 << 15  # resizing takes memory for the longer side, however thin the other is

MAX_FILE_BYTES_IN_ALL = 64 << 20
MAX_PIXELS_IN_ALL = 1 << 29
MAX_INPUT_BYTES = 192 << 20  # of a request's spans: a router's link must carry them in one message


class ImageError(Exception):
    """The message goes on from the image's name, as in "Image 2 ", and holds nothing of it."""


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(f"has over {MAX_FILE_BYTES} bytes. Scale it down, or save it as JPEG.")
