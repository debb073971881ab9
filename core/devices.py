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
    """Whether `device` is the CPU, where reading a tensor's value costs nothing.

    On an accelerator a read waits for the device, so callers avoid value-dependent shapes there.
    """
    return device.type in HOSTS


def same_draws(device: torch.device) -> AbstractContextManager[None]:
    """A context that restores torch's random generators, for the CPU and `device`, on exit."""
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
    """Raise `InputError` unless `count` items of `bytes_each` fit in the device's free memory.

    The message names `setting`, and the largest count that would fit.
    """
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    if count * bytes_each > free:
        raise InputError(
            f"{setting} = {count} needs about {count * bytes_each / 1e9:,.1f} GB, but {device} has "
            f"{free / 1e9:,.1f} GB free; at most {free // bytes_each} would fit"
        )


def free_memory() -> int:
    """The free bytes, within any limit on this process or on its container or batch job."""
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    if sys.platform == "linux":
        used, most = process.memory_info(), process.rlimit(psutil.RLIMIT_AS)[0]
        if most != psutil.RLIM_INFINITY:
            free.append(most - used.vms)
        limits = _group_values("memory", "memory.max", "memory.limit_in_bytes")
        free += [int(limit) - used.rss for (limit,) in limits if limit.isdigit()]
    return max(0, min(free))


def usable_cores() -> int:
    """The cores to use, within a container's or batch job's quota and any `share_cores` limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _group_values("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min(cores or 1, *limits, _shares[-1]))


def share_cores(count: int) -> None:
    """Limit `usable_cores` to `count`, because this process runs beside others."""
    _shares.append(count)


@functools.cache
def _group_values(controller: str, file: str, *version_1: str) -> list[list[str]]:
    """Read a limit's files, for the process's control group and each of its parents.

    `file` is the limit's name under cgroup v2, and `version_1` are its names under v1.
    """
    found = []
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        # A container sees its own group as the root, whatever path it is listed under.
        for group in (own, *own.parents):
            if controllers:
                files = [_HIERARCHY / controller / group / name for name in version_1]
            else:
                files = [_HIERARCHY / group / file]
            if all(file.exists() for file in files):
                found.append([word for file in files for word in file.read_text().split()])
    return found


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Set torch's thread count inside the context. Runs do so because results depend on it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def tune_memory_use() -> None:
    """Tune glibc's allocator for training, which makes many short-lived tensors of varying size."""
    # By default glibc hands each update's memory back to the system, only to fault it in again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
        # Turn off the fast bins, which each large allocation would otherwise consolidate.
        mallopt(_M_MXFAST, 0)
