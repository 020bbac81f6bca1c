"""The JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from kvplane.common.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Download or copy it again.")
    return content
