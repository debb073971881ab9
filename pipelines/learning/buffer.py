"""Replay of whole episodes."""

from typing import Any

from tensordict import TensorDictBase
from torchrl.data import LazyTensorStorage, ReplayBuffer

from commrl.core import keys
from commrl.core.devices import require_room
from commrl.envs import TaskEnv
from commrl.pipelines.learning.episodes import from_state, padded, to_state, trimmed


class EpisodeBuffer(ReplayBuffer):
    """The last `capacity` episodes, padded to the horizon. A sample is cut to its longest."""

    def __init__(self, env: TaskEnv, capacity: int, batch_size: int) -> None:
        self._steps = env.horizon + 1
        # 64 bytes an agent covers the action, the reward and the policy's stored draws.
        step = env.observation_spec[0].zero().bytes() + 64 * env.n_agents
        require_room("q.buffer", capacity, step * self._steps, env.device)
        super().__init__(
            storage=LazyTensorStorage(capacity, device=env.device), batch_size=batch_size
        )

    def extend(self, episodes: TensorDictBase) -> Any:
        episodes = padded(episodes[-self.storage.max_size :], self._steps)
        if not self.storage.initialized:  # a faulty channel's draws may be more than was allowed
            size = episodes.bytes() // len(episodes)
            require_room("q.buffer", self.storage.max_size, size, episodes[keys.VALID].device)
        return super().extend(episodes)

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        return trimmed(super().sample(batch_size))

    def state_dict(self) -> dict[str, Any]:
        """The filled part only, where TorchRL's own would hold the whole capacity."""
        filled = self[:] if len(self) else None
        return {"episodes": to_state(filled), "writer": self.writer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.empty()
        if (filled := from_state(state["episodes"])) is not None:
            super().extend(filled)
        self.writer.load_state_dict(state["writer"])
