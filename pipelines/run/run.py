"""What surrounds a recipe's training loop: counting, evaluating, saving and resuming."""

import math
import shlex
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import nn

from commrl.components.liars import LearnedLiar
from commrl.core import keys
from commrl.core.devices import tune_memory_use, using_threads
from commrl.core.errors import CommrlError, DivergedError, InputError, TaskError
from commrl.core.reading import Reads, UnreadError, unrecorded
from commrl.envs.outside.finding import runs_users_code
from commrl.pipelines.config import Config
from commrl.pipelines.files import unless_held_open
from commrl.pipelines.learning.calibration import Calibration
from commrl.pipelines.learning.central import adapt_to_states
from commrl.pipelines.learning.collector import EpisodeCollector
from commrl.pipelines.learning.curiosity import EarlyCuriosity
from commrl.pipelines.learning.liar_trainer import LiarTrainer
from commrl.pipelines.learning.scaling import RewardScaler
from commrl.pipelines.learning.sizing import window_for
from commrl.pipelines.learning.updater import PendingFigures, Updater
from commrl.pipelines.policy.link import connect
from commrl.pipelines.run import seeding, settling, starting
from commrl.pipelines.run.checkpoints import Checkpoints
from commrl.pipelines.run.display import Display
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.run.history import Clocks, History, clocks
from commrl.pipelines.run.loggers import Loggers
from commrl.pipelines.run.metrics import returns
from commrl.pipelines.run.restoring import Builder, restore, unread_in_evaluation
from commrl.pipelines.run.room import held_values, require_room_to_learn
from commrl.pipelines.run.scoring import Scoring
from commrl.pipelines.speed.deciding import captures, fusion_for
from commrl.pipelines.stopping import Interrupted, StopRequest


