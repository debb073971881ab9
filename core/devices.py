"""The machine: its devices, memory and threads."""

import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from commrl.core.errors import InputError

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h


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
        free += [limit - used.rss for limit in _group_limits()]
    return max(0, min(free))


@functools.cache
def _group_limits() -> list[int]:
    """Those of the process's control group and its parents, in version 2 of Linux's interface."""
    root, listing = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    lines = listing.read_text().splitlines() if listing.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    files = [root / group / "memory.max" for group in (own, *own.parents)]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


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
