"""The frame around a recipe's training loop."""

import math
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from tensordict import TensorDictBase
from torch import nn
from torchrl.checkpoint import StopOnSignal

from commrl.components.liars import LearnedLiar
from commrl.core import keys
from commrl.core.devices import tune_memory_use, using_threads
from commrl.core.errors import CommrlError, DivergedError, InputError, TaskError
from commrl.envs import TaskEnv
from commrl.envs.outside.finding import runs_users_code
from commrl.pipelines.config import Config
from commrl.pipelines.learning.calibration import Calibration
from commrl.pipelines.learning.liar_trainer import LiarTrainer
from commrl.pipelines.learning.scaling import RewardScaler
from commrl.pipelines.policy import Parts
from commrl.pipelines.policy.link import connect
from commrl.pipelines.policy.tuning import fusion_for
from commrl.pipelines.run import seeding
from commrl.pipelines.run.checkpoints import Checkpoints
from commrl.pipelines.run.display import Display
from commrl.pipelines.run.evaluation import evaluate
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.run.history import Clocks, History, clocks
from commrl.pipelines.run.loggers import open_loggers, require_loggers
from commrl.pipelines.run.room import held_values, require_room_to_learn


class Interrupted(KeyboardInterrupt):
    """A signal or a deadline stopped the run, after it was saved."""


