"""An environment with PyMARL's or EPyMARL's interface, such as SMAC and SMACv2."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from commrl.core.errors import TaskError
from commrl.envs.outside.description import Actions, ActionSpace, Description
from commrl.envs.outside.game import Game, Shown, blank

LAUNCHES = 3  # tries at starting an episode
SMAC_STATS = ("dead_allies", "dead_enemies")


class PyMARLGame(Game):
    """SMAC's reset launches another game, and inflates its reward divisor, until one episode ends.

    So an unused episode is reused, and an abandoned first one gets a new environment.
    """

    def __init__(self, make: Callable[..., Any], env: Any, image_side: int) -> None:
        super().__init__(make, env, image_side)
        info = env.get_env_info()
        self.slow = self._smac = hasattr(env, "force_restarts")
        self._takes_seed = "seed" in inspect.signature(env.reset).parameters
        agents = int(info["n_agents"])
        self.description = Description(
            [f"agent {slot}" for slot in range(agents)],
            Actions([ActionSpace((int(info["n_actions"]),))] * agents),
            math.prod(np.ravel(info["obs_shape"]).tolist()),
            int(info["episode_limit"]),
            state_size=math.prod(np.ravel(info["state_shape"]).tolist()),
            stats=SMAC_STATS * self._smac,
            drops=self._smac,
        )
        self._steps: int | None = None  # of this episode
        self._finished_one = False

    def reset(self, seed: int) -> Shown:
        if self._steps == 0 and not self._takes_seed:
            return self._shown()
        # SMAC takes a seed only as it is made.
        rebuild = not (self._finished_one or self._takes_seed)
        for _ in range(LAUNCHES):
            if rebuild:
                self.close()
                self.env, self._finished_one = self.make(seed=seed), False
            restarts = self._restarts()
            try:
                self.env.reset(**{"seed": seed} if self._takes_seed else {})
            except KeyError:  # a first reset that loses its connection has no units to show
                if self._restarts() == restarts:
                    raise
            if not (rebuild := self._restarts() > restarts):  # else its units are stale
                self._steps = 0
                return self._shown()
        raise TaskError(f"the game lost its connection in each of {LAUNCHES} resets")

    def step(self, action: np.ndarray) -> Shown:
        restarts, self._steps = self._restarts(), (self._steps or 0) + 1
        # SMAC raises at an illegal action, where the simulator does nothing.
        legal = self._legal[np.arange(len(action)), action]
        result = self.env.step(np.where(legal, action, self._legal.argmax(1)).tolist())
        if self._restarts() > restarts:
            return blank(self.description) | dict.fromkeys(("dropped", "truncated"), np.array(True))
        shown, info = self._shown(), result[-1]
        reward, done, cut = result[1:4] if len(result) == 5 else (*result[:2], False)
        shown["reward"][:], shown["success"][()] = reward, info.get("battle_won", False)
        # Unless asked to, SMAC does not say that it was the limit that ended an episode.
        unsaid = len(result) == 3 and not getattr(self.env, "continuing_episode", False)
        at_limit = self._steps == self.description.limit and shown["alive"].any()
        cut = (cut and not done) or info.get(
            "episode_limit", unsaid and at_limit and not shown["success"]
        )
        shown["truncated"][()], shown["terminated"][()] = cut, done and not cut
        self._finished_one |= bool(done or cut)
        for name in self.description.stats:
            shown[name][()] = info.get(name, 0)
        return shown

    def _restarts(self) -> int:
        """SMAC counts its lost connections here. The step that met one looks like any defeat."""
        return int(getattr(self.env, "force_restarts", 0))

    def _shown(self) -> Shown:
        shown = blank(self.description)
        for name, getter in [("observation", "get_obs"), ("legal", "get_avail_actions")]:
            rows, wanted = getattr(self.env, getter)(), shown[name].shape
            if len(rows) != wanted[0]:
                raise TaskError(f"{getter}() gave {len(rows)} rows, but n_agents is {wanted[0]}")
            for slot, row in enumerate(rows):
                shown[name][slot] = _sized(row, wanted[1], f"{getter}() for agent {slot}")
        shown["state"][:] = _sized(self.env.get_state(), len(shown["state"]), "get_state()")
        self._legal = legal = shown["legal"]
        legal[:, 0] |= ~legal.any(1)
        # A dead agent may only wait, and sees zeros.
        shown["alive"][:] = legal[:, 1:].any(1) | (shown["observation"].any(1) & (not self._smac))
        return shown


def _sized(values: Any, size: int, source: str) -> np.ndarray:
    if (flat := np.ravel(values)).size != size:
        raise TaskError(f"{source} gave {flat.size} values, but get_env_info() says {size}")
    return flat