class Run:
    """A training run, as a recipe's `train(run)` sees it.

    It builds the env and the policy. Around the loop over `collections`, it counts frames,
    evaluates, saves and resumes. Use it as a context manager; `api.train` does. Bad settings leave
    no folder behind.

    Args:
        config: The run's settings.
        parts: The method's `parts(config, env)`.
        folder: Where the run is stored.
        resume: Continue the run in `folder`, which otherwise must be new or empty.
        recipe: The name of the user's recipe file, if there is one.
        given: Names of settings that are refused if nothing has read them by the first update.
        group: The W&B group of a study's runs that differ only in seed.
        quiet: Show no progress.
        started: The wall and CPU clocks at which its time starts to count; by default, now.
        seconds: Save and stop after this long, as on a signal.

    Attributes:
        config: The run's settings.
        env: The batch of training environments.
        policy: The team's policy, with its link.
    """

    def __init__(
        self,
        config: Config,
        parts: Builder,
        folder: RunFolder,
        *,
        resume: bool = False,
        recipe: str | None = None,
        given: Collection[str] = (),
        group: str | None = None,
        quiet: bool = False,
        started: Clocks | None = None,
        seconds: float | None = None,
    ) -> None:
        self._deadline = math.inf if seconds is None else time.perf_counter() + seconds
        self.history = History(config, started or clocks())
        if not resume:
            folder.require_free()
        self.config, self.folder, self.reads = config, folder, Reads(config, given)
        with self.reads:
            self._loggers = Loggers(config, group)
            self.env = seeding.make_env(config)
            self.env.window = window_for(config, self.env.task)
            require_room_to_learn(config, self.env, config.model.width)
            seeding.seed_globally(seeding.derive(config.seed, seeding.TRAINING_POLICY))
            self.policy = connect(parts(config, self.env), config, self.env)
            self.reads.keep_only(self.policy)
            require_room_to_learn(config, self.env, held_values(self.policy, self.env) // 4)
            if config.init is not None and not folder.checkpoint.exists():
                restore(self.policy, config, self.env, RunFolder(config.init), parts, True, True)
            self.policy.fusion = fusion_for(self.policy, config, self.env)
            self.policy.captures = captures(config, self.env)
            self.policy.train(not config.liars.frozen_team)
            self._scoring = Scoring(self.policy, config, self.env, parts, self.history)
        self._resume, self._recipe, self._existed = resume, recipe, folder.path.exists()
        self._display = Display(quiet)
        self._stack, self._started_it = ExitStack(), False
        self._logged: list[Mapping[str, float]] = []

    def __enter__(self) -> Self:
        self._stack.enter_context(self.reads)
        self._stack.enter_context(using_threads(self.config.threads))
        self._stack.callback(self.env.close)
        # Otherwise a convolution's gradient on a GPU could differ between two runs of one seed.
        cudnn = torch.backends.cudnn
        self._stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cudnn.deterministic = True
        tune_memory_use()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._stack.close()
        # A refusal before anything was learned must not take up the folder.
        if self._started_it and isinstance(
            error, UnreadError if self.history.frames else InputError
        ):
            self.folder.clear(keep_empty=self._existed)
        if isinstance(error, TaskError) and self.folder.checkpoint.exists():
            kept = f"The last checkpoint is kept in {self.folder.path}."
            raise TaskError(f"{error}. {kept}") from error.__cause__
        if isinstance(error, DivergedError):
            hint = "Check your parts for 0 / 0, as when nothing is delivered. "
            own = hint if self._recipe else ""
            raise DivergedError(
                f"{error} after {self.history.frames:,} frames. The last good checkpoint is kept "
                f"in {self.folder.path}. {own}A lower --optim.lr or --train.reward-scale may help."
            ) from None

    def log(self, figures: Mapping[str, float]) -> None:
        """Report figures; `metrics.csv` gets their means between evaluations, under `train/`."""
        # Reading waits for a GPU, so that is left until all of the iteration's work is queued.
        pending = isinstance(figures, PendingFigures)
        self._logged.append(figures if pending else {k: float(x) for k, x in figures.items()})

    def collections(self, collector: Any, **stateful: Any) -> Iterator[TensorDictBase]:
        """Yield the collector's batches, `[B, T + 1]`, until the frame budget is spent.

        With `train.normalise_rewards`, their rewards are scaled. `train.curiosity` may add a bonus.

        Args:
            collector: An `EpisodeCollector` on `run.env` and `run.policy`.
            **stateful: All else that changes in training, such as the loss, the updater and a
                buffer. Each is checkpointed through `state_dict` and `load_state_dict`. If it or
                a submodule has `set_progress`, that gets the share of the schedule that has passed.

        Raises:
            Interrupted: If a signal or the deadline stopped the run, once it has been saved.
        """
        history, stack = self.history, self._stack
        objects = self._objects(collector, stateful)
        checkpoints = Checkpoints(self.folder, self.config, objects)
        stop = stack.enter_context(StopRequest())
        stack.enter_context(self.folder.locked())
        self._open(checkpoints)
        stack.enter_context(self._loggers.opened(self.folder.path, history.run_id))
        stack.enter_context(self._display).begin(history.frames)
        batches = iter(collector)
        while not (history.finished or stop.requested):
            before = {name: objects[name].state_dict() for name in ("env", "generators")}
            frames = history.frames
            try:
                yield from self._iteration(batches, objects)
                if self._can_check_reads(frames) and (unread := self.reads.unread):
                    raise UnreadError(unread, self._title)
                if self._scoring.is_due(frames, history.frames):
                    self._evaluate(objects.get("lasting"))
            except TaskError:
                # The signal that stops a whole job may end a simulator's processes first.
                if not stop.requested or history.finished:
                    raise
                for name, state in before.items() if history.frames == frames else ():
                    objects[name].load_state_dict(state)
            if time.perf_counter() > self._deadline:
                break
            if checkpoints.due and not history.finished:
                with unless_held_open():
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
        """The finished run's last evaluation and the time that it took, as in `summary.json`."""
        if not self.history.finished:
            raise CommrlError("the recipe's train() returned before run.collections() ended")
        return self.history.summary()

    @property
    def scripted(self) -> bool:
        """Whether the policy has nothing to learn."""
        return next(self.policy.parameters(), None) is None

    @property
    def _may_grow(self) -> bool:
        """Whether the budget follows the return. That shows no progress if rivals learn too."""
        config = self.config
        fixed = self.scripted or self.policy.teams > 1 or config.liars.learn or config.init
        return not fixed and config.max_frames is not None

    @property
    def _title(self) -> str:
        config = self.config
        method = Path(self._recipe).name if self._recipe else config.method
        return f"{method} on {config.task}" + ("" if self.scripted else f" with {config.learner}")

    def _objects(self, collector: Any, stateful: Mapping[str, Any]) -> dict[str, Any]:
        """All that a checkpoint holds."""
        objects = {"env": self.env, "policy": self.policy, **stateful}
        if self.env.window and isinstance(collector, EpisodeCollector):
            objects["episodes"] = collector.episodes
        if self.policy.graph.lasting:
            objects["lasting"] = collector.lasting
        if any(isinstance(module, LearnedLiar) for module in self.policy.modules()):
            objects["liars"] = LiarTrainer(self.policy, self.config, self.env)
        if self.config.train.normalise_rewards:
            objects["scaler"] = RewardScaler(self.config.train.gamma)
        if self.config.init is not None and not self.folder.checkpoint.exists():
            starting.take_critics(objects, RunFolder(self.config.init))
        frozen = self.config.liars.frozen_team
        # A team that starts trained may earn the same in every episode because it is right.
        if not (frozen or self.scripted or self.config.init) and self.config.train.curiosity:
            objects["curiosity"] = EarlyCuriosity(self.env.task, self.config.train.curiosity)
        self._scheduled = _scheduled([objects.get("liars")] if frozen else objects.values())
        self._first_weights = self._weights() if self.reads.unread else None
        return objects | {
            "calibration": Calibration(self.policy),
            "generators": seeding.Generators(),
            "history": self.history,
        }

    def _iteration(self, batches: Any, objects: Mapping[str, Any]) -> Iterator[TensorDictBase]:
        """Collect, let the recipe learn, and count."""
        history, liars, fusion = self.history, self.config.liars, self.policy.fusion
        progress, lr_scale = history.budget.progress(history.frames)
        for item in self._scheduled:
            if isinstance(item, Updater):
                item.lr_scale = lr_scale
            item.set_progress(progress)
        # The first iteration is never compiled, so that bad settings or code fail at once.
        if first := not history.frames:
            self.policy.fusion = None
        try:
            episodes = next(batches)
            self.env.task.check_rewards(
                episodes[keys.after(keys.REWARD)], episodes[keys.VALID][..., 0]
            )
            scaled = episodes
            for name in ("curiosity", "scaler"):
                scaled = objects[name](scaled) if name in objects else scaled
            if first and "curiosity" in objects and not objects["curiosity"].rewarded:
                self._display.say("No reward yet, so novelty earns a bonus (train.curiosity)")
            adapt_to_states(self._scheduled, episodes)
            if "liars" in objects:
                self.log(objects["liars"].step(scaled))
            yield scaled
        finally:
            if first:
                self.policy.fusion = fusion
        for figures in self._logged:
            for name, figure in figures.items():
                history.training.add(name, figure)
        self._logged.clear()
        if not liars.frozen_team:
            objects["calibration"].update(episodes)
            if "lasting" in objects and not liars.count:
                settling.fit_defences(self.policy, objects["lasting"])
        history.settled = {} if liars.frozen_team else None
        history.frames += int(episodes[keys.VALID].sum())
        if self.scripted:  # it would score the same after any number of frames
            history.frames = max(history.frames, self.config.frames)
        if self._may_grow:
            earned = returns(episodes)
            history.budget.observe(history.frames, earned.mean().item() if len(earned) else None)
        history.training.add_episodes(episodes)
        if not self.scripted:
            self._display.advance(history.frames, history.budget.frames)

    def _can_check_reads(self, frames_before: int) -> bool:
        """True once, at the first update or evaluation: by then each setting must be read."""
        if self._first_weights is None:
            return False
        due = self._scoring.is_due(frames_before, self.history.frames)
        if not due and torch.equal(self._first_weights, self._weights()):
            return False
        self._first_weights = None
        unread_in_evaluation(self.reads, self.policy, self.config, self.env)
        return True

    def _weights(self) -> torch.Tensor:
        weights = [torch.zeros(0, device=self.env.device), *self.policy.parameters()]
        return nn.utils.parameters_to_vector(weights).detach()

    @unrecorded()
    def _open(self, checkpoints: Checkpoints) -> None:
        config, folder, history, say = self.config, self.folder, self.history, self._display.say
        if not self._resume:
            folder.require_free()  # again, now that no other process can take it
            self._started_it = True
        restored = folder.checkpoint.exists()
        if restored and (changed := checkpoints.restore()):
            say(f"Results may differ from an unbroken run's: {'; '.join(changed)}.")
        if not restored and folder.metrics.exists():
            raise InputError(f"{folder.path} has results but no checkpoint to continue from")
        stored, name = config, self._recipe and Path(self._recipe).name
        if self._resume:
            stored, name = folder.read_config()
        if extended := restored and (stored.frames, stored.max_frames) != (
            config.frames,
            config.max_frames,
        ):
            checkpoints.save()  # the largest file first, so that a full disk changes nothing
        folder.write_config(config, name, history.summary() if extended and history.rows else None)
        if self._recipe and Path(self._recipe).is_file():
            folder.keep_recipe(Path(self._recipe))
        if not restored:
            checkpoints.save()
        for line in self.env.task.summary_lines():
            say(line)
        if self.env.window:
            say(f"Collecting in windows of {self.env.window:,} steps")
        more = f" or, while it improves, {config.max_frames:,}" if self._may_grow else ""
        work = f"frames {history.frames:,} to {history.budget.frames:,}{more}"
        if self.scripted:
            work = "scoring a team that has nothing to learn"
        say(f"{self._title}, seed {config.seed}: {work}, in {folder.path}")

    def _evaluate(self, records: Any) -> None:
        row = self._scoring.add_row(records)
        self._display.evaluated(row)
        # A summary may say "finished" only once the last checkpoint is on the disk.
        if not self.history.finished:
            self.history.publish(self.folder, with_curves=False)
        self._loggers.log(row)

    def _save(self, checkpoints: Checkpoints) -> None:
        if not self._weights().isfinite().all():
            raise DivergedError("training diverged: the policy's weights are not finite")
        checkpoints.save()
        self.history.publish(self.folder, with_curves=True)


def _scheduled(objects: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for item in objects:
        found += item.modules() if isinstance(item, nn.Module) else [item]
    return [item for item in dict.fromkeys(found) if hasattr(item, "set_progress")]
