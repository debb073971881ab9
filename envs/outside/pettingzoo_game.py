"""A PettingZoo parallel environment. Its `possible_agents` are slots that may empty and fill."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from commrl.core.errors import InputError, TaskError
from commrl.envs.outside.description import Actions, ActionSpace, Description
from commrl.envs.outside.game import Game, Shown, blank
from commrl.envs.outside.observations import Flattener

MASK = "action_mask"
logger = logging.getLogger(__name__)
_warned: set[str] = set()


class PettingZooGame(Game):
    def __init__(self, make: Callable[..., Any], env: Any, image_side: int) -> None:
        super().__init__(make, env, image_side)
        self._names = names = list(env.possible_agents)
        self._sees = [list(_leaves(env.observation_space(name))) for name in names]
        self._acts = [env.action_space(name) for name in names]
        shapes = [[_shape(leaf) for _, leaf in leaves] for leaves in self._sees]
        self._flattener = flat = Flattener(shapes, image_side)
        actions = Actions(list(map(_action_space, names, self._acts)))
        limit = getattr(getattr(env, "unwrapped", env), "max_cycles", None)
        fields = None if flat.image else list(map(_fields, self._sees))
        self.description = Description(
            list(map(str, names)), actions, flat.size, limit, flat.image, fields=fields
        )

    def reset(self, seed: int) -> Shown:
        seen, infos = self.env.reset(seed=seed)
        if not self.env.agents:
            raise TaskError("reset() left no agent in `agents`")
        return self._shown(seen, infos, self.env.agents, check_bounds=True)

    def step(self, action: np.ndarray) -> Shown:
        acting = set(self.env.agents)
        orders = {n: self._order(i, action[i]) for i, n in enumerate(self._names) if n in acting}
        seen, paid, ended, cut, infos = self.env.step(orders)
        # Some environments flag an agent's end and leave it in `agents`.
        living = [name for name in self.env.agents if not (ended.get(name) or cut.get(name))]
        # Those whom the time limit stops stay alive, since their value goes on.
        stopped = [] if living else [name for name in cut if cut[name] and not ended.get(name)]
        shown = self._shown(seen, infos, living or stopped)
        for slot, name in enumerate(self._names):
            try:
                shown["reward"][slot] = np.asarray(paid.get(name, 0), float).item()
            except (TypeError, ValueError):
                raise TaskError(f"the reward of {name} is {paid[name]!r}, not a number") from None
        shown["truncated"][()], shown["terminated"][()] = bool(stopped), not (living or stopped)
        shown["success"][()] = any(infos.get(name, {}).get("success") for name in orders)
        return shown

    def render(self) -> Any:
        if not isinstance(picture := self.env.render(), np.ndarray):
            raise InputError("this task draws no picture; try --env.render_mode rgb_array")
        return picture

    def _order(self, slot: int, action: np.ndarray) -> Any:
        space = self._acts[slot]
        if isinstance(space, spaces.Box):
            return action[: space.low.size].reshape(space.shape).astype(space.dtype)
        choices = self.description.actions.choices(slot, action)
        if isinstance(space, spaces.Discrete):
            return int(space.start) + choices[0]
        return (getattr(space, "start", 0) + np.reshape(choices, space.shape)).astype(space.dtype)

    def _shown(self, seen: Any, infos: Any, living: Any, check_bounds: bool = False) -> Shown:
        shown = blank(self.description)
        if strangers := set(living) - set(self._names):
            raise TaskError(f"{min(map(str, strangers))} is in `agents` but not `possible_agents`")
        for slot, name in enumerate(self._names):
            if name not in living:
                continue
            if name not in seen:
                raise TaskError(f"{name} is in `agents` but got no observation")
            arrays = [_read(name, seen[name], *leaf, check_bounds) for leaf in self._sees[slot]]
            self._flattener.write(slot, arrays, shown["observation"][slot])
            shown["alive"][slot] = True
            masked = isinstance(seen[name], Mapping) and MASK in seen[name]
            if (mask := (seen[name] if masked else infos.get(name, {})).get(MASK)) is not None:
                shown["legal"][slot] = self._legal(slot, mask)
        return shown

    def _legal(self, slot: int, mask: Any) -> np.ndarray:
        """A multi-discrete mask is an array for each choice, or those end to end."""
        actions = self.description.actions
        counts, flat = actions.spaces[slot].counts, np.hstack(mask) if np.ndim(mask[0]) else mask
        if isinstance(self._acts[slot], spaces.MultiBinary) and np.size(mask) == len(counts):
            # 0 and 1 force that value, and 2 leaves it free.
            flat = (np.ravel(mask)[:, None] != [1, 0]).ravel()
        if len(flat) != sum(counts):
            name = self._names[slot]
            raise TaskError(f"the {MASK} of {name} has {len(flat)} entries, not {sum(counts)}")
        return actions.legal(slot, np.split(np.asarray(flat, bool), np.cumsum(counts)[:-1]))


def _leaves(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if key != MASK:
                yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _shape(space: Any) -> tuple[int, ...]:
    if not isinstance(space, spaces.Box):
        return (spaces.flatdim(space),)
    return (*space.shape, 1) if len(space.shape) == 2 and _holds_pixels(space) else space.shape


def _fields(leaves: list[tuple[tuple[Any, ...], Any]]) -> list[dict[str, Any]] | None:
    """Where `_read`'s results lie, for an exported agent, which has no gymnasium."""
    fields, start = [], 0
    for path, space in leaves:
        field = {"path": path, "start": start, "size": spaces.flatdim(space)}
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            choices = _action_space("", space)
            field |= {"counts": choices.counts, "firsts": choices.firsts}
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            field["divisor"] = 255 if isinstance(space, spaces.Box) and _holds_pixels(space) else 1
        else:
            return None
        fields.append(field)
        start += spaces.flatdim(space)
    return fields


