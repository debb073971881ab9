"""The one loop in which a policy acts in a task."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs.utils import ExplorationType, set_exploration_type

from commrl.core import keys
from commrl.core.devices import on_host
from commrl.core.errors import TaskError
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.envs.tasks.base import World
from commrl.pipelines.learning.episodes import trimmed
from commrl.pipelines.policy.policy import Policy, State

OUTCOMES = (keys.REWARD, keys.AGENT_TERMINATED, keys.TERMINATED)
CHECK_EVERY = 8  # steps between asking a GPU whether any episode still runs
ATTEMPTS = 5  # a collection is tried this often if the simulator loses all of its episodes

# Called before each step and after the last, with the action that led there.
Watcher = Callable[[TaskEnv, Tensor | None], None]
Row = dict[Key, Any]  # each [B, ...]
Batch = dict[Key, Any]  # each [B, T, ...]


class Lasting:
    """The part of a policy's state that outlives episodes, with a row for each environment."""

    def __init__(self) -> None:
        self.state: State = {}

    def state_dict(self) -> dict[Key, Any]:
        return dict(self.state)

    def load_state_dict(self, state: State) -> None:
        self.state = dict(state)


class Position(NamedTuple):
    """Where each environment's episode has got to."""

    state: State  # the policy's
    running: Tensor  # [B, 1], False once it has ended
    length: Tensor  # [B, 1]
    earned: Tensor  # [B, N, 1]

    @classmethod
    def first(cls, env: TaskEnv, state: State) -> Position:
        running = torch.ones(env.batch_size[0], 1, dtype=torch.bool, device=env.device)
        earned = torch.zeros(len(running), env.n_agents, 1, device=env.device)
        return cls(state, running, torch.zeros_like(running, dtype=torch.long), earned)


