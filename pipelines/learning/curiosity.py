"""A reason to explore, for a team that has found next to no reward.

A bonus goes to an agent that reaches an observation which is new, by random network distillation
(Burda et al., 2019). It is no part of the policy, so every method gets it, and no export holds it.
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import Adam

from commrl.components import StandardisingEncoder
from commrl.components.novelty import PredictionError
from commrl.core import keys
from commrl.core.compact import Observation
from commrl.core.devices import same_draws
from commrl.envs.tasks.base import Task
from commrl.pipelines.policy.policy import acting_mask

ENOUGH = 32  # after this many rewarded episodes, the bonus ends for good
WIDTH, LR = 32, 3e-3
SAMPLES = 4096  # of a collection's observations, to learn from


class EarlyCuriosity(nn.Module):
    """Adds a `BONUS` to collections with no rewarded episode. Its deviation falls from `weight`.

    An episode counts as rewarded if any reward in it differs from the usual one, which is the
    first collection's median. So a constant cost for each step counts as no reward.
    """

    usual: Tensor
    rewarded: Tensor  # the number of such episodes so far

    def __init__(self, task: Task, weight: float) -> None:
        super().__init__()
        self._weight, self._progress = weight, 0.0
        # A run that never needs the bonus then draws the same numbers as one without it.
        with same_draws(task.device):
            self.features = StandardisingEncoder(task.obs_size, WIDTH, relu=False, image=task.image)
            self.error = PredictionError(WIDTH, WIDTH, LR, weight_decay=0)
        self.register_buffer("usual", torch.tensor(torch.nan))
        self.register_buffer("rewarded", torch.tensor(0))
        self.to(task.device).features.requires_grad_(False)
        self._optimizer = Adam(self.error.predictor.parameters(), LR)

    def set_progress(self, progress: float) -> None:
        self._progress = progress

    def forward(self, episodes: TensorDictBase) -> TensorDictBase:
        """A shallow copy with the bonus, or `episodes` themselves once it has ended."""
        if self.rewarded >= ENOUGH:
            return episodes
        reward, acting = episodes[keys.after(keys.REWARD)], acting_mask(episodes)
        if self.usual.isnan():
            self.usual.copy_(reward[acting].median())
        found = ((reward != self.usual) & acting).flatten(1).any(1).sum()
        if self.rewarded.add_(found) >= ENOUGH:
            return episodes
        # An action earns the novelty of the observation that it leads to.
        arrived = (acting[:, :-1] & episodes[keys.ALIVE][:, 1:]).squeeze(-1)
        bonus = torch.zeros_like(arrived, dtype=torch.float)
        # Beside a bonus at every step, one rare reward would go unnoticed.
        if not found and arrived.any():
            novelty = self._novelty(episodes[keys.OBSERVATION][:, 1:][arrived])
            bonus[arrived] = self._weight * (1 - self._progress) * novelty
        bonus = pad(bonus.unsqueeze(-1), [0, 0, 0, 0, 0, 1])
        return episodes.copy().set(keys.BONUS, bonus + episodes.get(keys.BONUS, 0))

    def _novelty(self, observations: Observation) -> Tensor:
        """Score `[count, ...]` observations, and then get used to them."""
        sample = slice(None, None, 1 + len(observations) // SAMPLES)
        self.features.adapt(observations[sample])
        features = self.features.compute(observations)
        with torch.no_grad():
            errors = self.error.compute(features)[0].squeeze(-1)
        self.error.compute(features[sample])[0].mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        # With a mean of zero, the bonus is no reason to make an episode longer or shorter.
        deviation, mean = torch.std_mean(errors, correction=0)
        return (errors - mean) / (deviation + 1e-3 * mean + 1e-12)

    def get_extra_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
