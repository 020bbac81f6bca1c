"""`kvplane fit`"""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kvplane.app.cli import extras
from kvplane.app.settings.model import FitSettings, ModelLocation
from kvplane.common.errors import SettingsError, UserError
from kvplane.common.words import counted
from kvplane.contract.footprint import FULL_ATTENTION
from kvplane.dataplane.drafting.options import blaming_draft_model
from kvplane.dataplane.engine.requests.classify import SHORTEST_REQUEST
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.implementation import TransformersConfig, choose_implementation
from kvplane.dataplane.models.quantisation.flag import with_quantisation
from kvplane.dataplane.models.weights.shard import (
    formats_in_words,
    most_workers,
    split,
    weights_by_format,
)
from kvplane.dataplane.runner.fit import Gpus, without_windows
from kvplane.dataplane.runner.options import (
    DTYPE_BYTES,
    ModelOptions,
    check_speculation,
    of_draft_model,
    with_kv_cache,
)

_LENGTHS = (1024, 4096, 16_384, 65_536)


def run(settings: FitSettings) -> int:
    limits = settings.limits
    config = _config_of(settings.model, settings.options)
    gpus = Gpus(
        options=settings.options,
        memory=settings.memory,
        block_size=limits.block_size,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        max_num_seqs=limits.max_num_seqs,
        draft_model=_draft_model_of(settings),
    )
    config.require_context("--max-model-len", limits.max_model_len)
    config.require_context("--request-tokens", settings.request_tokens)
    _require_room(gpus, config, limits.max_model_len)
    longest = limits.max_model_len or gpus.max_model_len(config)
    usual = [*(tokens for tokens in _LENGTHS if tokens < longest), longest]
    budget = gpus.budget(config)
    report = {
        "parameters": split(config, 1)[0].parameters,
        "formats": weights_by_format(config),
        **asdict(budget),
        "kv_blocks": budget.kv_blocks,
        "state_blocks": gpus.footprint(config).state_blocks,
        "max_model_len": longest,
        "requests": [
            {
                "tokens": tokens,
                "blocks": gpus.blocks_for(config, tokens),
                "fit": gpus.requests(config, tokens),
                "fit_without_windows": gpus.requests(without_windows(config), tokens),
            }
            for tokens in ([settings.request_tokens] if settings.request_tokens else usual)
        ],
    }
    print(json.dumps(report) if settings.json else _in_words(settings, config, report))
    return 0


def _config_of(model: ModelLocation, options: ModelOptions) -> ModelConfig:
    config = with_kv_cache(_read_config(model, options), options)
    check_speculation(config, options)
    return with_quantisation(config, options.quantization)


def _draft_model_of(settings: FitSettings) -> ModelConfig | None:
    speculation = settings.options.speculative_config
    if not (speculation and speculation.model):
        return None
    location = replace(settings.model, name=speculation.model, revision=speculation.revision)
    with blaming_draft_model(speculation.model):
        return _config_of(location, of_draft_model(settings.options))


def _read_config(model: ModelLocation, options: ModelOptions) -> ModelConfig:
    chosen = choose_implementation(_config_folder(model), options)
    if isinstance(chosen, ModelConfig):
        return chosen
    if extras.missing_for_node():
        raise UserError(chosen.refusal("that needs kvplane's `node` extra, which is not installed"))
    return chosen.config()


def _config_folder(model: ModelLocation) -> Path:
    folder = Path(model.name).expanduser()
    if model.name and (folder / "config.json").is_file() and not _may_mean_gguf(folder):
        return folder
    extras.require_node()
    from kvplane.dataplane.models.weights.hub import Hub
    from kvplane.dataplane.models.weights.source import find_config

    return find_config(model.name, model.revision, Hub(model.download_dir, model.hf_token))


def _may_mean_gguf(folder: Path) -> bool:
    """Any other folder is sized without the `node` extra."""
    has_gguf = any(folder.glob("*.gguf")) or any(folder.glob("*/*.gguf"))
    return has_gguf and not any(folder.glob("model.safetensors*"))


