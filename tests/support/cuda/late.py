"""A stream that runs its work as late as it may: only when the host waits, and only so far.

The emulator's device memory is host memory, so nothing marks a tensor as the GPU's. Instead a torch
operation joins the queue if it touches pinned memory, or memory that queued work touches. When any
other operation runs makes no difference.
"""

import weakref
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

POISON = 0x40
"""In each byte: an index far out of range, or a float of about 3."""


def poisoned(tensor):
    """What is not written must not matter."""
    tensor.untyped_storage().fill_(POISON)
    return tensor


def _memory_of(tensors):
    return {tensor.untyped_storage() for tensor in tensors if tensor.numel()}


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Stream:
    """Outside `running_late`, work is done at once."""

    def __init__(self):
        self.waits = 0  # how often the host has waited for work that was not done
        self._late = False
        self._queue = deque()
        self._done = 0
        self._users = Counter()  # of each storage, in the queue
        self._pinned = weakref.WeakSet()

    def __len__(self):
        return len(self._queue)

    @contextmanager
    def running_late(self):
        self._late = True
        try:
            with _HostReads(self), _Operations(self):
                yield
        finally:
            self._late = False
        self.synchronize()

    def pin(self, tensor):
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def put(self, work, tensors):
        memory = _memory_of(tensors)
        self._queue.append((work, memory))
        self._users.update(memory)
        if not self._late:
            self._run_until(self._done + len(self._queue))

    def fence(self):
        return partial(self._wait_until, self._done + len(self._queue))

    def synchronize(self):
        self.fence()()

    def is_busy(self, tensor):
        return any(memory in self._users for memory in _memory_of([tensor]))

    def is_pinned(self, tensor):
        return tensor.untyped_storage() in self._pinned

    def _wait_until(self, count):
        self.waits += self._done < count
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self._run_until(count)

    def _run_until(self, count):
        while self._done < count:
            work, memory = self._queue.popleft()
            self._done += 1
            for storage in memory:
                self._users[storage] -= 1
                if not self._users[storage]:
                    del self._users[storage]
            work()


class _HostReads(TorchFunctionMode):
    """Reading the device's memory waits for the whole queue, unless there is nothing to read.

    Reading pinned memory never waits, and so may see what was there before a copy.
    """

    READS = frozenset({"tolist", "numpy", "__array__", "__repr__", "__format__"})

    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in self.READS:
            return function(*args, **kwargs or {})
        if self._stream.is_busy(args[0]) and not self._stream.is_pinned(args[0]):
            self._stream.synchronize()
        with _disable_current_modes():
            return function(*args, **kwargs or {})


class _Operations(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        stream = self._stream
        kwargs = kwargs or {}
        work = partial(operator, *args, **kwargs)
        inputs = _tensors_in(args, kwargs)
        only_shapes = operator.is_view or torch.Tag.inplace_view in operator.tags
        if only_shapes or not any(stream.is_busy(x) or stream.is_pinned(x) for x in inputs):
            return work()
        if operator._schema.is_mutable and len(operator._schema.returns) == 1:
            stream.put(work, inputs)
            return kwargs.get("out", args[0])
        result = _allocate_result(operator, args, kwargs)
        if result is None:  # The host needs values, if only to know a shape.
            stream.synchronize()
            return work()
        outputs = _tensors_in(result)
        stream.put(lambda: torch._foreach_copy_(outputs, _tensors_in(work())), inputs + outputs)
        return result


def _allocate_result(operator, args, kwargs):
    if torch.Tag.data_dependent_output in operator.tags or operator.namespace != "aten":
        return None
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    try:
        shapes = operator(*args, **kwargs)
    except (NotImplementedError, RuntimeError):
        return None
    return tree_map_only(torch.Tensor, _poisoned_like, shapes) if _tensors_in(shapes) else None


def _poisoned_like(meta):
    return poisoned(torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype))