class Run:
    """Gives a recipe its env and policy, then counts, evaluates, saves and resumes around its loop.

    Use it as a context manager. Nothing is written until `collections` starts, so bad settings
    leave no folder behind. After `seconds` it saves and stops, as on a signal.
    """

    def __init__(
        self,
        config: Config,
        parts: Callable[[Config, TaskEnv], Parts],
        folder: RunFolder,
        *,
        resume: bool = False,
        recipe: str | None = None,
        quiet: bool = False,
        started: Clocks | None = None,
        seconds: float | None = None,
    ) -> None:
        self._deadline = math.inf if seconds is None else time.perf_counter() + seconds
        self.history = History(config, started or clocks())
        if not resume:
            folder.require_free()
        require_loggers(config)
        self.config, self.folder = config, folder
        self.env = seeding.make_env(config, config.train.envs)
        require_room_to_learn(config, self.env, config.model.width)
        seeding.seed_globally(seeding.derive(config.seed, seeding.TRAINING_POLICY))
        self.policy = connect(parts(config, self.env), config, self.env)
        require_room_to_learn(config, self.env, held_values(self.policy, self.env) // 4)
        self.policy.fusion = fusion_for(self.policy, config, self.env)
        self._resume, self._recipe = resume, recipe
        self._display = Display(config.frames, quiet)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(using_threads(self.config.threads))
        self._stack.callback(self.env.close)
        tune_memory_use()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._stack.close()
        if isinstance(error, TaskError) and self.folder.checkpoint.exists():
            kept = f"The last checkpoint is kept in {self.folder.path}."
            raise TaskError(f"{error}. {kept}") from error.__cause__
        if isinstance(error, DivergedError):
            own = "Check your parts for 0 / 0, as when nothing is delivered. " * bool(self._recipe)
            raise DivergedError(
                f"{error} after {self.history.frames:,} frames. The last good checkpoint is kept "
                f"in {self.folder.path}. {own}A lower --optim.lr or --train.reward-scale may help."
            ) from None

    def log(self, figures: Mapping[str, float]) -> None:
        """Report figures; `metrics.csv` gets their means between evaluations, under `train/`."""
        for name, figure in figures.items():
            self.history.training.add(name, float(figure))

    def collections(self, collector: Any, **stateful: Any) -> Iterator[TensorDictBase]:
        """Yield the collector's episodes until the frame budget is spent.

        Name in `stateful` all else that changes as training goes on. Each is checkpointed, and
        told the share of the schedule that has passed if it, or a submodule, has `set_progress`.
        """
        history, stack = self.history, self._stack
        objects = {"env": self.env, "policy": self.policy, **stateful}
        frozen, liars = self.config.liars.frozen_team, None
        if self.policy.graph.lasting:
            objects["lasting"] = collector.lasting
        if any(isinstance(module, LearnedLiar) for module in self.policy.modules()):
            objects["liars"] = liars = LiarTrainer(self.policy, self.config, self.env)
        if self.config.train.normalise_rewards:
            objects["scaler"] = RewardScaler(self.config.train.gamma)
        scheduled = _scheduled([liars] if frozen else objects.values())
        calibration = Calibration(self.policy)
        objects |= {
            "calibration": calibration,
            "generators": seeding.Generators(),
            "history": history,
        }
        checkpoints = Checkpoints(self.folder, self.config, objects)
        stop = stack.enter_context(StopOnSignal())
        stack.enter_context(self.folder.locked())
        self._open(checkpoints)
        loggers = stack.enter_context(open_loggers(self.config, self.folder.path, history.run_id))
        stack.enter_context(self._display).begin(history.frames)

        batches = iter(collector)
        while not (history.finished or stop.requested):
            for item in scheduled:
                item.set_progress(min(1.0, history.frames / self.config.schedule_frames))
            episodes = next(batches)
            scaled = objects["scaler"](episodes) if "scaler" in objects else episodes
            if liars:
                self.log(liars.step(scaled))
            yield scaled
            if not frozen:
                calibration.update(episodes)
            self._count(episodes, loggers, objects.get("lasting"))
            if time.perf_counter() > self._deadline:
                break
            if checkpoints.due and not history.finished:
                self._save(checkpoints)
        self._save(checkpoints)
        if not history.finished:
            recipe = f" --recipe {shlex.quote(self._recipe)}" if self._recipe else ""
            if runs_users_code(self.config.task):
                recipe += f" --task {self.config.task}"
            raise Interrupted(
                f"saved at {history.frames:,} frames; continue with: "
                f"commrl resume {shlex.quote(str(self.folder.path))}{recipe}"
            )

    def summary(self) -> dict[str, Any]:
        if not self.history.finished:
            raise CommrlError("the recipe's train() returned before run.collections() ended")
        return self.history.summary()

    def _open(self, checkpoints: Checkpoints) -> None:
        config, folder, say = self.config, self.folder, self._display.say
        if not self._resume:
            folder.require_free()  # again, now that no other process can take it
        restored = folder.checkpoint.exists()
        if restored and (changed := checkpoints.restore()):
            say(f"Results may differ from an unbroken run's: {'; '.join(changed)}.")
        if not restored and folder.metrics.exists():
            raise InputError(f"{folder.path} has results but no checkpoint to continue from")
        name = folder.read_config()[1] if self._resume else self._recipe and Path(self._recipe).name
        folder.write_config(config, name)
        if self._recipe:
            folder.keep_recipe(Path(self._recipe))
        if not restored:
            checkpoints.save()
        say(
            f"{config.method} on {config.task} with {config.learner}, seed {config.seed}: frames "
            f"{self.history.frames:,} to {config.frames:,}, in {folder.path}"
        )

    def _count(self, episodes: TensorDictBase, loggers: list[Any], records: Any) -> None:
        history, config = self.history, self.config
        before = history.frames
        history.frames += int(episodes[keys.VALID].sum())
        history.training.add_episodes(episodes)
        self._display.advance(history.frames)
        every = max(1, config.schedule_frames // config.eval.points)
        if history.finished or history.frames // every > before // every:
            count = config.eval.episodes if history.finished else config.eval.curve_episodes
            # The last evaluation must be one that `commrl eval` can repeat.
            records = None if history.finished else records
            scores = evaluate(self.policy, config, count, config.seed, records, self.env)
            row = history.add_row(scores, count)
            self._display.evaluated(row)
            # A summary may say "finished" only once the last checkpoint is on the disk.
            if not history.finished:
                history.publish(self.folder, with_curves=False)
            for logger in loggers:
                logger.log_metrics(row, step=history.frames)

    def _save(self, checkpoints: Checkpoints) -> None:
        if not all(weights.isfinite().all() for weights in self.policy.parameters()):
            raise DivergedError("training diverged: the policy's weights are not finite")
        checkpoints.save()
        self.history.publish(self.folder, with_curves=True)


def _scheduled(objects: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for item in objects:
        found += item.modules() if isinstance(item, nn.Module) else [item]
    return [item for item in dict.fromkeys(found) if hasattr(item, "set_progress")]