def _require_room(gpus: Gpus, config: ModelConfig, max_model_len: int | None) -> None:
    wanted = max_model_len or SHORTEST_REQUEST
    fitted = gpus.max_model_len(config)
    if fitted >= wanted:
        return
    budget = gpus.budget(config)
    utilization = gpus.options.gpu_memory_utilization
    kv_bytes = gpus.blocks_for(config, wanted) * budget.block_bytes
    held = "the KV and state" if gpus.footprint(config).state_blocks else "the KV"
    needed = (budget.bytes_beside_kv + kv_bytes) / utilization
    cures = [f"It needs --memory of about {_size(needed)}"]
    # Fewer workers than this could not hold the weights alone, and each try takes a while.
    fewest = split(config, 1)[0].weight_bytes(DTYPE_BYTES[budget.dtype]) // (gpus.memory or 1)
    first = max(fewest, gpus.options.tensor_parallel_size + 1)
    ours = not isinstance(config, TransformersConfig)
    for workers in range(first, most_workers(config) + 1) if ours else ():
        options = replace(gpus.options, tensor_parallel_size=workers)
        with suppress(SettingsError):  # Not every number of workers can cut quantised weights.
            if replace(gpus, options=options).max_model_len(config) >= wanted:
                cures.append(f"--tensor-parallel-size {workers}")
                break
    for name in ("fp8", "int4") if ours and not config.formats else ():
        with suppress(SettingsError):
            if gpus.max_model_len(with_quantisation(config, name)) >= wanted:
                cures.append(f"--quantization {name}")
                break
    if gpus.max_model_len(config.with_fp8_kv()) >= wanted:
        cures.append("--kv-cache-dtype fp8")
    if config.vision and gpus.max_model_len(config.text_only("")) >= wanted:
        cures.append("--language-model-only")
    if fitted >= SHORTEST_REQUEST:
        cures.append(f"--max-model-len {fitted}")
    encoder = f"the encoder of images {_size(budget.encoder_bytes)}, " * bool(budget.encoder_bytes)
    raise SettingsError(
        f"The model does not fit. Of {_size(gpus.memory)}, {utilization:.0%} may be used, but "
        f"weights take {_size(budget.weight_bytes)}, {encoder}"
        f"activations {_size(budget.activation_bytes)} "
        f"and {held} of {wanted:,} tokens {_size(kv_bytes)}. {', or '.join(cures)}."
    )


def _in_words(settings: FitSettings, config: ModelConfig, report: dict[str, Any]) -> str:
    name = settings.model.name
    workers = settings.options.tensor_parallel_size
    kinds = Counter(place.window for place in config.cache_map.places.values())
    layers = [
        counted(count, "layer")
        + (f" with a window of {window:,}" if window else " of full attention")
        for window, count in sorted(kinds.items())
    ]
    if recurrent := len(config.cache_map.first_lines):
        layers.append(counted(recurrent, "recurrent layer"))
    part = split(config, workers)[0].config
    in_a_block = counted(part.cache_map.groups.layers, "layer")
    blocks = report["kv_blocks"]
    longest = report["max_model_len"]
    lines = [
        f"{name}: {report['parameters']:,} parameters in {report['dtype']}, "
        + " and ".join(layers),
        "",
        f"Memory         {_size(report['usable_bytes'])}, which is "
        f"{settings.options.gpu_memory_utilization:.0%} of {_size(settings.memory)}"
        + (f", on each of {workers} GPUs" if workers > 1 else ""),
        f"Weights        {_size(report['weight_bytes'])}"
        + (f": {formats_in_words(config)}" if config.formats else ""),
        f"Activations    {_size(report['activation_bytes'])}, estimated",
        *_encoder(config, report),
        f"KV pool        {_size(blocks * report['block_bytes'])}, in {blocks:,} blocks of "
        f"{settings.limits.block_size} tokens and {in_a_block}",
        f"KV per token   {_size(report['kv_bytes_per_token'])} in {report['kv_cache_dtype']}"
        + (_behind_windows(part, report) if any(kinds) else ""),
        *_state(report),
        f"max_model_len  {longest:,}"
        + (f", of the model's {config.longest_context:,}" * (longest < config.longest_context)),
        "",
        f"{'Tokens':>9}{'Blocks':>9}{'Requests':>10}" + "  Without windows" * any(kinds),
    ]
    for row in report["requests"]:
        unaware = f"{row['fit_without_windows']:>17,}" if any(kinds) else ""
        lines.append(f"{row['tokens']:>9,}{row['blocks']:>9,}{row['fit']:>10,}{unaware}")
    if (speculation := settings.options.speculative_config) and speculation.model:
        lines.append(f"\nThe weights, activations and KV include those of {speculation.model}.")
    if isinstance(config, TransformersConfig):
        lines.append("\nIt runs through transformers, if it passes the trial at start-up.")
        if config.why_shorter:
            lines.append(f"Its context is cut to {config.longest_context:,}, {config.why_shorter}.")
    if any(row["fit"] > settings.limits.max_num_seqs for row in report["requests"]):
        lines.append(
            f"\n--max-num-seqs lets no more than {settings.limits.max_num_seqs:,} run at once."
        )
    return "\n".join(lines)


def _behind_windows(config: ModelConfig, report: dict[str, Any]) -> str:
    """Layers may differ in their heads, and some have no KV of their own."""
    widths = Counter[int]()
    for attention, place in zip(config.attentions, config.cache_map.places.values(), strict=True):
        if not attention.borrows:
            widths[place.window] += attention.widest_kv
    behind = report["kv_bytes_per_token"] * widths[FULL_ATTENTION] / widths.total()
    return f", and {_size(behind)} behind the window"


def _encoder(config: ModelConfig, report: dict[str, Any]) -> list[str]:
    if config.vision is None:
        return []
    return [
        f"Images         {_size(report['encoder_bytes'])}, estimated: a tower of about "
        f"{config.vision.parameters / 1e6:,.0f} million parameters, its activations and its cache"
    ]


def _state(report: dict[str, Any]) -> list[str]:
    blocks = report["state_blocks"]
    size = _size(blocks * report["block_bytes"])
    return [f"State          {size} for each request, in {blocks:,} blocks"] if blocks else []


def _size(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"
