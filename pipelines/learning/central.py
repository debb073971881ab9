"""The networks that read the global state. They serve training only, and are in no policy."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import QMixer

from commrl.components.layers import AgentLinear
from commrl.components.standardiser import Standardiser
from commrl.core import keys
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config


class StateStandardiser(Standardiser):
    """A `Standardiser` of the global state. A run adapts each one that its loss holds."""


def adapt_to_states(modules: Iterable[Any], episodes: TensorDictBase) -> None:
    """Show a collection's states to each `StateStandardiser` among `modules`."""
    for module in modules:
        if isinstance(module, StateStandardiser):
            module.adapt(episodes[keys.STATE][episodes[keys.VALID].squeeze(-1)])


class ScaledQMixer(QMixer):
    """QMIX's mixer: TorchRL's `QMixer`, on the state divided by the task's bound for it.

    Maps the agents' values, `[*B, N, 1]`, and the state, `[*B, S]`, to the team's value,
    `[*B, 1]`. It starts close to their sum. `width` is that of the mixing layer. With
    `standardise`, the state is also standardised.
    """

    state_bound: Tensor

    def __init__(self, env: TaskEnv, width: int, standardise: bool = False) -> None:
        state = env.observation_spec[keys.STATE]
        super().__init__(state.shape[1:], width, env.n_agents, env.device)
        self.register_buffer("state_bound", _state_bound(env))
        self.standardiser = _standardiser(env, standardise)
        # At default scale the mixer's own noise dwarfs the rewards, and it learns to ignore the
        # agents before they learn anything. So it starts near VDN's sum.
        with torch.no_grad():
            for layer in (self.hyper_w_1, self.hyper_w_final, self.hyper_b_1, self.V[-1]):
                layer.weight.mul_(0.1)
                layer.bias.mul_(0.1)
            self.hyper_w_1.bias.add_(width**-0.5)
            self.hyper_w_final.bias.add_(width**-0.5)

    def mix(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        """`QMixer.mix`, with the hypernetworks' first layers fused into one product."""
        layers = (self.hyper_w_1, self.hyper_b_1, self.hyper_w_final, self.V[0])
        weight, bias = (
            torch.cat([getattr(x, name) for x in layers]) for name in ("weight", "bias")
        )
        hyper = nn.functional.linear(self.standardiser(state / self.state_bound), weight, bias)
        first, bias, last, state_value = hyper.split([layer.out_features for layer in layers], -1)
        weighed = first.abs().unflatten(-1, (self.n_agents, -1)) * chosen_action_value
        hidden = nn.functional.elu(weighed.sum(-2) + bias)
        return (hidden * last.abs()).sum(-1, keepdim=True) + self.V[2](state_value.relu())


class CentralCritic(nn.Module):
    """A centralised critic, whose output is added to each agent's own estimate of its value.

    `width` is that of the policy's `HIDDEN`, and of the critic's one hidden layer. With
    `standardise`, the state is standardised.
    """

    state_bound: Tensor

    def __init__(self, env: TaskEnv, width: int, standardise: bool = False) -> None:
        super().__init__()
        self.register_buffer("state_bound", _state_bound(env))
        self.standardiser = _standardiser(env, standardise)
        self.from_state = nn.Linear(len(self.state_bound), width)
        self.from_memory = AgentLinear(width, width, bias=False)
        self.out = AgentLinear(width, 1, gain=0.1)

    def forward(self, hidden: Tensor, state: Tensor) -> Tensor:
        """`hidden` `[*B, N, width]`, `state` `[*B, S]` -> `[*B, N, 1]`."""
        shared = self.from_state(self.standardiser(state / self.state_bound)).unsqueeze(-2)
        return self.out((shared + self.from_memory(hidden)).relu())


def critic_for(config: Config, env: TaskEnv) -> CentralCritic | None:
    """A `CentralCritic`, or None if `pg.critic` is "local": the policy's head has that one."""
    if config.pg.critic == "local":
        return None
    return CentralCritic(env, config.model.width, config.model.standardise).to(env.device)


def _state_bound(env: TaskEnv) -> Tensor:
    size = env.observation_spec[keys.STATE].shape[1:]
    return torch.full(size, float(env.task.state_high), device=env.device)


def _standardiser(env: TaskEnv, wanted: bool) -> nn.Module:
    size = env.observation_spec[keys.STATE].shape[-1]
    return StateStandardiser(size).to(env.device) if wanted else nn.Identity()
