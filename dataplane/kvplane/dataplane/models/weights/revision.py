"""A revision for weights in local files, where no hub names one."""

import hashlib
from contextlib import suppress
from pathlib import Path

_SAMPLES_PER_FILE = 128
_SAMPLE_BYTES = 1024


def fingerprint(folder: Path) -> str:
    return fingerprint_of(sorted(folder.glob("*.safetensors")))


def fingerprint_of(files: list[Path]) -> str:
    """A hash of samples of the weights, since reading all would add minutes to a start."""
    digest = hashlib.sha256()
    for path in files:
        with suppress(OSError), path.open("rb", buffering=0) as file:  # loading tells of those
            size = path.stat().st_size
            digest.update(size.to_bytes(8))
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"local-{digest.hexdigest()[:16]}"
