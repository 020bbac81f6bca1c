"""Times the CUDA back end at Llama-3-8B's shape. `make gpu-check` runs this; see docs/gpu.md.

A chunk is a request's (start, length) in a step.
"""

import argparse
import functools
import statistics
import time
from array import array
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.cuda.device import Gpu
from kvplane.kernels.cuda.experts import ROUTER_KERNELS
from kvplane.kernels.cuda.products import Products, has_fp8_products
from kvplane.kernels.cuda.recurrence import RECURRENT_KERNELS
from kvplane.kernels.cuda.stacks import EXPERT_KERNELS
from kvplane.kernels.operations import Buffer, Heads, Project, Routing
from kvplane.kernels.random_weights import random_matrix
from support.cuda.emulator import Emulator
from support.cuda.mixtures import VOCABULARY, Mixture, on_cuda
from support.cuda.steps import (
    GRANITE_4,
    LLAMA_3_8B,
    QWEN_3_5,
    Pool,
    attention_alone,
    blocks_of_state,
    recurrence_alone,
)
from support.formats import FORMATS

DTYPE = torch.bfloat16
ATTENTION = ("decode_attention", "merge_pieces", "prefill_attention")
TINY = replace(LLAMA_3_8B, heads=Heads(2, 1, 128), hidden=64, inner=64, vocabulary=320, layers=1)

