"""How each family writes a picture into a prompt, and which parts of it are spans.

transformers' whole processors would say the same, but most of them need torchvision, for video.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from kvplane.dataplane.images.processor import IMAGE, Json, Outputs, Processed, Processor, span_of
from kvplane.dataplane.protocol.images import CHANNELS, Array, ImageSpan

if TYPE_CHECKING:
    from PIL.Image import Image

_FRAMED = "{boi_token}" + IMAGE + "{eoi_token}"


class SmolVlm(Processor):
    """Tiles, row by row, and then the whole picture at the size of one."""

    class_name = "Idefics3ImageProcessorPil"
    tunable = frozenset({"size", "do_image_splitting"})
    usual_spellings: ClassVar = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }

    @property
    def most_span_tokens(self) -> int:
        return int(self._of_whole.get("image_seq_len", 169))

    @property
    def pixels_per_token(self) -> int:
        return int(self._library.max_image_size["longest_edge"] ** 2 // self.most_span_tokens)

    def least_tokens(self, width: int, height: int) -> int:
        library = self._library
        tiles = library.get_number_of_image_patches(height, width)[0] if library.do_resize else 1
        return max(1, tiles) * self.most_span_tokens

    def process(self, picture: "Image") -> Processed:
        outputs = self._run(picture, do_pad=False, return_row_col_info=True)
        [[rows]] = outputs["rows"]
        [[columns]] = outputs["cols"]
        markup = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                markup += f"{{fake_image_token}}<row_{row}_col_{column}>{IMAGE}"
            markup += "\n\n" if row == rows else "\n"
        markup += "{fake_image_token}{global_image_token}" + IMAGE + "{fake_image_token}"
        return Processed(markup, [*self.spans_of(outputs)])

    def spans_of(self, outputs: Outputs) -> Iterator[ImageSpan]:
        for tiles in outputs["pixel_values"]:
            yield from self._squares(tiles, self.most_span_tokens)


class Gemma3(Processor):
    """The picture as a square. With `do_pan_and_scan`, crops of a long one follow."""

    class_name = "Gemma3ImageProcessorPil"
    usual_spellings: ClassVar = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    anchor = "{boi_token}"
    placeholder = anchor
    # The checkpoints have null for these.
    _CROPPING: ClassVar[Json] = {
        "do_pan_and_scan": False,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    tunable = frozenset(_CROPPING)

    def __init__(self, settings: Json, of_whole: Json, tuning: Json) -> None:
        super().__init__(settings | self._CROPPING, of_whole, tuning)

    @property
    def most_span_tokens(self) -> int:
        return int(self._of_whole.get("image_seq_length", 256))

    @property
    def pixels_per_token(self) -> int:
        size = self._library.size
        return int(size["height"] * size["width"] // self.most_span_tokens)

    def least_tokens(self, width: int, height: int) -> int:
        return self.most_span_tokens

    def process(self, picture: "Image") -> Processed:
        spans = [*self.spans_of(self._run(picture))]
        markup = f"\n\n{_FRAMED}\n\n"
        if crops := " ".join([markup] * (len(spans) - 1)):
            markup = (
                f"Here is the original image {markup} "
                f"and here are some crops to help you see better {crops}"
            )
        return Processed(markup, spans)

    def spans_of(self, outputs: Outputs) -> Iterator[ImageSpan]:
        return self._squares(outputs["pixel_values"], self.most_span_tokens)


class Gemma4(Processor):
    """Patches with their positions, as many as `max_soft_tokens` allows at the picture's shape."""

    class_name = "Gemma4ImageProcessorPil"
    tunable = frozenset({"max_soft_tokens"})
    usual_spellings: ClassVar = {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
    }

    @property
    def most_span_tokens(self) -> int:
        return int(self.settings.get("max_soft_tokens", 280))

    @property
    def pixels_per_token(self) -> int:
        return int((self._library.patch_size * self._library.pooling_kernel_size) ** 2)

    def least_tokens(self, width: int, height: int) -> int:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

        pooling = self._library.pooling_kernel_size
        height, width = gemma4.get_aspect_ratio_preserving_size(
            height=height,
            width=width,
            patch_size=self._library.patch_size,
            max_patches=self.most_span_tokens * pooling**2,
            pooling_kernel_size=pooling,
        )
        return height * width // self.pixels_per_token

    def process(self, picture: "Image") -> Processed:
        return Processed(_FRAMED, [*self.spans_of(self._run(picture))])

    def spans_of(self, outputs: Outputs) -> Iterator[ImageSpan]:
        library = self._library
        for padded, places in zip(
            outputs["pixel_values"], outputs["image_position_ids"], strict=True
        ):
            real = places[:, 0] >= 0
            patches = int(real.sum())
            shape = patches, CHANNELS * library.patch_size**2
            tokens, left_over = divmod(patches, library.pooling_kernel_size**2)
            if not tokens or left_over:
                raise ValueError(f"{patches} patches do not make whole tokens")
            inputs = {
                "pixel_values": self._pixels(padded[real].reshape(shape), shape, run=1),
                "image_position_ids": Array.of(places[real].astype(np.int64)),
            }
            yield span_of(tokens, inputs)


