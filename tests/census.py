"""`make census`: which of transformers' causal architectures run, each as a tiny random model.

A model that starts must give the logits of plain runs: batched, in chunks and from a cached prefix,
over seven windows. The status is 1 if one does not.
"""

import argparse
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvplane.common.errors import UserError
from kvplane.dataplane.models.implementation import config_for
from kvplane.dataplane.runner.options import ModelOptions
from support import any_architecture

TOLERANCE = 1e-3
"""Of the spread of a row of logits."""

OURS = "ours"
THROUGH = "through transformers"
REFUSED = "refused"
UNBUILT = "not built"
WRONG = "WRONG"


def judge(model_type, folder, model_impl):
    """The verdict, and its reason or the largest error."""
    try:
        model = any_architecture.build(folder, model_type)
    except Exception as error:
        if reason := refusal_of_defaults(model_type, folder, model_impl):
            return REFUSED, f"{reason} (by its default config, as no tiny model could be built)"
        return UNBUILT, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    try:
        world = any_architecture.world_of(folder, {"model_impl": model_impl})
        any_architecture.run_batched_chunked_and_cached(world)
        error = any_architecture.largest_error(model, world)
    except UserError as refusal:
        return REFUSED, reason_of(refusal)
    except Exception as failure:
        return WRONG, repr(failure)[:200]
    verdict = THROUGH if "transformers" in world.model.description else OURS
    return verdict if error <= TOLERANCE else WRONG, f"{error:.0e}"


def refusal_of_defaults(model_type, folder, model_impl):
    with suppress(Exception):  # Some configs have no defaults.
        transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        try:
            config_for(folder, ModelOptions(model_impl=model_impl))
        except UserError as refusal:
            return reason_of(refusal)
    return None


def reason_of(refusal):
    return re.sub(r"^.*?transformers: |\. (Nor can|Leave out) .*", "", str(refusal))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types (default: all that are causal)")
    parser.add_argument("--model-impl", choices=("auto", "transformers"), default="auto")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for model_type in arguments.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = judge(model_type, Path(folder), arguments.model_impl)
        counts[verdict] += 1
        print(f"{model_type:<26}{verdict:<22}{detail}", flush=True)
    verdicts = OURS, THROUGH, REFUSED, UNBUILT, WRONG
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}: ", end="")
    print(", ".join(f"{counts[verdict]} {verdict.lower()}" for verdict in verdicts))
    return 1 if counts[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
