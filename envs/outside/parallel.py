"""A PettingZoo parallel environment as a task. Its copies step one after another."""

import math
import re
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Generator, Tensor

from commrl.core.errors import InputError
from commrl.envs.outside.base import OutsideTask
from commrl.envs.tasks.base import Scene, World

MASK = "action_mask"
_OPPONENT = re.compile(r"adversar|^eve(_\d+)?$")  # as mpe2 names them
_FLAGS = ("alive", "born", "left")


class ParallelTask(OutsideTask):
    """`source()` makes a copy. Agents may leave and join; `possible_agents` are the slots."""

    def setup(self) -> None:
        self._copies = [first := self.source()]
        self._names = list(first.possible_agents)
        self._seen = [_without_mask(first.observation_space(name)) for name in self._names]
        self._acts = [first.action_space(name) for name in self._names]
        counts = [_count(name, space) for name, space in zip(self._names, self._acts, strict=True)]
        limit = getattr(first.unwrapped, "max_cycles", None)
        self.set_sizes(map(spaces.flatdim, self._seen), counts, limit)
        self._offered = self.offered.cpu().numpy()

    def team_of_each_agent(self) -> list[int]:
        return [int(bool(_OPPONENT.search(str(name)))) for name in self._names]

    def start(self, count: int, generator: Generator, previous: World | None) -> World:
        self._copies += [self.source() for _ in range(count - len(self._copies))]
        shown, seeds = self._blank(count), self.seeds(count, generator)
        for row in self.rows(count):
            copy = self._copies[row]
            seen, infos = copy.reset(seed=seeds[row])
            self._show(shown, row, set(), seen, infos, copy.agents)
        shown["born"][:] = True
        return self._tensors(shown)

    def step(self, world: World, action: Tensor, noise: World) -> tuple[World, Tensor]:
        shown, chosen = self._blank(len(action)), action.tolist()
        reward = np.zeros(action.shape, np.float32)
        for row in self.rows(len(action)):
            copy = self._copies[row]
            if not (before := set(copy.agents)):  # stepped past its end
                shown["terminated"][row] = True
                continue
            orders = zip(self._names, self._acts, chosen[row], strict=True)
            seen, paid, ended, cut, infos = copy.step(
                {name: _action(space, index) for name, space, index in orders if name in before}
            )
            reward[row] = [paid.get(name, 0) for name in self._names]
            # Those whom the time limit stops stay alive, since their value goes on.
            stopped = [] if copy.agents else [n for n in cut if cut[n] and not ended.get(n)]
            self._show(shown, row, before, seen, infos, copy.agents or stopped)
            shown["truncated"][row] = bool(stopped)
            shown["terminated"][row] = not (copy.agents or stopped)
        return self._tensors(shown), torch.from_numpy(reward).to(self.device)

    def lives(self, world: World) -> tuple[Tensor, Tensor, Tensor]:
        return world["alive"].clone(), world["born"].clone(), world["left"].clone()

    def legal(self, world: World) -> Tensor:
        return world["legal"].clone()

    def scene(self, world: World, action: Tensor | None) -> Scene:
        picture = self._copies[0].render()
        if not isinstance(picture, np.ndarray):
            raise InputError("this task draws no picture; try --env.render_mode rgb_array")
        return Scene.of_picture(picture)

    def _blank(self, count: int) -> dict[str, np.ndarray]:
        shown: dict[str, np.ndarray] = {
            name: np.zeros((count, self.n_agents), bool) for name in _FLAGS
        }
        shown |= {name: np.zeros(count, bool) for name in ("terminated", "truncated")}
        shown["observation"] = np.zeros((count, self.n_agents, self.obs_size), np.float32)
        return shown | {"legal": np.tile(self._offered, (count, 1, 1))}

    def _show(
        self, shown: dict[str, Any], row: int, before: set, seen: Any, infos: Any, living: Any
    ) -> None:
        for slot, name in enumerate(self._names):
            alive, was = name in living, name in before
            for flag, value in zip(
                _FLAGS, (alive, alive and not was, was and not alive), strict=True
            ):
                shown[flag][row, slot] = value
            if alive:
                flat = _flat(self._seen[slot], seen[name])
                shown["observation"][row, slot, : len(flat)] = flat
                masked = isinstance(seen[name], dict) and MASK in seen[name]
                mask = (seen[name] if masked else infos.get(name, {})).get(MASK)
                if mask is not None and (mask := _joint_mask(mask)).any():
                    shown["legal"][row, slot, : len(mask)] = mask

    def _tensors(self, shown: dict[str, np.ndarray]) -> World:
        return {name: torch.from_numpy(value).to(self.device) for name, value in shown.items()}


def _without_mask(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: part for key, part in space.items() if key != MASK})
    return space


def _flat(space: Any, value: Any) -> np.ndarray:
    """Gymnasium's flat form, with pixels from 0 to 1."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([_flat(part, value[key]) for key, part in space.items()])
    pixels = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
    flat = np.asarray(spaces.flatten(space, value))
    return flat / 255 if pixels else flat


def _count(name: str, space: Any) -> int:
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return math.prod(space.nvec.flatten().tolist())
    raise InputError(f"{name} acts in {space}, and only discrete and multi-discrete actions work")


def _action(space: Any, index: int) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(space.start) + index
    choices = np.unravel_index(index, space.nvec.flatten())
    return (space.start + np.reshape(choices, space.shape)).astype(space.dtype)


def _joint_mask(mask: Any) -> np.ndarray:
    """A multi-discrete mask is a tuple, with an array for each choice."""
    joint = np.ones(1, bool)
    for part in mask if isinstance(mask, tuple) and np.ndim(mask[0]) else [mask]:
        joint = np.outer(joint, np.asarray(part, bool)).flatten()
    return joint