class Qwen(Processor):
    """Patches at about the picture's own size. Each holds equal frames, as a still video would."""

    class_name = "Qwen2VLImageProcessorPil"
    tunable = frozenset({"size", "min_pixels", "max_pixels"})
    usual_spellings: ClassVar = {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    placeholder = "{vision_start_token}" + IMAGE + "{vision_end_token}"

    def __init__(self, settings: Json, of_whole: Json, tuning: Json) -> None:
        """The bounds on pixels have two spellings, and the flag's goes over the file's."""
        size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
        for given in (settings, tuning):
            size |= given.get("size") or {}
            for edge, name in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
                size[edge] = given.get(name) or size[edge]
        bounds = {"size": size, "min_pixels": None, "max_pixels": None}
        super().__init__(settings, of_whole, bounds)

    @property
    def most_span_tokens(self) -> int:
        size = self.settings["size"]
        return int(max(size["shortest_edge"], size["longest_edge"]) // self.pixels_per_token)

    @property
    def pixels_per_token(self) -> int:
        side = self.settings.get("patch_size", 14) * self.settings.get("merge_size", 2)
        return int(side**2)

    def least_tokens(self, width: int, height: int) -> int:
        patches = self._library.get_number_of_image_patches(height, width)
        return int(patches // self._library.merge_size**2)

    def process(self, picture: "Image") -> Processed:
        outputs = self._run(picture, temporal_patch_size=1)
        as_bytes = {**outputs, "pixel_values": outputs["pixel_values"].astype(np.uint8)}
        return Processed(IMAGE, [*self.spans_of(as_bytes)])

    def spans_of(self, outputs: Outputs) -> Iterator[ImageSpan]:
        library = self._library
        merge = library.merge_size
        run = library.patch_size**2
        rest = outputs["pixel_values"]
        for frames, height, width in outputs["image_grid_thw"].tolist():
            count = height * width
            if frames != 1 or min(height, width) < 1 or height % merge or width % merge:
                raise ValueError(f"no picture has a grid of {frames} x {height} x {width}")
            if count > len(rest):
                raise ValueError("image_grid_thw has more patches than pixel_values")
            patches = rest[:count].reshape(count, CHANNELS, -1, run)
            rest = rest[count:]
            if patches.dtype == np.uint8:
                patches = patches[:, :, 0]
            shape = count, CHANNELS * library.temporal_patch_size * run
            inputs = {
                "pixel_values": self._pixels(patches, shape, run),
                "image_grid_thw": Array.of(np.array([1, height, width], np.int64)),
            }
            yield span_of(count // merge**2, inputs, grid=(height // merge, width // merge))
        if len(rest):
            raise ValueError("pixel_values has more patches than image_grid_thw")