SAMPLING_DEFAULTS = (
    ("Llama 3", 128_256, {"temperature": 0.6, "top_p": 0.9}),
    ("Qwen3", 151_936, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
    (
        "Qwen2.5",
        152_064,
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    ),
)
"""Each model's vocabulary, and its generation_config.json."""

LOGIT_SPREAD = 3

TIMED_FORMATS = ("FP8 by row", "FP8 by block", "W4A16", "AWQ", "NVFP4", "Q8_0", "Q4_K", "Q6_K")
TIMED_ROWS = (1, 16, 17, 64, 256, 257, 4096)
"""Also on both sides of where a product changes its way."""

QWEN3_30B = Mixture(experts=128, routing=Routing(8), hidden=2048, inner=768)
GPT_OSS_20B = Mixture(experts=32, routing=Routing(4), hidden=2880, inner=2880, biases=True)
TIMED_MIXTURES = (
    ("Qwen3-30B-A3B in 16 bits", QWEN3_30B),
    ("Qwen3-30B-A3B in FP8 by block", replace(QWEN3_30B, format=FORMATS["FP8 by block"])),
    ("Qwen3-30B-A3B in W4A16", replace(QWEN3_30B, format=FORMATS["W4A16"])),
    ("gpt-oss-20b in MXFP4", replace(GPT_OSS_20B, format=FORMATS["MXFP4"])),
)
MIXTURE_TOKENS = (1, 16, 256, 4096)
ROUTERS = 16
"""They take turns, or the few experts of a small step would stay in the GPU's cache."""

TIMED_RECURRENCES = (("Qwen3.5's delta net", QWEN_3_5), ("Granite 4's Mamba-2", GRANITE_4))
GEMMA_4_FULL_HEADS = Heads(32, 4, 512)


class Tap:
    """A device that notes the launches of some kernels that pass through it."""

    def __init__(self, device, kernels=ATTENTION):
        self._device = device
        self._kernels = kernels
        self.noted = []

    def __getattr__(self, name):
        return getattr(self._device, name)

    def launch(self, launch, grid):
        if launch.kernel in self._kernels:
            self.noted.append((launch, grid))
        self._device.launch(launch, grid)

    def repeat(self):
        with self._device.stream():
            for launch, grid in self.noted:
                self._device.launch(launch, grid)


class Bench:
    """In a rehearsal, every size is divided by `shrink`, and the times mean nothing."""

    def __init__(self, device, model, shrink=1):
        self.device = device
        self.model = model
        self._shrink = shrink
        self._heads = model.heads
        self._variant = variant_for(DTYPE)

    def decode(self):
        for case in (64, 4096), (256, 1024), (16, 16384), (8, 4096), (1, 32768):
            rows, context = map(self._scaled, case)
            chunks = decodes(rows, context)
            rate = self._kv_bytes(chunks) / self._attention_seconds(chunks)
            fp8_rate = self._kv_bytes(chunks) / self._attention_seconds(chunks, fp8_kv=True)
            target = verdict(rate >= 0.9 * self.bandwidth, "90%") if case == (64, 4096) else ""
            yield (
                f"Decode attention, batch {rows}, context {context}: {rate / 1e12:.2f} TB/s, "
                f"{rate / self.bandwidth:.1%} of a copy's {self.bandwidth / 1e12:.2f}{target}; "
                f"{fp8_rate / rate:.2f} times as fast with FP8 KV"
            )

    def prefill(self):
        for case in 4096, 1024, 16384:
            tokens = self._scaled(case)
            work = self._attention_flops([(0, tokens)]) / 1e12
            rate = work / self._attention_seconds([(0, tokens)])
            fp8_rate = work / self._attention_seconds([(0, tokens)], fp8_kv=True)
            default = work / self._sdpa_seconds(tokens)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                flash = work / self._sdpa_seconds(tokens)
            target = verdict(rate >= 300, "300 TFLOP/s") if case == 4096 else ""
            yield (
                f"Paged prefill, {tokens} tokens: {rate:.0f} TFLOP/s; torch's SDPA without paging "
                f"{default:.0f}, and {flash:.0f} with its FlashAttention{target}; "
                f"{fp8_rate:.0f} with FP8 KV"
            )

    def extend(self):
        for case in (4, 32768), (8, 32768), (9, 32768), (32, 32768), (32, 131072), (256, 32768):
            tokens = max(2, self._scaled(case[0]))  # one would be a decode
            context = self._scaled(case[1])
            chunks = [(context, tokens)]
            taken = self.model.layers * self._attention_seconds(chunks)
            floor = self.model.layers * self._attention_floor(chunks)
            yield (
                f"Attention of all layers, {tokens} tokens on a context of {context}: "
                f"{taken * 1e3:.2f} ms, {taken / floor:.2f} times the roofline's {floor * 1e3:.2f}"
            )

    def products(self):
        plain = self._products_seconds(None)
        times = ", ".join(f"{seconds * 1e6:.0f}" for seconds in plain)
        yield f"A layer's products in 16 bits, at {TIMED_ROWS} rows: {times} microseconds"
        for name in TIMED_FORMATS[: self._scaled(len(TIMED_FORMATS))]:
            has_fp8 = has_fp8_products(self.device, DTYPE, [FORMATS[name]])
            for fp8 in sorted({False, has_fp8}):
                taken = self._products_seconds(FORMATS[name], fp8)
                speeds = [theirs / ours for theirs, ours in zip(plain, taken, strict=True)]
                way = ", with FP8 products" if fp8 else ""
                target = verdict(speeds[0] >= 2.5, "2.5 times at 1 row") if name == "W4A16" else ""
                yield f"{name}{way}: {', '.join(f'{s:.2f}' for s in speeds)} times as fast{target}"

    def experts(self):
        counts = sorted(set(map(self._scaled, MIXTURE_TOKENS)))
        for name, mixture in TIMED_MIXTURES[: self._scaled(len(TIMED_MIXTURES))]:
            if self._shrink > 1:
                mixture = Mixture()
            for count, taken in zip(counts, self._mixture_seconds(mixture, counts), strict=True):
                floor = self._mixture_floor(mixture, count)
                yield (
                    f"A layer's experts, {name}, {count} tokens: {taken * 1e6:.0f} microseconds, "
                    f"{taken / floor:.2f} times the roofline's {floor * 1e6:.0f}"
                )

    def mixers(self):
        for name, shape in TIMED_RECURRENCES[: self._scaled(len(TIMED_RECURRENCES))]:
            key_heads = self._scaled(shape.key_heads)
            shape = replace(shape, key_heads=key_heads, value_heads=self._scaled(shape.value_heads))
            for rows in sorted(set(map(self._scaled, (1, 64, 256)))):
                taken = self._recurrence_seconds(shape, decodes(rows, 2))
                rate = rows * 2 * shape.lines * shape.value_size * 4 / taken
                yield (
                    f"A layer of {name}, {rows} decodes: {taken * 1e6:.0f} microseconds, with the "
                    f"state read and written at {rate / self.bandwidth:.1%} of a copy's bandwidth"
                )
            tokens = self._scaled(4096)
            taken = self._recurrence_seconds(shape, [(0, tokens)])
            yield f"A layer of {name}, a prompt of {tokens}: {taken / tokens * 1e9:.0f} ns a token"
        heads = self._heads if self._shrink > 1 else GEMMA_4_FULL_HEADS
        wide = Bench(self.device, replace(self.model, heads=heads), self._shrink)
        batch = decodes(self._scaled(64), self._scaled(4096))
        prompt = [(0, self._scaled(4096))]
        rate = wide._kv_bytes(batch) / wide._attention_seconds(batch)
        flops = wide._attention_flops(prompt) / wide._attention_seconds(prompt)
        yield (
            f"Attention with heads of {heads.size}: {rate / self.bandwidth:.1%} of a copy's "
            f"bandwidth in decode, and {flops / 1e12:.0f} TFLOP/s in prefill"
        )

    def step(self):
        floor = self._parameters * DTYPE.itemsize / self.bandwidth
        for case in (1, 1024, "graph"), (1, 4096, "graph"), (1, 1024, "eager"), (64, 1024, "graph"):
            rows, context = map(self._scaled, case[:2])
            mode = case[2]
            taken = self._step_seconds(decodes(rows, context), mode)
            target = (
                verdict(taken <= 1.3 * floor, "1.3 times") if case == (1, 1024, "graph") else ""
            )
            yield (
                f"Decode step, batch {rows}, context {context}, {mode}: {taken * 1e3:.2f} ms, "
                f"{taken / floor:.2f} times the {floor * 1e3:.2f} ms that reading the weights "
                f"takes{target}"
            )

    def mixed(self):
        context = self._scaled(1024)
        for rows, tokens, mode in (
            (16, 64, "graph"),
            (16, 64, "eager"),
            (64, 448, "graph"),
            (64, 448, "eager"),
            (64, 1984, "eager"),
        ):
            rows = self._scaled(rows)
            tokens = max(2, self._scaled(tokens))
            chunks = [*decodes(rows, context), (0, tokens)]
            taken = self._step_seconds(chunks, mode)
            floor = self.roofline_seconds(chunks)
            yield (
                f"Mixed step, batch {rows}, context {context}, and a prompt of {tokens}, {mode}: "
                f"{taken * 1e3:.2f} ms, {taken / floor:.2f} times the roofline's {floor * 1e3:.2f}"
            )

    def sampler(self):
        # These import msgspec, which the other parts do without.
        from kvplane.dataplane.protocol.sampling import SamplingParams
        from kvplane.dataplane.runner.interface import Batch, SamplerState
        from kvplane.dataplane.sampling.sampler import Sampler

        rows = self._scaled(256)
        tokens = array("i", range(self._scaled(1024)))
        for name, full_vocabulary, settings in SAMPLING_DEFAULTS:
            vocabulary = self._scaled(full_vocabulary)
            batch = Batch()
            for row in range(rows):
                how = SamplingParams(seed=row, **settings)
                batch.add([tokens[-1]], len(tokens) - 1, [0], how)
                if "repetition_penalty" in settings:
                    batch.states[row] = SamplerState(
                        sampling=how,
                        tokens=tokens,
                        prompt_tokens=len(tokens),
                        stop_token_ids=frozenset(),
                    )
            sampler = Sampler(CudaKernels(self.device, self._variant), vocabulary)
            sampler.reserve(rows)
            logits = LOGIT_SPREAD * torch.randn(rows, vocabulary, device=self.device.where)
            draw = functools.partial(sampler.draw, logits, batch)
            assert len(draw().wait().tokens) == rows
            queued = self._seconds(draw)
            alone = self._seconds(lambda draw=draw: draw().wait())
            yield (
                f"Sampling, {rows} rows of {vocabulary} with the defaults of {name}: "
                f"{queued * 1e3:.2f} ms back to back, and {alone * 1e3:.2f} ms from the call to "
                f"the tokens on the host{verdict(alone <= 0.6e-3, '0.6 ms')}"
            )

    @functools.cached_property
    def bandwidth(self):
        """Of a copy within the device, counting the bytes read and the bytes written."""
        source = self._noise(2**30 // self._shrink**2)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._seconds(lambda: target.copy_(source))

    @functools.cached_property
    def arithmetic(self):
        """The FLOP/s of a large matrix product."""
        size = self._scaled(8192)
        left = self._noise(size, size)
        right = self._noise(size, size)
        return 2 * size**3 / self._seconds(lambda: left @ right.T)

    def roofline_seconds(self, chunks):
        """Of a step in which every row samples. Products and attention each have a bound."""
        tokens = sum(length for _, length in chunks)
        head = self.model.vocabulary * self.model.hidden
        flops = 2 * (tokens * (self._parameters - head) + len(chunks) * head)
        products = max(self._parameters * DTYPE.itemsize / self.bandwidth, flops / self.arithmetic)
        return products + self.model.layers * self._attention_floor(chunks)

    @property
    def _parameters(self):
        """Those that a step reads, so not the embeddings."""
        model = self.model
        attention = 2 * (self._heads.query + self._heads.kv) * self._heads.size
        return model.hidden * (model.layers * (attention + 3 * model.inner) + model.vocabulary)

    def _attention_floor(self, chunks):
        reading = self._kv_bytes(chunks) / self.bandwidth
        return max(reading, self._attention_flops(chunks) / self.arithmetic)

    def _kv_bytes(self, chunks):
        return sum(map(sum, chunks)) * 2 * self._heads.kv * self._heads.size * DTYPE.itemsize

    def _attention_flops(self, chunks):
        """Causal work only."""
        pairs = sum(length * start + length * (length + 1) // 2 for start, length in chunks)
        return 4 * pairs * self._heads.query * self._heads.size

    def _attention_seconds(self, chunks, fp8_kv=False):
        """Of one layer."""
        tap = Tap(self.device)
        pool = Pool([sum(chunk) for chunk in chunks])
        kernels = CudaKernels(tap, self._variant, graphs=False)
        shape = self._heads.cache_shape(1, pool.blocks, pool.block_size)
        cache = self._noise(*shape).to(torch.float8_e4m3fn if fp8_kv else DTYPE)
        program = kernels.prepare(attention_alone(kernels, DTYPE, self._heads))
        assert program(pool.layout(chunks), cache).isfinite().all()
        return self._seconds(self.device.capture(tap.repeat))

    def _recurrence_seconds(self, shape, chunks):
        """Of one layer."""
        tap = Tap(self.device, RECURRENT_KERNELS)
        kernels = CudaKernels(tap, self._variant, graphs=False)
        blocks = blocks_of_state(shape, self._heads, DTYPE)
        pool = Pool([sum(chunk) for chunk in chunks], state_blocks=blocks)
        cache = self._noise(*self._heads.cache_shape(1, pool.blocks, pool.block_size))
        program = kernels.prepare(recurrence_alone(kernels, DTYPE, shape))
        assert program(pool.layout(chunks), cache).isfinite().all()
        return self._seconds(self.device.capture(tap.repeat))

    def _mixture_seconds(self, mixture, counts):
        """Of one layer with its router, for each count of tokens."""

        def layers(parts):
            embed, _, experts = mixture(parts)
            yield embed
            for _ in range(routers):
                yield replace(parts.project(embed.out, mixture.experts), out=experts.logits)
                yield experts

        routers = self._scaled(ROUTERS)
        tap = Tap(self.device, ROUTER_KERNELS | EXPERT_KERNELS)
        run = on_cuda(tap, lambda parts: list(layers(parts)), DTYPE, graphs=False)
        for count in counts:
            tap.noted.clear()
            assert run([index % VOCABULARY for index in range(count)]).isfinite().all()
            yield self._seconds(self.device.capture(tap.repeat), runs=2) / routers

    def _mixture_floor(self, mixture, tokens):
        """If each token chooses its experts at random."""
        share = mixture.routing.chosen / mixture.experts
        in_use = mixture.experts * (1 - (1 - share) ** tokens)
        weights = 3 * mixture.hidden * mixture.inner
        expert_bytes = weights * DTYPE.itemsize
        if mixture.format:
            expert_bytes = mixture.format.nbytes(3 * mixture.inner, mixture.hidden)
        flops = 2 * tokens * mixture.routing.chosen * weights
        return max(in_use * expert_bytes / self.bandwidth, flops / self.arithmetic)

    def _products_seconds(self, format, fp8=False):
        """Of one layer, for each of TIMED_ROWS. Even at 4 bits it does not fit a GPU's cache."""
        hidden = self.model.hidden
        attended = self._heads.query * self._heads.size
        qkv = attended + 2 * self._heads.kv * self._heads.size
        inner = self.model.inner
        shapes = (qkv, hidden), (hidden, attended), (2 * inner, hidden), (hidden, inner)
        kernels = CudaKernels(self.device, self._variant)
        generator = torch.Generator(self.device.where).manual_seed(0)
        matrices = [kernels.pack(random_matrix(s, format, DTYPE, generator)) for s in shapes]
        operations = [Project(Buffer(m.inputs), m, Buffer(m.outputs)) for m in matrices]
        products = Products(self.device, operations, fp8)
        sizes = list(map(self._scaled, TIMED_ROWS))
        calls = [
            products.of(m, self._noise(sizes[-1], m.inputs), self._noise(sizes[-1], m.outputs))
            for m in matrices
        ]

        def multiply(rows):
            with self.device.stream():
                for call in calls:
                    call(rows)

        return [self._seconds(self.device.capture(functools.partial(multiply, n))) for n in sizes]

    def _sdpa_seconds(self, tokens):
        counts = self._heads.query, self._heads.kv, self._heads.kv
        qkv = [self._noise(1, count, tokens, self._heads.size) for count in counts]
        return self._seconds(
            lambda: scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        )

    @functools.cached_property
    def _operations(self):
        return self.model.operations(CudaKernels(self.device, self._variant), DTYPE)

    def _step_seconds(self, chunks, mode):
        """From block tables in lists to the chosen tokens in a list, as the engine sees it."""
        kernels = CudaKernels(self.device, self._variant, graphs=mode == "graph")
        program = kernels.prepare(self._operations)
        pool = Pool([sum(chunk) for chunk in chunks])
        shape = self._heads.cache_shape(self.model.layers, pool.blocks, pool.block_size)
        cache = self._noise(*shape)
        tokens = [index % 256 for index in range(sum(length for _, length in chunks))]

        def step():
            program(pool.layout(chunks, tokens), cache).argmax(dim=1).tolist()

        return self._seconds(step, runs=4)

    def _seconds(self, run, runs=20):
        """The median of nine rounds, after a round that warms up."""
        rounds = 10
        if self._shrink > 1:
            rounds = 2
            runs = 1
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            for _ in range(runs):
                run()
            wait = self.device.fence()
            wait()
            times.append((time.perf_counter() - began) / runs)
        return statistics.median(times[1:])

    def _noise(self, *shape):
        return torch.randn(shape, dtype=DTYPE, device=self.device.where)

    def _scaled(self, size):
        return max(1, size // self._shrink)


def decodes(rows, context):
    return [(context - 1, 1)] * rows


def verdict(met, target):
    return f" (target on an H100, {target}: {'met' if met else 'MISSED'})"


def open_bench(rehearse):
    if rehearse:
        return Bench(Emulator(), TINY, shrink=128)
    return Bench(Gpu(torch.device("cuda")), LLAMA_3_8B)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = (
        "decode",
        "prefill",
        "extend",
        "products",
        "experts",
        "mixers",
        "step",
        "mixed",
        "sampler",
    )
    parser.add_argument("what", choices=parts)
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes on the emulator")
    args = parser.parse_args()
    for line in getattr(open_bench(args.rehearse), args.what)():
        print(line, flush=True)


if __name__ == "__main__":
    main()
