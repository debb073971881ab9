"""The machine: its devices, memory and threads."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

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
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = psutil.virtual_memory().available
    if count * bytes_each > free:
        raise InputError(
            f"{setting} = {count} needs about {count * bytes_each / 1e9:,.1f} GB, but {device} has "
            f"{free / 1e9:,.1f} GB free; at most {free // bytes_each} would fit"
        )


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
