"""A run's own evaluations: the points of its curves, and the last, which `commrl eval` repeats."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from commrl.core.reading import unrecorded
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.learning.playing import Lasting
from commrl.pipelines.policy import Policy
from commrl.pipelines.run import settling
from commrl.pipelines.run.evaluation import evaluate
from commrl.pipelines.run.findings import findings
from commrl.pipelines.run.gating import fit_gates
from commrl.pipelines.run.history import History
from commrl.pipelines.run.restoring import Builder, fit_defences_to_health


class Scoring:
    """Adds rows to `history`, and leaves the policy as training had it."""

    def __init__(
        self, policy: Policy, config: Config, env: TaskEnv, parts: Builder, history: History
    ) -> None:
        self._policy, self._config, self._env = policy, config, env
        self._parts, self._history = parts, history
        self._every = max(1, config.schedule_frames // config.eval.points)
        self._episodes, self._curve_episodes = config.eval.episodes, config.eval.curve_episodes
        self._chooses = not config.value_based and config.eval.greedy is None

    def is_due(self, before: int, now: int) -> bool:
        budget = self._history.budget.frames
        # Each time that a budget doubles, so does the space between its curve's points.
        every = self._every << ((budget // self._config.frames).bit_length() - 1)
        return now >= budget or now // every > before // every

    def add_row(self, records: Lasting | None) -> dict[str, Any]:
        history, config = self._history, self._config
        count = self._episodes if history.finished else self._curve_episodes
        if self._chooses:
            config = settling.with_mode(config, self._prefers_greedy(count))
        if history.finished:
            task = {"agents": self._env.n_agents, "repeatable": self._env.task.repeatable}
            with self._settled(config):
                scores = evaluate(self._policy, config, count, config.seed, env=self._env)
                row = history.add_row(scores | task, count)
                with unrecorded():
                    history.findings = list(findings(self._policy, config, self._env, history.rows))
            return row
        scores = evaluate(self._policy, config, count, config.seed, records, self._env)
        return history.add_row(scores, count)

    def _prefers_greedy(self, episodes: int) -> bool:
        """Choosing costs two evaluations, so a curve chooses at its points 1, 2, 4, 8 and so on."""
        rows = self._history.rows
        if self._history.finished or (len(rows) + 1).bit_count() == 1:
            return settling.prefers_greedy(self._policy, self._config, self._env, episodes)
        return rows[-1]["greedy"]

    @contextmanager
    def _settled(self, config: Config) -> Iterator[None]:
        """Inside, gates and defences are refitted for evaluation. Training's come back after."""
        policy, env = self._policy, self._env
        trained = {name: value.clone() for name, value in policy.state_dict().items()}
        try:
            if not config.liars.frozen_team:  # a frozen team was refitted as it was loaded
                with policy.evaluating():
                    fit_gates(policy, config, env)
                fit_defences_to_health(policy, config, env, self._parts, config.env)
            self._history.settled = {
                name: value.clone()
                for name, value in policy.state_dict().items()
                if not torch.equal(value, trained[name])
            }
            yield
        finally:
            policy.load_state_dict(trained)
