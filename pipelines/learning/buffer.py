"""Replay of whole episodes."""

from typing import Any

from tensordict import TensorDict, TensorDictBase, pad
from torchrl.data import LazyTensorStorage, ReplayBuffer

from commrl.core import keys
from commrl.core.devices import require_room
from commrl.envs import TaskEnv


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
        newest = episodes[-self.storage.max_size :]
        return super().extend(pad(newest, [0, 0, 0, self._steps - episodes.shape[1]]))

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        episodes = super().sample(batch_size)
        return episodes[:, : int(episodes[keys.VALID].any(0).sum()) + 1]

    def state_dict(self) -> dict[str, Any]:
        """The filled part only, where TorchRL's own would hold the whole capacity."""
        filled = dict(self[:].items(True, True)) if len(self) else {}
        return {"episodes": filled, "writer": self.writer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.empty()
        if filled := state["episodes"]:
            super().extend(TensorDict(filled, filled[keys.VALID].shape[:2]))
        self.writer.load_state_dict(state["writer"])
