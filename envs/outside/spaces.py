"""One agent's Gymnasium spaces, of any nesting, as flat observations, actions and masks."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from commrl.core.errors import InputError, TaskError, say_once
from commrl.envs.outside.description import ActionSpace
from commrl.envs.outside.figures import MASK

Path = tuple[Any, ...]
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ObservationReader:
    """Reads one agent's observations as a list of float arrays, one for each leaf of `space`.

    `first` is a sample, which shows whether the value is wrapped in a dictionary beside a mask.
    """

    def __init__(self, agent: str, space: Any, first: Any) -> None:
        described = isinstance(space, spaces.Dict) and "observation" in space.spaces
        wrapped = isinstance(first, Mapping) and "observation" in first and not described
        path = ("observation",) if wrapped else ()
        self._agent, self._leaves = agent, list(_leaves(agent, space, path))
        self.shapes = [_shape(leaf) for _, leaf in self._leaves]

    def read(self, seen: Any, check_bounds: bool) -> list[np.ndarray]:
        return [_read(self._agent, seen, *leaf, check_bounds) for leaf in self._leaves]

    def fields(self) -> list[dict[str, Any]]:
        """Each leaf's place in the flat vector, for an exported agent, which lacks Gymnasium."""
        fields, start = [], 0
        for path, space in self._leaves:
            field = {"path": path, "start": start, "size": spaces.flatdim(space)}
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                counts, firsts = _choices(space)
                field |= {"counts": counts, "firsts": firsts}
            else:
                field["divisor"] = 255 if _holds_pixels(space) else 1
            fields.append(field)
            start += spaces.flatdim(space)
        return fields


class ActionAdapter:
    """Converts between one agent's action space and flat actions.

    A nested space's leaves are laid end to end, and must be all discrete or all continuous.
    """

    def __init__(self, agent: str, space: Any) -> None:
        self._agent, self.space, self._leaves = agent, space, list(_leaves(agent, space, ()))
        leaves = [leaf for _, leaf in self._leaves]
        nesting = _nested(space, _export_shape, list) if self._leaves[0][0] else None
        continuous = [isinstance(x, spaces.Box) and x.dtype.kind == "f" for x in leaves]
        if all(continuous):
            ends = [np.hstack([getattr(x, end).ravel() for x in leaves]) for end in ("low", "high")]
            bounded = ActionSpace.between(*ends)
            self.flat = ActionSpace(low=bounded.low, high=bounded.high, nesting=nesting)
        elif any(continuous):
            raise InputError(
                f"{agent} acts in {space}, which mixes choices with continuous values. An agent "
                "may have either kind, in any nesting."
            )
        else:
            counts, firsts = (sum(each, ()) for each in zip(*map(_choices, leaves), strict=True))
            self.flat = ActionSpace(counts, firsts=firsts, nesting=nesting)

    def native_action(self, values: Any) -> Any:
        """Convert choices counted from 0, or continuous values, to a member of the space."""
        if isinstance(self.space, spaces.Discrete):
            return self.flat.firsts[0] + values[0]
        rest = np.add(values, self.flat.firsts) if self.flat.counts else values

        def take(leaf: Any) -> Any:
            nonlocal rest
            own, rest = np.split(rest, [math.prod(leaf.shape)])
            single = isinstance(leaf, spaces.Discrete)
            return own.item() if single else own.reshape(leaf.shape).astype(leaf.dtype)

        return _nested(self.space, take, tuple)

    def masks(self, mask: Any) -> list[np.ndarray]:
        """An array for each choice, from a mask that is nested as the space is, or all in a row."""
        counts, nested = self.flat.counts, bool(self._leaves[0][0])
        if nested and not (_is_array(mask) and np.ndim(mask) == 1):
            parts = [_leaf_mask(reduce(getitem, at, mask), leaf) for at, leaf in self._leaves]
            flat = np.hstack(parts)
        else:
            flat = _leaf_mask(mask, self.space)
        if len(flat) != sum(counts):
            raise TaskError(
                f"the {MASK} of {self._agent} has {len(flat)} entries, not {sum(counts)}"
            )
        return np.split(flat, np.cumsum(counts)[:-1]) if len(counts) > 1 else [flat]


def flat_values(value: Any) -> np.ndarray:
    """The numbers in any nesting of dictionaries, tuples and arrays. Bytes go from 0 to 1."""
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
        return np.hstack([np.zeros(0, np.float32), *map(flat_values, parts)])
    array = np.ravel(value)
    return array / np.float32(255) if array.dtype == np.uint8 else array.astype(np.float32)


def _is_array(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) or (isinstance(mask, list) and np.isscalar(mask[0]))


def _leaf_mask(mask: Any, space: Any) -> np.ndarray:
    if mask is None:
        return np.ones(sum(_choices(space)[0]), bool)
    if isinstance(space, spaces.MultiBinary) and np.size(mask) == spaces.flatdim(space):
        return (np.ravel(mask)[:, None] != [1, 0]).ravel()  # 0 and 1 force a value; 2 frees it
    return (np.ravel(mask) if _is_array(mask) else flat_values(mask)).astype(bool)


def _leaves(agent: str, space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if key != MASK:
                yield from _leaves(agent, part, (*path, key))
    elif isinstance(space, _ARRAYS):
        yield path, space
    else:
        raise InputError(
            f"{agent} has the space {space!r}, of {type(space).__module__}. Use Gymnasium's Box, "
            "Discrete, MultiDiscrete and MultiBinary, alone or in a Dict or a Tuple."
        )


def _nested(space: Any, of_leaf: Any, sequence: type) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(part, of_leaf, sequence) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return sequence(_nested(part, of_leaf, sequence) for part in space)
    return of_leaf(space)


def _export_shape(space: Any) -> str:
    """As text, such as "2 3", since in JSON a list stands for a Tuple."""
    return " ".join(map(str, space.shape))


def _choices(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How many options each choice has, and the number of its first."""
    if isinstance(space, spaces.Box):
        first = space.low.astype(float)
        count = space.high.astype(float) - first + 1
    elif isinstance(space, spaces.MultiBinary):
        first, count = np.zeros(space.shape), np.full(space.shape, 2)
    else:
        first, count = space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(map(int, np.ravel(count))), tuple(map(int, np.ravel(first)))


def _shape(space: Any) -> tuple[int, ...]:
    if not isinstance(space, spaces.Box):
        return (spaces.flatdim(space),)
    return (*space.shape, 1) if len(space.shape) == 2 and _holds_pixels(space) else space.shape


def _holds_pixels(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.flat[0] == 255


def _read(agent: str, value: Any, path: Path, space: Any, check_bounds: bool) -> Any:
    """One leaf as floats: choices one-hot, and pixels from 0 to 1."""

    def where() -> str:
        return f"the observation of {agent}{''.join(f'[{key!r}]' for key in path)}"

    try:
        for key in path:
            value = value[key]
    except KeyError, IndexError, TypeError:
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
    if check_bounds and ((value < space.low) | (value > space.high)).any():
        say_once(f"{where()} is outside the bounds of its space")
    return value / np.float32(255) if _holds_pixels(space) else value.astype(np.float32, copy=False)
