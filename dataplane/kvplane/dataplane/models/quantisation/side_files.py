"""The files beside config.json in which older tools describe a quantisation."""

import re
from contextlib import suppress
from pathlib import Path

SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""With the method that each implies."""

_QUANTISED_NAME = re.compile(rb'\.(qweight|\w*(weight|input|[kv])_scale)"')
_LONGEST_HEADER = 100_000_000  # that safetensors allows


def side_file(folder: Path) -> Path | None:
    """None beside weights that are not quantised, since such files get copied with a model."""
    path = next(filter(Path.is_file, (folder / name for name in SIDE_FILES)), None)
    if path is None:
        return None
    names = _tensor_names(folder)
    return None if names and not _QUANTISED_NAME.search(names) else path


def _tensor_names(folder: Path) -> bytes:
    """JSON that lists them, if the folder has any yet. `fit` runs without safetensors' library."""
    with suppress(OSError), (folder / "model.safetensors").open("rb") as file:
        return file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
    with suppress(OSError):
        return (folder / "model.safetensors.index.json").read_bytes()
    return b""
