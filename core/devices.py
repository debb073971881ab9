"""The machine: its devices, memory and threads."""

import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import psutil
import torch

from commrl.core.errors import InputError

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
_GROUPS, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_shares = [sys.maxsize]
HOSTS = {"cpu"}


def on_host(device: torch.device) -> bool:
    """Whether reading a value is free. Elsewhere it waits for the device, so shapes stay fixed."""
    return device.type in HOSTS


def same_draws(device: torch.device) -> AbstractContextManager[None]:
    """Put torch's generators back afterwards."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def find_device(name: str | torch.device) -> torch.device:
    """The named device with its index, or an error that says what this machine has."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    kind = accelerator.type if accelerator else None
    present = [f"{kind}:{index}" for index in range(torch.accelerator.device_count())]
    device = torch.device(device.type, device.index or 0)
    if str(device) not in present:
        found = ", ".join(["cpu", *present])
        raise InputError(f"device {str(name)!r} is not available; this machine has: {found}")
    return device


def require_room(setting: str, count: int, bytes_each: int, device: torch.device) -> None:
    """Refuse `count` items that cannot fit in the device's memory, naming a count that would."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    if count * bytes_each > free:
        raise InputError(
            f"{setting} = {count} needs about {count * bytes_each / 1e9:,.1f} GB, but {device} has "
            f"{free / 1e9:,.1f} GB free; at most {free // bytes_each} would fit"
        )


def free_memory() -> int:
    """In bytes, within any limit on this process or on its container or batch job."""
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    if sys.platform == "linux":
        used, most = process.memory_info(), process.rlimit(psutil.RLIMIT_AS)[0]
        free += [most - used.vms] * (most != psutil.RLIM_INFINITY)
        limits = _group_values("memory", "memory.max", "memory.limit_in_bytes")
        free += [int(limit) - used.rss for (limit,) in limits if limit.isdigit()]
    return max(0, min(free))


def usable_cores() -> int:
    """Within any quota on this container or batch job, and any share that a sweep has set."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _group_values("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min(cores or 1, *limits, _shares[-1]))


def share_cores(count: int) -> None:
    """This process is one of several, and may keep only this many cores busy."""
    _shares.append(count)


@functools.cache
def _group_values(controller: str, file: str, *version_1: str) -> list[list[str]]:
    """The words in a limit's files, for the process's control group and each of its parents."""
    found = []
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        # A container sees its own group as the root, whatever path it is listed under.
        for group in (own, *own.parents):
            names = version_1 if controllers else [file]
            files = [_HIERARCHY / (controllers and controller) / group / name for name in names]
            if all(file.exists() for file in files):
                found.append([word for file in files for word in file.read_text().split()])
    return found


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Results depend on torch's thread count, so a run sets it rather than inherit it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def tune_memory_use() -> None:
    """Suit the process to training, whose tensors are short-lived and ever change in size."""
    # By default glibc hands each update's memory back to the system, only to fault it in again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_MXFAST, 0)  # its bins of small blocks would be emptied again for every tensor
