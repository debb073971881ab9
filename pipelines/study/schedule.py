"""Keeping a pool busy until a study's runs are done."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from commrl.core.errors import InputError
from commrl.pipelines.files import read_json
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.stopping import Interrupted, StopRequest
from commrl.pipelines.study.folder import StudyFolder
from commrl.pipelines.study.plan import Job
from commrl.pipelines.study.pool import Pool

MAX_DEATHS = 3  # a run whose worker dies this often, with no progress between, has failed


def run_all(pool: Pool, jobs: Sequence[Job], folder: StudyFolder, quiet: bool) -> dict[str, str]:
    """Run `jobs` on the pool. Return the error of each run that failed, by its folder."""
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("runs"), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    progress, began = bar.add_task("", total=len(jobs)), time.perf_counter()
    waiting, running, ended = deque(jobs), 0, 0
    deaths: Counter[str] = Counter()
    failures, reached = {}, dict[str, int]()
    console.print(f"{len(jobs)} runs to do, in {folder.path}", soft_wrap=True)
    with StopRequest() as stop, bar:
        while (waiting or running) and not stop.requested:
            for _ in range(min(len(waiting), pool.size - running)):
                job, running = waiting.popleft(), running + 1
                folder.error_file(job.folder).unlink(missing_ok=True)
                pool.start(job, folder.path / job.folder)
            for job, outcome in pool.wait(0.25):
                running -= 1
                if outcome.kind == "died":
                    frames = _frames_saved(RunFolder(folder.path / job.folder))
                    if frames > reached.get(job.folder, 0):
                        reached[job.folder], deaths[job.folder] = frames, 0
                    # The signal that stops a whole job is no fault of the run's.
                    if not stop.requested:
                        deaths[job.folder] += 1
                if outcome.kind in ("paused", "died") and deaths[job.folder] < MAX_DEATHS:
                    waiting.appendleft(job)
                    continue
                if outcome.kind == "done":
                    summary = read_json(folder.path / job.folder / "summary.json")
                    result = f"return {summary['return']:.3f}"
                else:
                    failures[job.folder] = outcome.detail
                    (path := folder.error_file(job.folder)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    path.write_text(outcome.detail + "\n", encoding="utf-8")
                    result = f"FAILED: {outcome.detail.rpartition(chr(10))[2]}"
                ended += 1
                left = round((time.perf_counter() - began) * (len(jobs) / ended - 1))
                bar.advance(progress)
                status = f"{ended}/{len(jobs)}  {timedelta(seconds=left)} left"
                console.print(f"{status}  {job}: {result}", soft_wrap=True)
    if waiting or running:
        raise Interrupted("run the same command again to continue")
    return failures


def _frames_saved(run: RunFolder) -> int:
    try:
        return run.read_checkpoint(["history"])["history"]["frames"]
    except InputError:
        return 0
