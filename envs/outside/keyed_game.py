"""A game whose steps give each agent an entry. Its agents are slots that may empty and fill."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from commrl.core.errors import InputError, TaskError
from commrl.envs.outside.description import Actions, Description
from commrl.envs.outside.figures import MASK, mask_origin, read_infos
from commrl.envs.outside.finding import Source
from commrl.envs.outside.game import Game, Outputs, blank, declared_limit
from commrl.envs.outside.observations import MAX_OBSERVATION, Flattener
from commrl.envs.outside.spaces import ActionAdapter, ObservationReader, flat_values

ALL = "__all__"  # RLlib's key for everyone, which other environments have taken up
_COMMON = (ALL, "__common__")


class KeyedGame(Game):
    """The base of PettingZoo's and Gymnasium's adapters.

    Observations, rewards and end flags may be keyed by agent or listed in the agents' order.
    Rewards and end flags may also be one value for all.
    """

    kind: str
    needs_last_observation = True

    def __init__(self, source: Source, env: Any) -> None:
        super().__init__(source, env)
        self._names: list[Any] = []
        self.over: set[Any] = set()  # the agents that the last step terminated or truncated

    @abstractmethod
    def agent_spaces(self) -> dict[Any, tuple[Any, Any]]:
        """Every agent's observation space and action space, once the game has been reset."""

    @abstractmethod
    def present(self, seen: Mapping[Any, Any]) -> Collection[Any]:
        """The agents whom the environment has in play, though it may just have ended them."""

    @abstractmethod
    def step_env(self, action: np.ndarray) -> Any:
        """Call the environment's `step` with the padded `action`, and return what it returns."""

    def turn(self) -> Any:
        """The one agent who acts next, or None if all do."""
        return None

    def begin(self, seed: int) -> Outputs:
        result = self.seeded_reset(seed)
        if not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])):
            raise TaskError(
                f"it must return (observations, infos), and gave a {type(result).__name__}; "
                "observations alone are the old Gym interface"
            )
        spaces, first = self.agent_spaces(), not self._names
        self._names = self._names or list(spaces)
        seen = self._by_agent(result[0], "observations")
        if first:
            self._describe(spaces, seen)
        elif list(spaces) != self._names or not all(
            map(_same, spaces.values(), self._adapters, strict=True)
        ):
            raise TaskError("its agents or their action spaces differ from the last episode's")
        self.over = set()
        self.living = list(self.present(seen))
        if not self.living:
            raise TaskError("reset() left no agent in `agents`")
        self._seen = seen
        return self._outputs(seen, self._infos(result[1]), self.living, check_bounds=True)

    def advance(self, action: np.ndarray) -> Outputs:
        if len(result := self.step_env(action)) != 5:
            raise TaskError(
                f"it gave {len(result)} values, and must give five: observations, rewards, "
                "terminations, truncations and infos. Four is the old Gym interface"
            )
        seen = self._by_agent(result[0], "observations")
        rewards = self._by_agent(result[1], "rewards")
        ended = self._flagged(result[2], "terminations")
        cut = self._flagged(result[3], "truncations")
        self.over = ended | cut
        stopped = [name for name in self.living if name in cut and name not in ended]
        # Some environments flag an agent's end and leave it in `agents`.
        self.living = [name for name in self.present(seen) if name not in self.over]
        for name in (name for name in stopped if seen.get(name) is None):
            if self.needs_last_observation and not self.living:
                raise TaskError(
                    f"{name} was truncated, but got no last observation to estimate its value from"
                )
            seen[name] = self._seen.get(name)
        self._seen = seen
        outputs = self._outputs(seen, self._infos(result[4]), [*self.living, *stopped])
        for slot, name in enumerate(self._names):
            try:
                outputs["reward"][slot] = np.asarray(rewards.get(name, 0), float).item()
            except TypeError, ValueError:
                raise TaskError(
                    f"the reward of {name} is {rewards[name]!r}, not a number"
                ) from None
            # If the whole episode is truncated, agents stay alive so that their value is
            # bootstrapped. Only one that is truncated while others go on is marked as stopped.
            if self.living and name in stopped:
                outputs["alive"][slot], outputs["stopped"][slot] = False, True
        if not self.living:
            outputs["truncated" if stopped else "terminated"][()] = True
        return outputs

    def native_action(self, slot: int, action: np.ndarray) -> Any:
        """One agent's action in the environment's own form, from all agents' padded `action`."""
        adapter = self._adapters[slot]
        if adapter.flat.low:
            return adapter.native_action(action[slot])
        return adapter.native_action(self.description.actions.choices(slot, action[slot]))

    def render(self) -> Any:
        if not isinstance(picture := self.env.render(), np.ndarray):
            raise InputError("this task draws no picture; try --env.render_mode rgb_array")
        return picture

    def _describe(self, spaces: Mapping[Any, Any], seen: Mapping[Any, Any]) -> None:
        names, some = list(map(str, spaces)), next(iter(seen.values()), None)
        self._readers = [
            ObservationReader(str(k), sees, seen.get(k, some)) for k, (sees, _) in spaces.items()
        ]
        self._adapters = [ActionAdapter(str(name), acts) for name, (_, acts) in spaces.items()]
        flat = self._flattener = Flattener(
            [x.shapes for x in self._readers], self.source.image_side
        )
        size = self.source.state_size
        size = self._state_size(seen) if size is None else size
        self.description = Description(
            self.kind,
            names,
            Actions([adapter.flat for adapter in self._adapters]),
            flat.size,
            None if self.turn() is not None else declared_limit(self.env),
            flat.image,
            size,
            fields=None if flat.image else [sight.fields() for sight in self._readers],
            origins={"state": "state()"} if size else {},
        )

    def state(self) -> Any:
        return self.env.state()

    def _state_size(self, seen: Mapping[Any, Any]) -> int:
        """0 unless the environment has a state that says more than the observations do."""
        try:
            state = flat_values(self.state())
        except NotImplementedError, AttributeError, TypeError, AssertionError:
            return 0
        with suppress(TypeError, ValueError):
            if np.array_equal(state, flat_values(list(seen.values()))):
                return 0
        usable = len(state) <= MAX_OBSERVATION and np.isfinite(state).all()
        return len(state) if usable and not self.source.format_1 else 0

    def _by_agent(self, entry: Any, what: str) -> dict[Any, Any]:
        """Convert an entry in any of the accepted forms to a dictionary by agent."""
        if isinstance(entry, Mapping):
            if unknown := [key for key in entry if key not in self._names and key != ALL]:
                raise TaskError(
                    f"its {what} have the keys {unknown[:8]}, but its agents are {self._names[:8]}"
                )
            return {name: entry[ALL] for name in self._names if ALL in entry} | dict(entry)
        if isinstance(entry, list | tuple) or np.ndim(entry):
            if len(entry) == len(self._names):
                return dict(zip(self._names, entry, strict=True))
            if len(entry) != 1 or what == "observations":
                raise TaskError(f"it gave {len(entry)} {what} for {len(self._names)} agents")
        elif what == "observations":
            raise TaskError(f"its observations are {entry!r}, and not one for each agent")
        return dict.fromkeys(self._names, entry)

    def _flagged(self, entry: Any, what: str) -> set[Any]:
        flags = self._by_agent(entry, what)
        return {name for name in self._names if flags.get(ALL) or flags.get(name)}

    def _infos(self, infos: Any) -> list[Mapping[Any, Any]]:
        """Each agent's info, merged with its share of the entries that are common to all."""
        names = self._names
        if not isinstance(infos, Mapping):
            return list(infos or [{}] * len(names))
        own = {name: infos[name] for name in names if isinstance(infos.get(name), Mapping)}
        common = {key: x for key, x in infos.items() if key not in own and key not in _COMMON}
        for key in _COMMON:
            common |= infos.get(key, {})
        return [
            {key: _share(x, slot, names) for key, x in common.items()} | dict(own.get(name, {}))
            for slot, name in enumerate(names)
        ]

    def _outputs(
        self, seen: Any, infos: Any, observers: Any, check_bounds: bool = False
    ) -> Outputs:
        found, turn = self.description, self.turn() if self.living else None
        outputs = blank(found) | read_infos(infos, found.origins)
        if unknown := set(observers) - set(self._names):
            raise TaskError(f"{min(map(str, unknown))} is in `agents` but not `possible_agents`")
        for slot, name in enumerate(self._names):
            if name not in observers:
                continue
            waits, own = turn is not None and name != turn, seen.get(name)
            if own is not None:
                arrays = self._readers[slot].read(own, check_bounds)
                self._flattener.write(slot, arrays, outputs["observation"][slot])
            elif self.turn() in (None, name):
                raise TaskError(f"{name} is in `agents` but got no observation")
            outputs["alive"][slot] = True
            masked = isinstance(own, Mapping) and MASK in own
            mask = (own if masked else infos[slot]).get(MASK)
            if waits:
                outputs["legal"][slot] = found.actions.waiting(slot)
            elif mask is not None and found.actions.spaces[slot].counts:
                found.origins["masks"] = mask_origin(masked)
                outputs["legal"][slot] = found.actions.legal(slot, self._adapters[slot].masks(mask))
        # Once all have ended no value follows, and some environments then have no state to give.
        if found.state_size and observers:
            if len(state := flat_values(self.state())) != found.state_size:
                raise TaskError(f"state() changed from {found.state_size} values to {len(state)}")
            outputs["state"][:] = state
        return outputs


def _is_info(value: Any) -> bool:
    listed = isinstance(value, list | tuple) and all(isinstance(x, Mapping) for x in value)
    return listed or value is None or isinstance(value, Mapping)


def _same(pair: tuple[Any, Any], adapter: ActionAdapter) -> bool:
    return pair[1] is adapter.space or bool(pair[1] == adapter.space)


def _share(value: Any, slot: int, names: list[Any]) -> Any:
    """An agent's part of an entry that has one for each; otherwise the whole."""
    if isinstance(value, Mapping):
        return value.get(names[slot]) if value and value.keys() <= set(names) else value
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    return value[slot] if listed and len(value) == len(names) else value
