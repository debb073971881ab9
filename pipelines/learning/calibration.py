"""Keeping a policy's thresholds in step with its weights."""

from typing import Any

import torch
from tensordict import TensorDictBase

from commrl.pipelines.learning.episodes import from_state, padded, to_state, trimmed
from commrl.pipelines.policy.policy import Policy, acting_mask

# Living agents' steps in the window: enough to place a 10% quantile within about 0.3 points.
SAMPLES = 8192
MAX_EPISODES = 1024


class Calibration:
    """Adapts a policy to a window of recent episodes.

    Scoring the window again each time, rather than averaging old quantiles, leaves no lag
    behind a score that decays as it trains.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._keys = policy, policy.adapts_from()
        self._window: TensorDictBase | None = None

    def update(self, episodes: TensorDictBase) -> None:
        """Call after learning from `episodes`, and before the next collection."""
        if not self._keys:
            return
        recent = episodes.select(*self._keys, strict=False)
        if self._window is not None:
            older = self._window.to(episodes.device)
            recent = torch.cat([padded(recent, older.shape[1]), padded(older, recent.shape[1])])
        samples = acting_mask(recent).flatten(1).sum(1).cumsum(0)
        self._window = trimmed(recent[: min(int((samples < SAMPLES).sum()) + 1, MAX_EPISODES)])
        self._policy.adapt(self._window)

    def state_dict(self) -> dict[str, Any]:
        return {"window": to_state(self._window)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = from_state(state["window"])
