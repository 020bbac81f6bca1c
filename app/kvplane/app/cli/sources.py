"""Flags as the environment and a config file spell them. No message here shows a value."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvplane.common.errors import UserError

_PREFIX = "KVPLANE_"

# For a Service named kvplane or kvplane-grpc, Kubernetes sets KVPLANE_PORT or KVPLANE_GRPC_PORT.
_SERVICE_LINK = re.compile(r"\w+_PORT(_\d+_[A-Z]+)?=(tcp|udp|sctp)://.*")
_EXAMPLE = "Write one flag to a line, like `max-num-seqs: 64`."


@dataclass(frozen=True)
class Setting:
    flag: str
    value: str | list[str] | None  # empty if it was left blank
    origin: str  # empty for the command line

    def texts(self, several: bool) -> list[str]:
        if not isinstance(self.value, str):
            texts = self.value or []
            if len(texts) > 1 and not several:
                raise UserError("give one value, not a list.")
            return texts
        if several and self.origin and self.value.startswith('["'):
            with suppress(ValueError):
                return [str(item) for item in json.loads(self.value)]
            raise UserError('give one value, or a JSON list like ["a", "b"].')
        return [self.value]


def as_flag(name: str) -> str:
    return "--" + name.lstrip("-").lower().replace("_", "-")


def from_environment(environment: Mapping[str, str]) -> list[Setting]:
    return [
        # A Secret made from a file ends with that file's newline.
        Setting(
            flag=as_flag(name.removeprefix(_PREFIX)),
            value=value.rstrip("\r\n") or value,
            origin=name,
        )
        for name, value in sorted(environment.items())
        if name.startswith(_PREFIX) and not _SERVICE_LINK.fullmatch(f"{name}={value}")
    ]


def from_vllm(environment: Mapping[str, str]) -> list[Setting]:
    """Without this, a node that takes the place of vLLM would be open to all."""
    key = environment.get("VLLM_API_KEY")
    return [Setting(flag="--api-key", value=key.strip(), origin="VLLM_API_KEY")] if key else []


def from_file(path: Path) -> list[Setting]:
    import yaml

    from kvplane.common.reading import read_text

    try:
        # Nodes keep each value as it was typed. Loaded, `revision: 0123` would be 83.
        root = yaml.compose(read_text(path), yaml.SafeLoader)
        if root is None or root.tag.endswith(":null"):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} is not a YAML mapping. {_EXAMPLE}")
        return [_setting(path, key, value) for key, value in root.value]
    except yaml.MarkedYAMLError as error:
        marks = filter(None, (error.context_mark, error.problem_mark))
        lines = " to ".join(map(str, sorted({mark.line + 1 for mark in marks})))
        cause = re.sub(r" ?(['\"])[^'\"]{3,}\1", "", error.problem or "")
        raise UserError(
            f"{path}, line {lines}: this is not valid YAML ({cause}). {_EXAMPLE}"
        ) from None
    except (yaml.YAMLError, RecursionError, TypeError, ValueError):
        raise UserError(f"{path} holds something other than plain YAML. {_EXAMPLE}") from None


def _setting(path: Path, key: Any, value: Any) -> Setting:
    origin = f"{path}, line {key.start_mark.line + 1}"
    if key.id != "scalar" or not re.fullmatch(r"[\w.-]+", key.value):
        raise UserError(f"{origin}: this does not start with a flag's name. {_EXAMPLE}")
    if as_flag(key.value) == "--config":
        raise UserError(f"{origin}: --config cannot stand in a config file. Merge the files.")
    texts = [_text(item) for item in value.value] if value.id == "sequence" else _text(value)
    return Setting(flag=as_flag(key.value), value=texts, origin=origin)


def _text(node: Any) -> str:
    """A scalar as it was typed, and anything else as JSON."""
    from yaml.constructor import SafeConstructor

    if node.id == "scalar":
        return "" if node.tag.endswith(":null") else str(node.value)
    return json.dumps(SafeConstructor().construct_document(node))
