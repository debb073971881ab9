"""Saving and restoring everything that decides how a run goes on."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from commrl.core.errors import InputError
from commrl.pipelines.config import Config
from commrl.pipelines.files import versions
from commrl.pipelines.run.folder import RunFolder

PLAIN = "uncompiled"


class Checkpoints:
    """`objects` have `state_dict` and `load_state_dict`, and are saved under their names."""

    def __init__(self, folder: RunFolder, config: Config, objects: Mapping[str, Any]) -> None:
        self._folder, self._objects = folder, objects
        self._interval = config.log.checkpoint_seconds
        self._fixed = {"device": config.device, "threads": config.threads} | versions()
        self._fixed |= objects["env"].task.runtime_info()
        self._saved = time.perf_counter()

    @property
    def due(self) -> bool:
        return time.perf_counter() - self._saved >= self._interval

    @property
    def _setup(self) -> dict[str, Any]:
        fusion = self._objects["policy"].fusion
        return self._fixed | {"step": fusion.name if fusion else PLAIN}

    def save(self) -> None:
        state = {name: item.state_dict() for name, item in self._objects.items()}
        self._folder.write_checkpoint(state | {"setup": self._setup})
        self._saved = time.perf_counter()

    def restore(self) -> list[str]:
        """Load the checkpoint. Return the differences in set-up that may change results."""
        state = self._folder.read_checkpoint()
        for name, item in self._objects.items():
            with fitting(name):
                item.load_state_dict(state[name])
        with fitting("setup"):
            then = {"step": PLAIN} | state["setup"]
            changed = [name for name, now in self._setup.items() if then[name] != now]
        return [f"{name} was {then[name]}, now {self._setup[name]}" for name in changed]


@contextmanager
def fitting(name: str, hint: str = "") -> Iterator[None]:
    """Report an error in loading the checkpoint's entry `name` as an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, ValueError, RuntimeError, TypeError, AttributeError) as error:
        raise InputError(
            f"the checkpoint's {name} does not fit these settings and this recipe{hint} "
            f"({' '.join(str(error).split())[:300]})"
        ) from None
