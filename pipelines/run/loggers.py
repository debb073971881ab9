"""TensorBoard and W&B, through TorchRL's loggers."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from commrl.core.errors import CommrlError
from commrl.core.extras import require
from commrl.core.settings import as_record
from commrl.pipelines.config import Config
from commrl.pipelines.run.folder import as_numbers


class Loggers:
    """The loggers that the settings ask for. `group` joins runs that differ only in seed."""

    def __init__(self, config: Config, group: str | None) -> None:
        self._config, self._group = config, group
        self._tensorboard, self._mode = config.log.tensorboard, config.log.wandb
        self._project = None if self._mode == "off" else config.log.project
        self._open: list[Any] = []
        for package, on in {"tensorboard": self._tensorboard, "wandb": self._project}.items():
            if on and find_spec(package) is None:  # importing waits until W&B's reports are off
                require(package, extra=package)

    @contextmanager
    def opened(self, folder: Path, run_id: str) -> Iterator[None]:
        """Open the loggers. A resumed run keeps its `run_id`, and so continues in W&B."""
        with ExitStack() as stack:
            if self._tensorboard:
                from torchrl.record.loggers import TensorboardLogger

                self._open.append(TensorboardLogger("tensorboard", log_dir=str(folder)))
                stack.callback(self._open[-1].experiment.close)
            if self._mode != "off":
                self._open.append(self._wandb(folder, run_id))
                stack.callback(self._open[-1].experiment.finish)
            yield

    def log(self, row: Mapping[str, Any]) -> None:
        known = {name: value for name, value in as_numbers(row).items() if value is not None}
        for logger in self._open:
            logger.log_metrics(known, step=row["frames"])

    def _wandb(self, folder: Path, run_id: str) -> Any:
        if self._mode == "offline":
            # Offline, W&B would still send its own error reports.
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb
        from torchrl.record.loggers import WandbLogger

        config, group = self._config, self._group
        try:
            # TorchRL's `offline` would set W&B's mode for the whole process.
            return WandbLogger(
                f"{group}, seed {config.seed}" if group else folder.resolve().name,
                save_dir=str(folder),
                id=run_id,
                project=self._project,
                group=group and group[:128],  # W&B's limit
                log_env_packages=False,
                mode=self._mode,
                config=as_record(config),
            )
        except wandb.Error as error:
            raise CommrlError(f"W&B could not start: {error}") from None
