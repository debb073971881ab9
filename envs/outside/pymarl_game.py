"""An environment with PyMARL's or EPyMARL's interface, such as SMAC and SMACv2."""

import functools
import math
from typing import Any

import numpy as np

from commrl.core.errors import TaskError
from commrl.envs.outside.description import Actions, ActionSpace, Description
from commrl.envs.outside.figures import read_infos
from commrl.envs.outside.finding import Source
from commrl.envs.outside.game import Game, Outputs, blank, layers

LAUNCHES = 3  # tries at starting an episode
SMAC_STATS = ("dead_allies", "dead_enemies")


class PyMARLGame(Game):
    """The adapter for PyMARL's interface, with workarounds for SMAC.

    Until one episode has ended, SMAC's `reset` launches another game and inflates its reward
    divisor. So an unused episode is reused, and an abandoned first one gets a new environment.
    """

    def __init__(self, source: Source, env: Any) -> None:
        super().__init__(source, env)
        info, self.slow = env.get_env_info(), self._smac is not None
        agents = int(info["n_agents"])
        origins = {"masks": "get_avail_actions()", "state": "get_state()"}
        self.description = Description(
            "a StarCraft II game" if self.slow else "a PyMARL environment",
            [f"agent {slot}" for slot in range(agents)],
            Actions([ActionSpace((int(info["n_actions"]),))] * agents),
            math.prod(np.ravel(info["obs_shape"]).tolist()),
            int(info["episode_limit"]),
            state_size=math.prod(np.ravel(info["state_shape"]).tolist()),
            stats=SMAC_STATS if self.slow else (),
            drops=self.slow,
            origins=origins | ({"success": "`battle_won` in the infos"} if self.slow else {}),
        )
        self._steps: int | None = None  # of this episode
        self._finished_one = False

    @property
    def _smac(self) -> Any:
        """The SMAC environment inside any of EPyMARL's wrappers, or None if this is not SMAC."""
        return next((x for x in layers(self.env) if hasattr(x, "force_restarts")), None)

    def begin(self, seed: int) -> Outputs:
        if not self.slow:
            self.seeded_reset(seed)
        elif self._steps != 0:
            self._launch(seed)
        self._steps = 0
        return self._outputs()

    def _launch(self, seed: int) -> None:
        """Start a SMAC episode. SMAC takes a seed only on construction, never in `reset`."""
        rebuild = not self._finished_one
        for _ in range(LAUNCHES):
            if rebuild:
                self.close()
                self.env, self._finished_one = self.source.make(seed=seed), False
            restarts = self._restarts()
            try:
                self.env.reset()
            except KeyError:  # a first reset that loses its connection has no units to show
                if self._restarts() == restarts:
                    raise
            if not (rebuild := self._restarts() > restarts):  # a restart leaves stale units
                return
        raise TaskError(f"the game lost its connection in each of {LAUNCHES} resets")

    def advance(self, action: np.ndarray) -> Outputs:
        restarts, self._steps = self._restarts(), (self._steps or 0) + 1
        # SMAC raises at an illegal action, so that becomes the first legal one.
        legal = self._legal[np.arange(len(action)), action]
        chosen = np.where(legal, action, self._legal.argmax(1)).tolist()
        result = self.env.step(chosen if self.slow else _tensor_type()(chosen))
        if self._restarts() > restarts:
            return blank(self.description) | dict.fromkeys(("dropped", "truncated"), np.array(True))
        if len(result) not in (3, 5):
            raise TaskError(
                f"it gave {len(result)} values, and must give PyMARL's three (reward, terminated, "
                "info) or EPyMARL's five"
            )
        outputs, info = self._outputs(), dict(result[-1] or {})
        reward, done, cut = result[1:4] if len(result) == 5 else (*result[:2], False)
        if np.size(reward) not in (1, len(action)):
            raise TaskError(f"it gave {np.size(reward)} rewards for {len(action)} agents")
        outputs["reward"][:] = np.ravel(reward)
        for name in self.description.stats:
            outputs[name][()] = info.pop(name, 0)
        outputs |= read_infos([info] * len(action), self.description.origins)
        # Unless asked to, SMAC does not say that it was the limit that ended an episode.
        continuing = getattr(self._smac or self.env, "continuing_episode", False)
        limit_unreported = (self.slow or len(result) == 3) and not continuing
        at_limit = self._steps == self.description.limit and outputs["alive"].any()
        done, cut, won = np.all(done), np.all(cut), outputs["verdict"][0] > 0
        cut = (cut and not done) or info.get(
            "episode_limit", limit_unreported and at_limit and not won
        )
        outputs["truncated"][()], outputs["terminated"][()] = cut, done and not cut
        self._finished_one |= bool(done or cut)
        return outputs

    def _restarts(self) -> int:
        """SMAC's count of lost connections, the only sign that a defeat was really one of those."""
        return int(self._smac.force_restarts) if self.slow else 0

    def _outputs(self) -> Outputs:
        outputs = blank(self.description)
        for name, getter in [("observation", "get_obs"), ("legal", "get_avail_actions")]:
            rows, wanted = getattr(self.env, getter)(), outputs[name].shape
            if len(rows) != wanted[0]:
                raise TaskError(f"{getter}() gave {len(rows)} rows, but n_agents is {wanted[0]}")
            for slot, row in enumerate(rows):
                outputs[name][slot] = _sized(row, wanted[1], f"{getter}() for agent {slot}")
        outputs["state"][:] = _sized(self.env.get_state(), len(outputs["state"]), "get_state()")
        self._legal = legal = outputs["legal"]
        legal[:, 0] |= ~legal.any(1)
        # A dead agent may only wait, and sees zeros.
        outputs["alive"][:] = legal[:, 1:].any(1) | (
            outputs["observation"].any(1) & (not self.slow)
        )
        return outputs


@functools.cache
def _tensor_type() -> Any:
    """Make actions a tensor, as PyMARL's runner does.

    Its elements hash like integers, for environments that use an action as a dictionary key.
    """
    import torch  # imported here, so that other workers start without it

    class Chosen(torch.Tensor):
        def __hash__(self) -> int:
            return hash(self.item()) if self.ndim == 0 else id(self)

    return lambda chosen: torch.tensor(chosen).as_subclass(Chosen)


def _sized(values: Any, size: int, source: str) -> np.ndarray:
    if (flat := np.ravel(values)).size != size:
        raise TaskError(f"{source} gave {flat.size} values, but get_env_info() says {size}")
    return flat
