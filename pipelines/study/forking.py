"""How local workers start. It imports nothing heavy, so it can be called before torch loads."""

import multiprocessing
from typing import Any


def worker_context(module: str) -> Any:
    """Where the system allows, workers are copies of one process, which imports `module` now."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([module, "matplotlib.figure"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")
