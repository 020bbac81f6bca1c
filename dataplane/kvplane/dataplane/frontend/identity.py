"""Whether a node runs the model that a router serves."""

import hashlib
import json
from pathlib import Path

from kvplane.common.reading import read_json
from kvplane.dataplane.protocol.router_link import Identity
from kvplane.dataplane.text.tokenizer import Tokenizer


def identity_of(model_folder: Path, tokenizer: Tokenizer, revision: str) -> Identity:
    """A model's name is left out, since machines may keep the same files in different places."""
    return Identity(
        config=_digest(read_json(model_folder / "config.json")),
        vocabulary=_digest(tokenizer.vocabulary),
        revision=revision,
    )


def difference(node: Identity, router: Identity) -> str | None:
    """A router loads no weights, so it may know their revision by another name, or not at all."""
    if node.config != router.config:
        return "its config.json is not this router's"
    if node.vocabulary != router.vocabulary:
        return "its tokenizer's vocabulary is not this router's"
    weights = node.revision.partition("+")[0]
    if weights != router.revision and _kind(weights) == _kind(router.revision):
        return f"its weights have revision {weights}, and this router's model {router.revision}"
    return None


def _kind(revision: str) -> str:
    if revision in ("", "dummy"):
        return revision
    return "fingerprint" if revision.startswith("local-") else "commit"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
