"""Which model to load and how to run it, and the commands that only examine one."""

from dataclasses import replace

from kvplane.app.settings.engine import BatchLimits
from kvplane.app.settings.flags import argument, flag, group, settings, switch
from kvplane.app.settings.images import image_options
from kvplane.app.settings.kinds import (
    COUNT,
    JSON_OBJECT,
    SECONDS,
    SIZE,
    SWITCH,
    Kind,
    one_of,
    text,
    whole_number,
)
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.models.quantisation.flag import QUANTISATIONS
from kvplane.dataplane.runner.options import DTYPE_ALIASES, DTYPE_BYTES, FP8_NAMES, ModelOptions

_FRACTION = Kind(
    "FRACTION", float, "a number above 0 and up to 1, such as 0.9", lambda it: 0 < it <= 1
)
SPECULATION = Kind(
    JSON_OBJECT.metavar,
    lambda text: SpeculativeConfig.of(JSON_OBJECT.read(text)),
    """a JSON object, such as '{"method": "ngram"}'""",
)
# vLLM's other ways to the same weights.
_OTHER_READERS = "hf", "mistral", "fastsafetensors", "instanttensor", "runai_streamer"
_DEVICE = flag(text("DEVICE"), "cpu, cuda or cuda:N (default: a GPU if there is one)")

# The options that decide how much memory a model takes.
_SIZING = {
    "model_impl": flag(
        one_of("auto", "kvplane", "transformers", "vllm"),
        "kvplane (or vllm) runs its own families, transformers that library's model, which is "
        "slower (default: the first that has the architecture)",
    ),
    "hf_overrides": flag(JSON_OBJECT, "replace fields of config.json"),
    "dtype": flag(
        one_of("auto", *DTYPE_BYTES, *DTYPE_ALIASES),
        "of weights and KV (default: the checkpoint's)",
    ),
    "quantization": flag(
        replace(one_of(*QUANTISATIONS), metavar="METHOD"),
        "int8, int4 or fp8 quantises a 16-bit checkpoint as it loads; one that is quantised "
        "needs no flag, but its own method may be named",
        aliases=("-q",),
    ),
    "kv_cache_dtype": flag(
        one_of("auto", *FP8_NAMES, *DTYPE_BYTES),
        "fp8 holds twice the tokens of 16 bits (default: --dtype, or fp8 if the checkpoint asks)",
    ),
    "tensor_parallel_size": flag(
        whole_number(1, 64),
        "split the model over this many GPUs, or CPU processes",
        aliases=("-tp",),
    ),
    "gpu_memory_utilization": flag(
        _FRACTION, "of a GPU's memory, for weights, activations and KV together"
    ),
    "max_num_encoder_input_tokens": flag(
        COUNT,
        "image tokens that one step may encode (default: the largest image's, "
        "but at least 2048 on a GPU and at most 2048 on a CPU)",
    ),
    "encoder_cache_size": flag(
        COUNT,
        "image tokens whose embeddings are kept (default: 16384, "
        "or twice a step's if that is more)",
    ),
    "speculative_config": flag(
        SPECULATION,
        'draft tokens ahead where that pays, by {"method": "ngram"} or with {"model": '
        '"A_SMALL_MODEL"}; "num_speculative_tokens" is a ceiling. The output stays the same',
        aliases=("-sc",),
    ),
    "images": image_options(),
}


def model_name(*aliases: str) -> str:
    return argument(text("MODEL"), "a Hugging Face name, a folder, or a .gguf file", *aliases)


@settings
class ModelLocation:
    name: str = model_name()
    revision: str | None = flag(text("REVISION"), "a branch, tag or commit on the hub")
    download_dir: str | None = flag(
        text("DIR"), "where to keep downloads (default: the hub's cache)"
    )
    hf_token: str | None = flag(
        replace(text("TOKEN"), nargs="?"), "for gated models (default: HF_TOKEN)"
    )


@settings
class ModelFiles(ModelLocation):
    tokenizer: str | None = flag(
        text("TOKENIZER"),
        "a Hugging Face name, a folder, or a .gguf file (default: the model's own)",
    )
    tokenizer_revision: str | None = flag(
        text("REVISION"), "a branch, tag or commit of --tokenizer"
    )


@settings
class ModelSettings(ModelFiles):
    options: ModelOptions = group(
        ModelOptions,
        **_SIZING,
        load_format=flag(
            one_of("auto", "safetensors", "gguf", "dummy", *_OTHER_READERS),
            "dummy makes random weights, to time a model from its config; gguf prefers a GGUF "
            "file to safetensors; the others are all auto",
        ),
        device=_DEVICE,
        kernels=flag(
            one_of("auto", "cpu", "cuda", "reference"),
            "naming a back end makes its failure fatal (default: the fastest that works)",
        ),
        enforce_eager=flag(SWITCH, "use no CUDA graphs"),
        kv_cache_memory_bytes=flag(
            SIZE, "the KV pool of each worker, such as 20GiB (default: sized from free memory)"
        ),
        distributed_timeout_seconds=flag(
            SECONDS, "how long a worker may be silent before the node gives up"
        ),
    )


@settings
class _FittedModel(ModelLocation):
    name: str = model_name("--model")


@settings
class FitSettings:
    model: ModelLocation = group(_FittedModel, "model")
    options: ModelOptions = group(ModelOptions, "model", **_SIZING)
    limits: BatchLimits = group(BatchLimits, "limits")
    memory: int = flag(SIZE, "of each GPU, such as 80GiB", required=True)
    request_tokens: int | None = flag(
        COUNT, "prompt plus output of a request (default: several lengths)"
    )
    json: bool = switch("print one JSON object")


@settings
class DoctorSettings:
    options: ModelOptions = group(ModelOptions, device=_DEVICE)
