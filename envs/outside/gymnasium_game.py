"""A Gymnasium environment whose spaces have an entry for each agent."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from commrl.core.errors import InputError
from commrl.envs.outside.game import Outputs
from commrl.envs.outside.keyed_game import KeyedGame


class GymnasiumGame(KeyedGame):
    """An agent is alive while it gets observations, until it is terminated or truncated."""

    kind = "a Gymnasium environment"
    needs_last_observation = False  # mobile-env gives none

    def agent_spaces(self) -> dict[Any, tuple[Any, Any]]:
        observed, actions = self.env.observation_space, self.env.action_space
        self._keyed = isinstance(actions, Mapping)
        if self._keyed and isinstance(observed, Mapping) and set(observed) == set(actions):
            return {name: (observed[name], actions[name]) for name in actions}
        listed = all(isinstance(x, spaces.Tuple | list | tuple) for x in (observed, actions))
        if listed and len(observed) == len(actions):
            return {
                f"agent_{i}": pair for i, pair in enumerate(zip(observed, actions, strict=True))
            }
        raise InputError(
            f"{self.source.name} observes {_kind(observed)} and acts in {_kind(actions)}, which "
            "do not tell its agents apart. Each must be a Tuple, or a Dict, with an entry for "
            "each agent."
        )

    def begin(self, seed: int) -> Outputs:
        self._gone: set[Any] = set()
        return super().begin(seed)

    def present(self, seen: Mapping[Any, Any]) -> Collection[Any]:
        self._gone |= self.over
        return [x for x in self._names if seen.get(x) is not None and x not in self._gone]

    def step_env(self, action: np.ndarray) -> Any:
        orders = {name: self.native_action(slot, action) for slot, name in enumerate(self._names)}
        return self.env.step(
            {name: orders[name] for name in self.living} if self._keyed else tuple(orders.values())
        )

    def state(self) -> Any:
        return getattr(self.env, "unwrapped", self.env).state()


def _kind(space: Any) -> str:
    return f"a {type(space).__name__}" + (f" of {len(space)}" if hasattr(space, "__len__") else "")
