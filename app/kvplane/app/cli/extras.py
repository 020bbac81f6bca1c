"""A plain install has no model libraries. Commands that need them say so."""

import os
import sys
from importlib.util import find_spec

from kvplane.common.errors import UserError

_ROUTER_MODULES = ("transformers", "pydantic", "uvloop", "PIL")
_NODE_MODULES = ("torch", *_ROUTER_MODULES)


def missing_for_node() -> list[str]:
    return [name for name in _NODE_MODULES if find_spec(name) is None]


def require_node() -> None:
    if missing := missing_for_node():
        raise UserError(
            f"Running a model needs {', '.join(missing)}. Install the `node` extra: "
            'in the kvplane checkout, run pip install ".[node]"'
        )


def require_router() -> None:
    if missing := [name for name in _ROUTER_MODULES if find_spec(name) is None]:
        raise UserError(
            f"A router needs {', '.join(missing)}. Install the `router` extra: "
            'in the kvplane checkout, run pip install ".[router]"'
        )


def become_front_end() -> None:
    require_node()
    do_without_torch()


def do_without_torch() -> None:
    """An engine's process runs the model. Here, transformers would load torch for nothing."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