class Player:
    """Plays on from a position, in which the environments show `now`.

    The row after an episode's last step holds its final observation and the policy's draws for it,
    so nothing is stored twice under "next". With `restarts`, the row after that begins a new
    episode; without, the environment idles.

    In `training` the policy may run compiled, and what it does in an idle row means nothing.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        at: Position,
        now: Any,
        *,
        max_steps: int | None = None,
        restarts: bool = False,
        training: bool = False,
        watch: Watcher | None = None,
    ) -> None:
        self.at, self._env, self._policy, self._now = at, env, policy, now
        self._max_steps, self._restarts, self._watch = max_steps, restarts, watch
        self._needed = torch.ones_like(at.running) if training else None
        leaves = env.observation_spec.keys(True, True)
        whole = [keys.OBSERVATION if key[:2] == keys.OBSERVATION else key for key in leaves]
        self._seen = [key for key in dict.fromkeys(whole) if key not in OUTCOMES]
        self._acted: tuple[dict[Key, Tensor], State] | None = None
        self._ended = ~at.running
        self._action: Tensor | None = None
        self.over = False  # no episode runs any more

    def rows(self, steps: int, windowed: bool, may_sync: bool = True) -> Batch:
        """Play `steps` steps, and return them as `[B, T + 1]`.

        The last row is not `valid`, and the next call starts with it again. A `windowed` batch
        also says where episodes end, and what they had earned. With `may_sync`, Python may wait to
        read the device's tensors, and so stops early once all episodes are over.
        """
        with inference_mode(may_sync):
            rows, acts = self._play(steps, windowed, may_sync)
        batch = _stacked(rows)
        batch |= self._policy.record(_stacked(acts), batch[keys.VALID])
        if not windowed:
            batch |= {k: x[:, None].expand(-1, len(rows), 1) for k, x in self._figures().items()}
        return batch

    def _play(self, steps: int, windowed: bool, may_sync: bool) -> tuple[list[Row], list[Row]]:
        rows: list[Row] = []
        acts: list[Row] = []
        # Python cannot see which episodes end, so each step needs a start for every environment.
        starts = self._env.draw_starts(steps) if self._restarts and not may_sync else iter(())
        while True:
            chosen, state = self._acted = self._acted or self._act()
            running, now = self.at.running, self._now
            acts.append(chosen)
            rows.append({key: now.get(key) for key in self._seen} | {keys.VALID: running})
            if windowed:
                ended = self._ended & (len(rows) > 1)
                rows[-1] |= {keys.ENDED: ended, keys.EARNED: self.at.earned}
                rows[-1] |= {keys.LENGTH: self.at.length} | self._figures()
            often = self._restarts or on_host(running.device)
            syncs = may_sync and (often or len(rows) % CHECK_EVERY == 0)
            count = int(running.sum()) if syncs else None
            self.over = count == 0 and not self._restarts
            if self.over or len(rows) - 1 == steps:
                break
            self._step(chosen[keys.ACTION], state, count, windowed, next(starts, None))
            rows[-1] |= {keys.after(key): self._now.get(key) for key in OUTCOMES}
        rows[-1] |= {
            keys.after(key): torch.zeros_like(rows[0][keys.after(key)]) for key in OUTCOMES
        }
        rows[-1][keys.VALID] = torch.zeros_like(running)
        return rows, acts

    def _act(self) -> tuple[dict[Key, Tensor], State]:
        if self._watch is not None:
            self._watch(self._env, self._action)
        return self._policy.act(self._now, self.at.state, self._needed)

    def _step(
        self, action: Tensor, state: State, count: int | None, windowed: bool, start: World | None
    ) -> None:
        """`count` is how many episodes are running, if that is known."""
        env, (before, running, length, earned) = self._env, self.at
        # A finished episode must not change what outlives it.
        for key in self._policy.graph.lasting:
            state[key] = state[key].where(running.unsqueeze(-1), before.get(key, 0))
        mask = None if count == len(running) else running.squeeze(-1)
        if isinstance(env, TaskEnv):
            reward = torch.zeros_like(earned) if count == 0 else env.move(action, mask, start)
            if self._restarts and mask is not None and start is None:
                env.begin(~mask)
            now = env.flat() | {keys.REWARD: reward}
        else:  # it is under TorchRL's transforms
            if mask is not None:
                self._now.set("_step", mask)
            now = env.step(self._now.set(keys.ACTION, action))["next"]
        going = ~now[keys.DONE]
        if windowed or self._max_steps:
            length = (length + 1) * running
            going = going & (length != self._max_steps) if self._max_steps else going
        if windowed:
            earned = (earned + now[keys.REWARD]) * running.unsqueeze(-1)
            self._ended = running & ~going
        if self._restarts:
            now[keys.IS_INIT] = now[keys.IS_INIT] | ~running.unsqueeze(-1)
        elif self._needed is not None:
            self._needed = running
        self.at = Position(state, going if self._restarts else going & running, length, earned)
        self._now, self._action, self._acted = now, action, None

    def _figures(self) -> dict[Key, Tensor]:
        return {(keys.FIGURES, k): x.unsqueeze(-1) for k, x in self._env.task.figures().items()}


def _stacked(rows: list[Row]) -> Batch:
    """A figure that a row lacks is NaN there."""
    shown = {key: value for row in rows for key, value in row.items()}
    absent: Any = {k: x * torch.nan for k, x in shown.items() if keys.path(k)[0] == keys.FIGURES}
    return {key: torch.stack([row.get(key, absent.get(key)) for row in rows], 1) for key in shown}


def as_tensordict(batch: Batch) -> TensorDictBase:
    valid = batch[keys.VALID]
    return TensorDict(batch, valid.shape[:2], device=valid.device)


@contextmanager
def acting(explore: bool) -> Iterator[None]:
    mode = ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC
    with torch.no_grad(), set_exploration_type(mode):
        yield


def inference_mode(wanted: bool = True) -> AbstractContextManager[Any]:
    """Inference mode if `wanted`. It is off for a recording, which must see each operation."""
    return torch.inference_mode() if wanted else nullcontext()


def started(env: Any, policy: Policy, lasting: Lasting, **options: Any) -> Player:
    """A player of new episodes."""
    state = {key: rows[: env.batch_size[0]].to(env.device) for key, rows in lasting.state.items()}
    with inference_mode():
        now = env.restart() if isinstance(env, TaskEnv) else env.reset()
    policy.refresh(now)
    return Player(env, policy, Position.first(env, state), now, **options)


def lasting_part(policy: Policy, state: State) -> State:
    return {key: state[key] for key in sorted(policy.graph.lasting)}


def play(
    env: TaskEnv,
    policy: Policy,
    explore: bool,
    max_steps: int | None = None,
    lasting: Lasting | None = None,
    watch: Watcher | None = None,
    training: bool = False,
) -> TensorDictBase:
    """One whole episode in each environment: `[B, T + 1]`, where T is the longest.

    Episodes that the simulator lost are left out.
    """
    lost, lasting = 0, lasting or Lasting()
    for _ in range(ATTEMPTS):
        with acting(explore):
            player = started(
                env, policy, lasting, max_steps=max_steps, training=training, watch=watch
            )
            batch = player.rows(min(env.horizon, max_steps or env.horizon), windowed=False)
        lasting.state, episodes = lasting_part(policy, player.at.state), as_tensordict(batch)
        if not env.task.drops:
            return episodes if training or on_host(env.device) else trimmed(episodes)
        kept = ~episodes.pop(keys.DROPPED)[:, -1, 0]
        lost += int((~kept).sum())
        if kept.any():
            episodes = trimmed(episodes[kept])
            share = torch.full(episodes[keys.VALID].shape, lost / len(episodes), device=env.device)
            return episodes.set((keys.STATS, keys.DROPPED), share)
    raise TaskError(f"the simulator lost its connection in each of {lost} episodes in a row")


def play_in_windows(
    env: TaskEnv, policy: Policy, explore: bool, lasting: Lasting, window: int
) -> Iterator[TensorDictBase]:
    """The episodes of `play`, a window at a time, so that long ones need no more memory."""
    with acting(explore):
        player = started(env, policy, lasting)
    while not player.over:
        with acting(explore):
            batch = player.rows(window, windowed=True)
            player.over = player.over or not player.at.running.any()
        yield as_tensordict(batch)
    lasting.state = lasting_part(policy, player.at.state)
