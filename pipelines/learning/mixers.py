"""QMIX's mixer, fitted to a task."""

import torch
from torch import Tensor
from torchrl.modules import QMixer

from commrl.core import keys
from commrl.envs import TaskEnv


class ScaledQMixer(QMixer):
    """TorchRL's `QMixer` on the state divided by its bound; Blocker's runs up to 27."""

    state_bound: Tensor

    def __init__(self, env: TaskEnv, width: int) -> None:
        state = env.observation_spec[keys.STATE]
        super().__init__(state.shape[1:], width, env.n_agents, env.device)
        self.register_buffer("state_bound", state.high[0].clone())
        # At default scale the mixer's own noise dwarfs the rewards, and it learns to ignore the
        # agents before they learn anything. So it starts near VDN's sum.
        with torch.no_grad():
            for layer in (self.hyper_w_1, self.hyper_w_final, self.hyper_b_1, self.V[-1]):
                layer.weight.mul_(0.1)
                layer.bias.mul_(0.1)
            self.hyper_w_1.bias.add_(width**-0.5)
            self.hyper_w_final.bias.add_(width**-0.5)

    def mix(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        return super().mix(chosen_action_value, state / self.state_bound)
