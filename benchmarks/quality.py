"""What quantisation costs: the mean KL divergence of a model's next-token odds from float32's.

    python benchmarks/quality.py book.txt --gguf model-Q4_0.gguf --llama-perplexity PATH

docs/quantisation.md has the method and the results.
"""

import argparse
import hashlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tables import table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvplane.app.cli.main import parse
from kvplane.app.processes.preparing import fetch
from kvplane.app.processes.workers import load_model
from kvplane.dataplane.runner.interface import Batch
from kvplane.kernels.cpu.compiler import cache_folder
from kvplane.kernels.host import usable_threads

CONTEXT = 512
SCORED = slice(CONTEXT // 2, CONTEXT - 1)
"""The positions of a passage whose logits llama-perplexity saves."""

DEPTH = 16
"""llama-perplexity raises each logit to within this of the best. So all sides are treated alike."""

BLOCK_SIZE = 16
RESAMPLES = 10_000
FLAGS = (
    "--dtype bfloat16",
    "--kv-cache-dtype fp8",
    "--quantization int8",
    "--quantization fp8",
    "--quantization int4",
)

Logits = Iterable[Tensor]
"""Those of the scored positions, passage by passage."""


def passages_of(text: Path, model: str, count: int) -> Tensor:
    """Cut as llama-perplexity cuts: from the start, each with the model's BOS if it takes one."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text.read_text(), truncation=True, max_length=count * CONTEXT).input_ids
    if len(tokens) < count * CONTEXT:
        raise SystemExit(f"{text} has {len(tokens)} tokens, too few for {count} --passages.")
    passages = torch.tensor(tokens).view(count, CONTEXT)
    if tokens[0] == tokenizer.bos_token_id:
        passages[:, 0] = tokens[0]
    return passages


def transformers_logits(model: str, passages: Tensor) -> Iterator[Tensor]:
    exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    for passage in passages:
        yield exact(passage[None], logits_to_keep=torch.arange(CONTEXT)[SCORED]).logits[0]


def kvplane_logits(arguments: list[str], passages: Tensor, step_tokens: int) -> Iterator[Tensor]:
    """`arguments` are those of `kvplane serve`. A back end is named, so that none falls back."""
    model = parse(["serve", "--kernels", "cpu", *arguments]).model
    runner = load_model(fetch(model).folder, model.options, BLOCK_SIZE)
    print(f"{shlex.join(arguments)}: {runner.description}", flush=True)
    blocks = range(CONTEXT // BLOCK_SIZE * len(runner.footprint.windows))
    runner.allocate(len(blocks))

    def step(tokens: list[int], start: int) -> Tensor:
        batch = Batch(
            token_ids=tokens,
            starts=[start],
            lengths=[len(tokens)],
            block_tables=[list(blocks)],
            scored=list(range(len(tokens))) if start else [0],
        )
        return runner.logits(batch).to("cpu", copy=True)

    for passage in passages[:, : SCORED.stop].tolist():
        step(passage[: SCORED.start], 0)
        starts = range(SCORED.start, SCORED.stop, step_tokens)
        yield torch.cat([step(passage[start : start + step_tokens], start) for start in starts])


def llama_cpp_logits(program: Path, gguf: Path, text: Path, passages: Tensor) -> Iterator[Tensor]:
    with tempfile.TemporaryDirectory(prefix="kvplane-") as folder:
        saved = Path(folder, "logits")
        command = [program, "--model", gguf, "--file", text, "--save-all-logits", saved]
        command += ["--ctx-size", CONTEXT, "--batch-size", CONTEXT, "--chunks", len(passages)]
        command += ["--threads", usable_threads(), "--no-escape"]
        result = subprocess.run(map(str, command), capture_output=True, text=True, check=False)
        if result.returncode:
            raise SystemExit(f"{program} failed:\n{result.stderr[-2000:]}")
        yield from _saved_logits(saved, passages)


def _saved_logits(path: Path, passages: Tensor) -> Iterator[Tensor]:
    header = np.dtype([("magic", "S8"), ("context", "i4"), ("vocabulary", "i4"), ("count", "i4")])
    with path.open("rb") as file:
        vocabulary = int(np.fromfile(file, header, 1)["vocabulary"][0])
        tokens = np.fromfile(file, "i4", passages.numel()).reshape(passages.shape)
        if not np.array_equal(tokens[:, 1:], passages[:, 1:]):
            raise SystemExit("llama.cpp tokenises the text otherwise. Is the file of this --model?")
        codes = "codes", "u2", vocabulary + vocabulary % 2
        row = np.dtype([("step", "f4"), ("lowest", "f4"), codes])
        for _ in passages:
            rows = np.fromfile(file, row, SCORED.stop - SCORED.start)
            yield torch.from_numpy(rows["codes"][:, :vocabulary] * rows["step"][:, None])


def divergences(exact: Logits, logits: Logits) -> Tensor:
    """Each passage's mean, in nats."""

    def log_odds(rows: Tensor) -> Tensor:
        return (rows - rows.amax(1, keepdim=True)).clamp(min=-DEPTH).double().log_softmax(1)

    pairs = zip(map(log_odds, exact), map(log_odds, logits), strict=True)
    return torch.stack([(p.exp() * (p - q)).sum(1).mean() for p, q in pairs])


def with_interval(figure: Tensor, over: Tensor | None = None, digits: int = 5) -> str:
    """A mean or a ratio of means, with its 95% interval from resampling whole passages."""
    over = torch.ones_like(figure) if over is None else over
    count = len(figure)
    picks = torch.randint(count, (RESAMPLES, count), generator=torch.Generator().manual_seed(0))
    low, high = np.quantile(figure[picks].sum(1) / over[picks].sum(1), [0.025, 0.975])
    return f"{figure.sum() / over.sum():.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def kept(compute: Callable[[], Tensor], *depends_on: object) -> Tensor:
    """What does not change with kvplane is computed once."""
    path = cache_folder() / f"quality-{hashlib.sha256(repr(depends_on).encode()).hexdigest()[:24]}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path, mmap=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a plain text, such as a public-domain book")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the original checkpoint")
    add("--passages", type=int, default=16, help=f"how many, of {CONTEXT} tokens each")
    add("--gguf", type=Path, nargs="+", default=[], help="files of the same model")
    add("--llama-perplexity", type=Path, help="llama.cpp's program, to run the same files")
    add(
        "--flags",
        nargs="*",
        default=FLAGS,
        help="flags of `serve` to run --model with, in quotes for each row (default: several)",
    )
    add("--step-tokens", type=int, default=CONTEXT, help="of a scored step; 1 scores decodes")
    args = parser.parse_args()

    passages = passages_of(args.text, args.model, args.passages)
    case = args.model, passages.tolist()
    exact = kept(lambda: torch.stack([*transformers_logits(args.model, passages)]), case)

    def ours(*arguments: str) -> Tensor:
        return divergences(exact, kvplane_logits(list(arguments), passages, args.step_tokens))

    def theirs(gguf: Path) -> Tensor:
        return divergences(
            exact, llama_cpp_logits(args.llama_perplexity, gguf, args.text, passages)
        )

    rows = []

    def note(*row: str) -> None:
        rows.append(list(row))
        print(*row, flush=True)

    for gguf in args.gguf:
        own = ours(str(gguf))
        beside = ["", ""]
        if args.llama_perplexity:
            files = [(f.resolve(), f.stat().st_mtime) for f in (gguf, args.llama_perplexity)]
            peer = kept(partial(theirs, gguf), case, files)
            beside = [with_interval(peer), with_interval(own, peer, digits=2)]
        note(f"`{gguf.name}`", with_interval(own), *beside)
    for flags in args.flags:
        note(f"`{flags}`", with_interval(ours(args.model, *shlex.split(flags))), "", "")
    print(f"\nMean KL divergence from float32 over {exact.shape[:2].numel():,} tokens, in nats\n")
    print(table(["Weights", "kvplane", "llama.cpp", "Ratio"], rows))


if __name__ == "__main__":
    main()