def _listed(array: np.ndarray) -> tuple[int, ...]:
    return tuple(array.flatten().tolist())


def _holds_pixels(space: spaces.Box) -> bool:
    return bool(space.dtype == np.uint8 and space.high.flat[0] == 255)


def _read(agent: str, value: Any, path: tuple[Any, ...], space: Any, check_bounds: bool) -> Any:
    """One leaf as floats: choices one-hot, and pixels from 0 to 1."""

    def where() -> str:
        return f"the observation of {agent}{''.join(f'[{key!r}]' for key in path)}"

    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise TaskError(f"{where()} is missing") from None
    value = np.asarray(value)
    if (
        value.shape != space.shape
        and value.squeeze().shape != np.empty(space.shape).squeeze().shape
    ):
        raise TaskError(f"{where()} has shape {value.shape}, but its space has {space.shape}")
    value = value.reshape(space.shape)
    if not isinstance(space, spaces.Box):
        whole = value.astype(space.dtype)
        if (whole != value).any() or not space.contains(whole):
            raise TaskError(f"{where()} is {value}, which is not in its space {space}")
        return spaces.flatten(space, whole)
    # Nothing here relies on the bounds, and many sound tasks stray past theirs.
    if (
        check_bounds
        and ((value < space.low) | (value > space.high)).any()
        and where() not in _warned
    ):
        _warned.add(where())
        logger.warning("%s is outside the bounds of its space", where())
    return value / np.float32(255) if _holds_pixels(space) else value.astype(np.float32, copy=False)


def _action_space(agent: str, space: Any) -> ActionSpace:
    if isinstance(space, spaces.Discrete):
        return ActionSpace((int(space.n),), firsts=(int(space.start),))
    if isinstance(space, spaces.MultiDiscrete):
        return ActionSpace(_listed(space.nvec), firsts=_listed(space.start))
    if isinstance(space, spaces.MultiBinary):
        return ActionSpace((2,) * spaces.flatdim(space))
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        return ActionSpace.between(space.low, space.high)
    raise InputError(
        f"{agent} acts in {space}; use Discrete, MultiDiscrete, MultiBinary or a Box of floats"
    )
