"""A PettingZoo environment, parallel or turn-based."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from commrl.core.errors import TaskError
from commrl.core.extras import require
from commrl.envs.outside.finding import Source
from commrl.envs.outside.game import layers
from commrl.envs.outside.keyed_game import KeyedGame

_TURN_BASED = "turn_based_aec_to_parallel_wrapper"


class PettingZooGame(KeyedGame):
    """In a turn-based game a step is one move. Waiting agents still see, send and get rewards."""

    def __init__(self, source: Source, env: Any) -> None:
        super().__init__(source, env)
        self.adopt(env)

    def adopt(self, env: Any) -> None:
        if hasattr(env, "agent_iter"):
            convert = require("pettingzoo.utils.conversions", extra="pettingzoo")
            env.metadata = getattr(env, "metadata", {})  # PettingZoo's converters require it
            together = env.metadata.get("is_parallelizable")
            env = getattr(convert, "aec_to_parallel_wrapper" if together else _TURN_BASED)(env)
        super().adopt(env)
        self._turns = next(
            (x.aec_env for x in layers(env) if type(x).__name__ == _TURN_BASED), None
        )
        self.kind = (
            f"a {'parallel' if self._turns is None else 'turn-based'} PettingZoo environment"
        )

    def agent_spaces(self) -> dict[Any, tuple[Any, Any]]:
        env = self.env
        holders = (x for x in layers(env) if hasattr(x, "possible_agents"))
        if (holder := next(holders, None)) is None or not hasattr(env, "agents"):
            raise TaskError(
                "it needs `possible_agents`, which lists every agent that can take part, and "
                "`agents`, which lists those in play"
            )
        return {x: (env.observation_space(x), env.action_space(x)) for x in holder.possible_agents}

    def present(self, seen: Mapping[Any, Any]) -> Collection[Any]:
        return self.env.agents

    def turn(self) -> Any:
        return None if self._turns is None else self._turns.agent_selection

    def step_env(self, action: np.ndarray) -> Any:
        acting = set(self.env.agents) if self._turns is None else {self.turn()}
        slots = (slot for slot, name in enumerate(self._names) if name in acting)
        return self.env.step(
            {self._names[slot]: self.native_action(slot, action) for slot in slots}
        )
