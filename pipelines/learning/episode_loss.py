"""What all losses share."""

import copy
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from commrl.components import Loss, masked_mean
from commrl.core import choices, keys
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.pipelines.config.sections import Train
from commrl.pipelines.policy.graph import name_of
from commrl.pipelines.policy.packing import Packing, Unrolled
from commrl.pipelines.policy.policy import Policy, acting_mask
from commrl.pipelines.speed.on_steps import OnSteps


class EpisodeLoss(LossModule):
    """The base of the learners' losses, on collected batches `[B, T + 1]`.

    A subclass lists the policy's keys that it `needs`, and defines `terms`.
    """

    needs: tuple[Key, ...]  # the keys that `terms` reads from the policy
    lagged_needs: tuple[Key, ...] = ()  # and those from `target_policy`, an older copy

    def __init__(self, policy: Policy, train: Train) -> None:
        super().__init__()
        for key in self.needs:
            policy.require(
                key,
                type(self).__name__,
                "; the head and the loss must suit the same learner, so check --learner",
            )
        self.policy, self.returns, self.on_steps = policy, train, OnSteps(policy)
        if self._wanted(lagged=True):
            self.target_policy = copy.deepcopy(policy).requires_grad_(False)

    def set_progress(self, progress: float) -> None:
        """Refresh the lagged copy before each collection, unless the learner does so itself."""
        if self._wanted(lagged=True) and not self.lagged_needs:
            self.target_policy.load_state_dict(self.policy.state_dict())

    def forward(self, episodes: TensorDictBase) -> TensorDictBase:
        """Return named scalars for `episodes`. The sum of those named `loss_*` is to be minimised.

        They include `loss_aux`, the mean of any `AUX_LOSS`, and those of the policy's `Loss` parts.
        """
        packing, cut = self.policy.packing(episodes), self.returns.cut_gradients
        outputs = self.policy.unroll_packed(packing, self._wanted(lagged=False), cut)
        if self._wanted(lagged=True):
            outputs.lagged = self.lagged(packing)
        terms = self.terms(episodes, outputs)
        if keys.AUX_LOSS in outputs:
            terms["loss_aux"] = masked_mean(outputs[keys.AUX_LOSS], acting_mask(episodes))
        for part in self.policy.graph.losses:
            for name, figure in self._figures(part, outputs).items():
                if terms.setdefault(name, figure) is not figure:
                    raise InputError(f"{name_of(part)} gives {name}, whose name is taken")
        return TensorDict(terms)

    def terms(self, episodes: TensorDictBase, outputs: Unrolled) -> dict[str, Tensor]:
        """The learner's own losses and diagnostics, from the unrolled `needs`."""
        raise NotImplementedError

    @torch.no_grad()
    def lagged(self, packing: Packing) -> Unrolled:
        """The outputs of `target_policy`, with no gradient."""
        return self.target_policy.unroll_packed(packing, self._wanted(lagged=True))

    def _wanted(self, lagged: bool) -> list[Key]:
        read = [keys.path(key) for part in self.policy.graph.losses for key in part.reads]
        own = [key[1:] if lagged else key for key in read if (key[0] == keys.LAGGED) == lagged]
        wanted = [*self.lagged_needs] if lagged else [*self.needs, keys.AUX_LOSS]
        return list(
            dict.fromkeys(wanted + [self.policy.head if k == keys.GREEDY else k for k in own])
        )

    def _figures(self, part: Loss, outputs: Unrolled) -> dict[str, Tensor]:
        episodes, name = outputs.packing.episodes, name_of(part)
        inputs = [self._read(key, outputs) for key in part.reads]
        for key in (key for key, value in zip(part.reads, inputs, strict=True) if value is None):
            raise InputError(f"{name} reads {keys.name(key)}, which neither policy nor task writes")
        if not isinstance(figures := part.compute(*inputs), dict):
            raise InputError(f"{name} must return named figures, as in {{'loss_mine': error}}")
        acted, means = acting_mask(episodes), {}
        for label, value in figures.items():
            if value.ndim and (value.ndim < 3 or value.shape[:3] != acted.shape[:3]):
                raise InputError(
                    f"{name} gave {label} as {list(value.shape)}; it must be one number, or "
                    f"start with {list(acted.shape[:3])}"
                )
            mean = masked_mean(value.reshape(*acted.shape[:3], -1), acted) if value.ndim else value
            means[label] = mean.float() if label.startswith("loss") else mean.float().detach()
        return means

    def _read(self, key: Key, outputs: Unrolled) -> Any:
        episodes = outputs.packing.episodes
        if keys.path(key)[0] == keys.LAGGED and outputs.lagged is not None:
            return self._read(keys.path(key)[1:], outputs.lagged)
        if key == keys.ACTING:
            return acting_mask(episodes)
        if key in (keys.TAKEN, keys.GREEDY):
            action, legal = episodes[keys.ACTION], episodes[keys.ACTION_MASK]
            if key == keys.GREEDY:
                scores = outputs[self.policy.head].detach()
                parts = choices.parts_of(action, legal)
                action = scores if action.is_floating_point() else choices.best(scores, parts)
            return action if action.is_floating_point() else choices.one_hot(action, legal)
        return outputs[key] if key in outputs else episodes.get(key, None)
