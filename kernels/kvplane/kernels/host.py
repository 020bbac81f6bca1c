"""How much of the host this process may use, with the limits of containers included."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

THIS_PROCESS = Path("/proc/self")


def usable_threads(process: Path = THIS_PROCESS) -> int:
    """One a physical core, or OMP_NUM_THREADS, within the affinity mask and the CPU quota."""
    import psutil  # not at the top: the check of the CUDA kernels runs on hosts without it

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    wanted = int(asked) if asked.isdecimal() and int(asked) else psutil.cpu_count(logical=False)
    limits = [wanted, allowed, *map(_cpu_quota, _cgroups("cpu", process))]
    return min(filter(None, limits), default=1)


def free_memory(process: Path = THIS_PROCESS) -> int:
    """Bytes that this process can still take before the host or a cgroup runs out."""
    import psutil

    limits = [psutil.virtual_memory().available, *map(_headroom, _cgroups("memory", process))]
    return max(0, min(limit for limit in limits if limit is not None))


def release_freed_memory() -> None:
    """glibc keeps freed memory that lies between small allocations. Other C libraries lack this."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def _cgroups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's cgroup and its ancestors, in version 1 and version 2."""
    memberships: dict[str, PurePosixPath] = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    for line in _read(process / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind = source.split()[0]
        options = source.split()[-1].split(",")
        if kind not in memberships or (kind == "cgroup" and controller not in options):
            continue
        # A container may see only its own part of the tree.
        own = memberships[kind]
        below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount_point, group) for group in (below, *below.parents))


def _cpu_quota(group: Path) -> int | None:
    quota, _, period = _read(group / "cpu.max").partition(" ")
    if not quota:
        quota = _read(group / "cpu.cfs_quota_us")
        period = _read(group / "cpu.cfs_period_us")
    if not (quota.isdecimal() and period.isdecimal()):
        return None
    # Rounded down, because one throttled thread stalls all the others.
    return max(1, math.floor(int(quota) / int(period)))


def _headroom(group: Path) -> int | None:
    texts = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
    limits = [int(text) for text in texts if text.isdecimal()]
    if not limits:
        return None
    used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
    stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    # Cached files, such as the weights just read, count as used but give way when asked.
    cached = sum(
        int(stat.get(f"total_{name}", stat.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )
    return min(limits) - max(0, used - cached)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
