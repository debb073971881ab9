"""The search for one method's settings on one task: what it may change, and what it has seen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from commrl.core.errors import InputError, unknown_name
from commrl.core.extras import require
from commrl.core.settings import Settings, as_record, flatten, override, setting
from commrl.envs.tasks.base import Task
from commrl.pipelines.config import Config, names
from commrl.pipelines.learning.sizing import envs_for

STARTUP_TRIALS = 3  # this many finish before any is pruned, and are sampled at random


@dataclass(frozen=True, kw_only=True)
class Tuning(Settings):
    trials: int = setting(16, "settings tried for each method on each task", 1, 10_000)
    seed: int = setting(
        2**31, "the first of the trials' seeds; each has its own", 0, 2**32 - 10_001
    )


def read_tuning(table: Any) -> tuple[Tuning, dict[str, Any]]:
    """A study's `[tune]` table: its options, and its `space`."""
    if not isinstance(table, Mapping) or not isinstance(table.get("space", {}), Mapping):
        raise InputError("tune and tune.space must be tables")
    options = {name: value for name, value in table.items() if name != "space"}
    return override(Tuning(), options), flatten(table.get("space", {}))


def usual_space(config: Config, task: Task) -> dict[str, Any]:
    """Ranges around the defaults, of the few settings that matter on most tasks."""

    def around(value: float, down: float, up: float) -> dict[str, Any]:
        return {"low": value / down, "high": value * up, "log": True}

    envs, horizon = envs_for(config, task), max(1 - config.train.gamma, 0.003)
    space: dict[str, Any] = {
        "optim.lr": around(config.optim.lr or 1e-3, 5, 3),
        "train.envs": sorted({max(1, envs // 4), max(1, envs // 2), envs, 2 * envs}),
        "train.gamma": {"low": max(0.0, 1 - 4 * horizon), "high": 1 - horizon / 4},
        "train.td_lambda": {"low": 0.3, "high": 0.97},
    }
    if config.value_based:
        lag = config.q.target_every
        target = {"low": max(1, lag // 4), "high": 4 * lag, "log": True}
        return space | {"q.epsilon_share": {"low": 0.05, "high": 0.7}, "q.target_every": target}
    entropy = "gaussian_entropy" if task.continuous else "entropy"
    space[f"pg.{entropy}"] = around(getattr(config.pg, entropy) or 0.003, 10, 10)
    if config.learner in names.PPO_LEARNERS.values():
        space["ppo.epochs"] = [1, 2, 4]
    return space


class Search:
    """Optuna's TPE sampler and median pruner. The same results lead to the same next trials."""

    def __init__(self, space: Mapping[str, Any], config: Config, seed: int) -> None:
        self._optuna = optuna = require("optuna", extra="tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = {name: self._range(name, given, config) for name, given in space.items()}
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=STARTUP_TRIALS),
        )

    def _range(self, name: str, given: Any, config: Config) -> Any:
        """From a list of choices, or a table with `low`, `high` and perhaps `log`."""
        kinds = self._optuna.distributions
        if isinstance(given, list) and given:
            values, found = given, kinds.CategoricalDistribution(given)
        elif isinstance(given, Mapping) and {"low", "high"} <= given.keys():
            for key in given.keys() - (known := {"low", "high", "log"}):
                raise unknown_name(f"key in the range of {name}", key, known)
            values, now = [given["low"], given["high"]], flatten(as_record(config)).get(name)
            whole = type(now) is not float and all(type(value) is int for value in values)
            try:
                found = (kinds.IntDistribution if whole else kinds.FloatDistribution)(**given)
            except (ValueError, TypeError) as error:
                raise InputError(f"the range of {name} in [tune.space]: {error}") from None
        else:
            raise InputError(f"tune.space.{name} must be a list, or {{ low = 1, high = 2 }}")
        for value in values:
            override(config, {name: value})
        return found

    def ask(self) -> Any:
        """The next trial, whose `params` are settings."""
        return self._study.ask(self._space)

    def should_prune(self, trial: Any, early: float) -> bool:
        trial.report(early, 0)
        return trial.should_prune()

    def tell(self, trial: Any, state: str, score: float = math.nan) -> None:
        value = score if state == "complete" else None
        self._study.tell(trial, value, self._optuna.trial.TrialState[state.upper()])
