"""TensorBoard and W&B, through TorchRL's loggers."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from commrl.core.errors import CommrlError
from commrl.core.extras import require
from commrl.pipelines.config import Config


def require_loggers(config: Config) -> None:
    wanted = {"tensorboard": config.log.tensorboard, "wandb": config.log.wandb != "off"}
    for package, on in wanted.items():
        if on and find_spec(package) is None:  # importing waits until W&B's reports are off
            require(package, extra=package)


@contextmanager
def open_loggers(config: Config, folder: Path, run_id: str) -> Iterator[list[Any]]:
    """The loggers that the settings ask for. A resumed run keeps its `run_id`."""
    loggers = []
    with ExitStack() as stack:
        if config.log.tensorboard:
            from torchrl.record.loggers import TensorboardLogger

            loggers.append(TensorboardLogger("tensorboard", log_dir=str(folder)))
            stack.callback(loggers[-1].experiment.close)
        if config.log.wandb != "off":
            loggers.append(_wandb_logger(config, folder, run_id))
            stack.callback(loggers[-1].experiment.finish)
        yield loggers


def _wandb_logger(config: Config, folder: Path, run_id: str) -> Any:
    if config.log.wandb == "offline":
        # Offline, W&B would still send its own error reports.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb
    from torchrl.record.loggers import WandbLogger

    try:
        # TorchRL's `offline` would set W&B's mode for the whole process.
        return WandbLogger(
            folder.resolve().name,
            save_dir=str(folder),
            id=run_id,
            project=config.log.project,
            log_env_packages=False,
            mode=config.log.wandb,
            config=asdict(config),
        )
    except wandb.Error as error:
        raise CommrlError(f"W&B could not start: {error}") from None
