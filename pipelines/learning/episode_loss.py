"""What all losses share."""

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from commrl.core import keys
from commrl.core.keys import Key
from commrl.pipelines.config.sections import Train
from commrl.pipelines.learning import guesses
from commrl.pipelines.learning.returns import masked_mean
from commrl.pipelines.policy.fusion import OnSteps
from commrl.pipelines.policy.packing import Unrolled
from commrl.pipelines.policy.policy import Policy, acting_mask


class EpisodeLoss(LossModule):
    """A loss on collected episodes [B, T + 1]. The sum of its `loss_*` outputs is minimised."""

    needs: tuple[Key, ...]  # from the policy

    def __init__(self, policy: Policy, train: Train) -> None:
        super().__init__()
        for key in self.needs:
            policy.require(
                key, type(self).__name__, "; the head follows --learner, so name this loss's"
            )
        self.policy, self.returns, self.on_steps = policy, train, OnSteps(policy)

    def forward(self, episodes: TensorDictBase) -> TensorDictBase:
        wanted = [*self.needs, keys.AUX_LOSS, keys.STATE_GUESS, keys.OBSERVATION_GUESS]
        packing = self.policy.packing(episodes)
        outputs = self.policy.unroll_packed(packing, wanted, self.returns.cut_gradients)
        terms = self.terms(episodes, outputs)
        if keys.AUX_LOSS in outputs:
            terms["loss_aux"] = masked_mean(outputs[keys.AUX_LOSS], acting_mask(episodes))
        if keys.STATE_GUESS in outputs:
            error = guesses.state_error(outputs[keys.STATE_GUESS], episodes)
            terms["loss_state"] = self.returns.guess_state * error
        if keys.OBSERVATION_GUESS in outputs:
            error = guesses.observation_error(outputs[keys.OBSERVATION_GUESS], episodes)
            terms["loss_observations"] = self.returns.guess_observations * error
        return TensorDict(terms)

    def terms(self, episodes: TensorDictBase, outputs: Unrolled) -> dict[str, Tensor]:
        """The learner's own losses and diagnostics, from the unrolled `needs`."""
        raise NotImplementedError
