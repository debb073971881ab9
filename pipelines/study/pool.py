"""What a sweep asks of its workers, wherever they are."""

import logging
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from commrl.core.devices import share_cores
from commrl.core.errors import CommrlError
from commrl.pipelines.stopping import Interrupted
from commrl.pipelines.study.plan import Job

# work(job, folder, device, seconds): take a job to its end, or stop it after that many seconds.
Work = Callable[[Job, Path, str, float | None], None]
MAX_DETAIL = 8000  # fits a pipe's buffer, so a worker can end before its answer is read


class Outcome(NamedTuple):
    kind: Literal["done", "paused", "failed", "died"]
    detail: str = ""


class Pool(Protocol):
    @property
    def size(self) -> int: ...

    def start(self, job: Job, folder: Path) -> None: ...

    def wait(self, seconds: float) -> list[tuple[Job, Outcome]]: ...

    def close(self) -> None: ...


def attempt(
    work: Any,
    job: Job,
    folder: Path,
    home: Path,
    device: str,
    cores: int,
    seconds: float | None = None,
) -> Outcome:
    """Do a job in a worker, where the user's modules are under `home`.

    A slow task may spread over as many processes as the job has `cores`.
    """
    share_cores(cores)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sys.path.insert(0, str(home))
    try:
        work(job, folder, device, seconds)
    except Interrupted:
        return Outcome("paused")
    except (CommrlError, OSError) as error:
        return Outcome("failed", str(error)[:MAX_DETAIL])
    except Exception:
        return Outcome("failed", traceback.format_exc()[-MAX_DETAIL:].strip())
    return Outcome("done")
