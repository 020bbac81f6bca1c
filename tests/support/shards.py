"""A model's logits from any number of workers, which here are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.layers import forward_pass
from kvplane.dataplane.models.quantisation.flag import with_quantisation
from kvplane.dataplane.models.weights.checkpoint import as_stored, open_checkpoint
from kvplane.dataplane.models.weights.dummy import dummy_weights
from kvplane.dataplane.models.weights.shard import footprint_of, split
from kvplane.kernels.layout import Layout

TOKENS = [*range(0, 320, 11), 319]


def logits_on(workers, folder, kernels, quantization=None, load_format="auto"):
    config = with_quantisation(as_stored(read_config(folder), folder), quantization)
    shards = split(config, workers)
    meeting = threading.Barrier(workers)
    posted = {}

    def load(shard):
        def all_reduce(tensor):
            posted[shard.worker] = tensor.clone()
            meeting.wait(60)
            tensor.copy_(sum(posted.values()))
            meeting.wait(60)

        with open_checkpoint(folder, shard, torch.float32) as read:
            if load_format == "dummy":
                read = dummy_weights(shard, torch.float32, kernels.device)
            return kernels.prepare(forward_pass(shard.config, read, kernels, all_reduce))

    def step(shard, program):
        length = len(TOKENS)
        footprint = footprint_of(shards, length, torch.float32.itemsize)
        blocks = range(len(footprint.windows) + footprint.state_blocks)
        table, state = blocks[: len(footprint.windows)], blocks[len(footprint.windows) :]
        cache = torch.zeros(shard.config.cache_map.shape(len(blocks), length))
        states = [state] if state else []
        layout = Layout.of(
            TOKENS, [0], [length], [table], range(length), length, footprint.windows, states
        )
        return program(layout, cache)

    with ThreadPoolExecutor(workers) as threads:
        return torch.cat(list(threads.map(step, shards, list(map(load, shards)))), dim=1)
