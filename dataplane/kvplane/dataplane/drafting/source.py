"""Finds the draft model, and refuses one that cannot draft for the target. It needs no torch."""

from pathlib import Path

from kvplane.common.errors import SettingsError
from kvplane.dataplane.drafting.options import DRAFT_MODEL, blaming_draft_model
from kvplane.dataplane.models.weights.hub import Hub
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner.options import ModelOptions, of_draft_model
from kvplane.dataplane.text.tokenizer_files import load_tokenizer


def fetch_draft_model(
    options: ModelOptions, hub: Hub, target_tokenizer: Path, *, weights: bool = True
) -> Path | None:
    """`options` are the target's. Without `weights`, go as far as can be gone before a download."""
    config = options.speculative_config
    if not config or config.method != DRAFT_MODEL:
        return None
    with blaming_draft_model(config.model):
        source = fetch_model(
            config.model, config.revision, hub=hub, options=of_draft_model(options), weights=weights
        )
        if not weights:
            _require_same_tokens(target_tokenizer, source.tokenizer_folder)
    return source.folder


def _require_same_tokens(target_folder: Path, draft_folder: Path) -> None:
    """Added tokens may differ, as between a base model and one that was tuned from it."""
    tokenizers = [load_tokenizer(each).backend_tokenizer for each in (target_folder, draft_folder)]
    added = {token for each in tokenizers for token in each.get_added_tokens_decoder()}
    target, draft = ({token: text for text, token in it.get_vocab().items()} for it in tokenizers)
    for token in sorted((target.keys() | draft.keys()) - added):
        if target.get(token) != draft.get(token):
            raise SettingsError(
                f"Its tokenizer is not the target's: token {token} is {draft.get(token)!r} to it, "
                f"and {target.get(token)!r} to the target. Choose a small model of the target's "
                "family, or the method ngram."
            )
