"""Training a learned liar, beside any learner or none."""

from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Adam

from commrl.components import masked_mean
from commrl.components.heads import ILLEGAL
from commrl.components.liars import LearnedLiar, is_liar
from commrl.components.trust import EVIDENCE, SCORED, Judge
from commrl.core import choices, keys
from commrl.core.errors import DivergedError
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.config.sections import PolicyGradient
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.central import CentralCritic, adapt_to_states
from commrl.pipelines.learning.returns import standardised
from commrl.pipelines.policy.policy import Policy, acting_mask

CRITIC_LR = 1e-2
PRICE_RATE, MAX_PRICE = 0.1, 100.0


class LiarTrainer:
    """The policy gradient of the team's actions on the liar's reward, taken through the channel.

    The liar differentiates its victims, so it is as strong as one with a copy of their weights.
    Against reliability weights it also pays a price for suspicion, which rises until it keeps
    within `liars.stealth`. No gradient reaches the team.
    """

    def __init__(self, policy: Policy, config: Config, env: TaskEnv) -> None:
        self._policy, self._settings = policy, config.liars
        self._liar = next(m for m in policy.modules() if isinstance(m, LearnedLiar))
        self._returns = replace(config.train, td_lambda=0.9, task_weight=1.0)
        self._stealthy = config.defence.reliability and config.liars.stealth is not None
        self.critic = CentralCritic(env, config.model.width, config.model.standardise).to(
            env.device
        )
        groups = [
            {"params": list(self._liar.parameters()), "lr": config.liars.lr},
            {"params": list(self.critic.parameters()), "lr": CRITIC_LR},
        ]
        self.optimizer, self.price = Adam(groups, fused=True), 0.01

    def set_progress(self, progress: float) -> None:
        if self._settings.frozen_team:
            self.optimizer.param_groups[0]["lr"] = self._settings.lr * min(1, 2.1 - 2 * progress)

    def step(self, episodes: TensorDictBase) -> dict[str, float]:
        """One update on fresh episodes, before the team's own."""
        adapt_to_states(self.critic.modules(), episodes)
        weights = list(self._liar.requires_grad_(True).parameters())
        try:
            losses, value_loss, suspicion = self._losses(episodes)
            gradients = [
                torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
                for loss in losses
            ]
        finally:
            self._liar.requires_grad_(False)
        for weight, each in zip(weights, zip(*gradients, strict=True), strict=True):
            # Liars who play for themselves each have a slice of every weight.
            own = [gradient[liar] for liar, gradient in enumerate(each)]
            weight.grad = torch.stack(own) if len(each) > 1 else each[0]
        value_loss.backward()
        if not nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            raise DivergedError("training diverged: the liar's gradient is not finite")
        self.optimizer.step()
        self.optimizer.zero_grad()
        figures = {"liar_value_loss": value_loss.item()}
        if self._stealthy:
            over = (suspicion.detach() - (self._settings.stealth or 0)).clamp(-1, 1)
            self.price = min(self.price * (PRICE_RATE * over).exp().item(), MAX_PRICE)
            figures["liar_suspicion"] = suspicion.item()
        return figures

    def _losses(self, episodes: TensorDictBase) -> tuple[list[Tensor], Tensor, Tensor]:
        wanted = [keys.LOG_PROB, keys.ACTION_VALUE, keys.HIDDEN]
        if self._stealthy:
            wanted += [EVIDENCE, SCORED]
        greed = self._settings.greed if self._policy.writes(keys.SYNCHRONY) else 0
        if greed:
            wanted.append(keys.SYNCHRONY)
        outputs = self._policy.unroll(episodes, wanted)
        acted, slots = acting_mask(episodes)[:, :-1], self._settings.slots
        value = self.critic(outputs[keys.HIDDEN].detach(), episodes[keys.STATE])
        advantage, target = advantages(
            episodes.exclude(keys.BONUS), value, self._returns, PolicyGradient(normalise=False)
        )
        advantage = advantage * acted
        if self._settings.goal == "harm":
            gains = -advantage[..., ~is_liar(acted, slots)[:, 0], :].mean(-2, keepdim=True)
        else:
            gains = advantage[..., slots, :]
            gains = gains.mean(-2, keepdim=True) if self._liar.collude else gains
        valid = episodes[keys.VALID][:, :-1]
        joint = (_log_prob(outputs, episodes)[:, :-1] * acted).sum(-2)
        suspicion = self._suspicion(outputs, acted) if self._stealthy else joint.new_zeros(())
        cost = self.price * suspicion
        if greed:
            lying = acted & is_liar(acted, slots)
            cost = cost - greed * masked_mean(outputs[keys.SYNCHRONY][:, :-1], lying)
        losses = [
            cost - masked_mean(standardised(gain, valid) * joint, valid)
            for gain in gains.unbind(-2)
        ]
        return losses, masked_mean((value[:, :-1] - target).square(), acted), suspicion

    def _suspicion(self, outputs: dict[Key, Tensor], acted: Tensor) -> Tensor:
        """How strange the liars look to the honest receivers, in tolerances."""
        scored = (outputs[SCORED][:, :-1] & acted).unsqueeze(-1)
        mean = (outputs[EVIDENCE][:, :-1] * scored).sum((0, 1)) / scored.sum((0, 1)).clamp(min=1)
        judge = next(module for module in self._policy.modules() if isinstance(module, Judge))
        slots = self._settings.slots
        return judge.suspicion(mean)[~is_liar(acted, slots)[:, 0], slots].mean()

    def state_dict(self) -> dict[str, Any]:
        critic, optimizer = self.critic.state_dict(), self.optimizer.state_dict()
        return {"critic": critic, "optimizer": optimizer, "price": self.price}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.critic.load_state_dict(state["critic"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.price = state["price"]


def _log_prob(outputs: dict[Key, Tensor], episodes: TensorDictBase) -> Tensor:
    """Of each agent's draws. A greedy team has none, so a softmax of its values stands in."""
    if keys.ACTION_VALUE not in outputs:
        return outputs[keys.LOG_PROB]
    value, legal = outputs[keys.ACTION_VALUE], episodes[keys.ACTION_MASK]
    below_best = value - value.amax(-1, keepdim=True)
    scale = -masked_mean(below_best.detach(), legal & acting_mask(episodes)).clamp(max=-1e-8)
    logits = (below_best / scale).where(legal, ILLEGAL)
    action = episodes[keys.ACTION]
    return choices.taken(choices.log_softmax(logits, choices.parts_of(action, logits)), action)
