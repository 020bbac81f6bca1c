"""A model's logits from any number of workers, which here are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.layers import TensorParallel, forward_pass, heads_of
from kvplane.dataplane.models.quantisation.flag import with_quantisation
from kvplane.dataplane.models.weights.checkpoint import as_stored, open_checkpoint
from kvplane.dataplane.models.weights.shard import split
from kvplane.kernels.layout import Layout

TOKENS = [*range(0, 320, 11), 319]


def logits_on(workers, folder, kernels, quantization=None):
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

        parallel = TensorParallel(shard.worker == 0, shard.vocabulary.start, all_reduce)
        with open_checkpoint(folder, shard, torch.float32) as read:
            return kernels.prepare(forward_pass(shard.config, read, kernels, parallel))

    def step(shard, program):
        groups, length = shard.config.groups, len(TOKENS)
        table = range(len(groups.windows))
        cache = torch.zeros(heads_of(shard.config).cache_shape(groups.layers, len(table), length))
        layout = Layout.of(TOKENS, [0], [length], [table], range(length), length, groups.windows)
        return program(layout, cache)

    with ThreadPoolExecutor(workers) as threads:
        return torch.cat(list(threads.map(step, shards, list(map(load, shards)))), dim=1)
