"""GIN's payment: a zero-sum reward for each report, by peer prediction or by the paper's rule."""

import torch
from torch import Tensor

from commrl.components.part import Part
from commrl.components.scoring import Rule, bernoulli_score, gaussian_score
from commrl.components.validator import gaussian, pooled_gaussian
from commrl.core import keys

NEGLIGIBLE = 0.01  # the slack in `peer_prices`, as a share of a report's total variance squared


def zero_sum(score: Tensor, alive: Tensor) -> Tensor:
    """u_i = s_i - mean s over the living, and 0 for the dead. All are `[*B, N, 1]`."""
    score = score * alive
    return (score - score.sum(-2, keepdim=True) / alive.sum(-2, keepdim=True).clamp(min=1)) * alive


def synchrony(
    report: Tensor, sent: Tensor, alive: Tensor, rule: Rule = "log", continuous: bool = False
) -> Tensor:
    """The paper's payment: s_i scores z_i against the consensus, by its bits or by its mean.

    report `[*B, N, D]`, sent and alive `[*B, N, 1]` bool -> `zero_sum(s)`, `[*B, N, 1]`.
    The paper's Eq. 10 scores the consensus itself, which would make every u_i zero.
    """
    offset = (report - 0.5) * (sent & alive)
    if continuous:
        score = gaussian_score(rule, *gaussian(offset), pooled_gaussian(offset, alive)[0])
    else:
        agreement = torch.where(offset.sum(-2, keepdim=True) >= 0, offset, -offset)
        score = bernoulli_score(rule, 0.5 + agreement)
    return zero_sum(score.mean(-1, keepdim=True), alive)


def peer_prices(report: Tensor, sent: Tensor) -> Tensor:
    """What one report of each sender is worth, from 0 to 1, judged over all the given steps.

    Two matrices describe a sender: the covariance of its reports with the sum of the others', and
    their second moment about the team's usual report. The price is the product of how well each
    matches the senders' median. So it is 1 only for a sender who is like its peers, and about 0 for
    reports that say nothing about theirs.

    report `[*B, N, D]`, sent `[*B, N, 1]` bool -> `[N, 1]`
    """
    report, sent = (x.reshape(-1, *x.shape[-2:]) for x in (report, sent))
    count, spoke = sent.sum(0).clamp(min=1), sent.any(0)

    def moment(first: Tensor, second: Tensor) -> Tensor:
        return torch.einsum("snd,sne->nde", first, second).flatten(1) / count

    usual = (report * sent).sum(0) / count
    news, offset = (report - usual) * sent, (report - _median(usual, spoke)) * sent
    # A liar can cancel the honest reports in the sum. Their covariances, near 0, must still match.
    variance = _median(news.square().sum((0, 2))[:, None] / count, spoke)
    slack = NEGLIGIBLE * variance.square()
    shared = _match(moment(news, news.sum(-2, keepdim=True) - news), spoke, slack)
    return shared * _match(moment(offset, offset), spoke, slack)


def _match(each: Tensor, counted: Tensor, slack: Tensor) -> Tensor:
    """`1 - |C_i - C|² / (|C_i|² + |C|² + slack)` for each row C_i and their median C, `[N, 1]`."""
    typical = _median(each, counted)
    size = each.square().sum(-1, keepdim=True) + typical.square().sum() + slack
    # A negative price would pay an honest agent with an unusual role to keep silent.
    return (1 - (each - typical).square().sum(-1, keepdim=True) / size.clamp(min=1e-20)).relu()


def _median(values: Tensor, counted: Tensor) -> Tensor:
    """`[N, D]` -> `[D]`, over the rows where `counted` `[N, 1]` is True; zeros if it never is."""
    ordered, total = values.where(counted, torch.inf).sort(0).values, counted.sum()
    middle = torch.stack([(total - 1) // 2, total // 2]).clamp(min=0)
    return ordered.index_select(0, middle).mean(0).where(total > 0, 0)


class Payment(Part):
    """Base of the parts that write `synchrony`, and `weight` times it as a `bonus`, `[*B, N, 1]`.

    They read `message`, `sent` and `alive`. The payment is computed centrally from what was sent,
    so it sums to zero whatever a channel loses. No gradient passes through the bonus.
    """

    def __init__(self, weight: float) -> None:
        super().__init__([keys.MESSAGE, keys.SENT, keys.ALIVE], [keys.SYNCHRONY, keys.BONUS])
        self.weight = weight

    def compute(self, report: Tensor, sent: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        paid = self.pay(report, sent.bool() & alive, alive)
        return paid, self.weight * paid.detach()

    def pay(self, report: Tensor, sent: Tensor, alive: Tensor) -> Tensor:
        """Each agent's payment, `[*B, N, 1]`."""
        raise NotImplementedError


class Synchrony(Payment):
    """Pay `synchrony`, as the paper does: for confident agreement with the step's consensus."""

    def __init__(self, weight: float, rule: Rule = "log", continuous: bool = False) -> None:
        super().__init__(weight)
        self.rule, self.continuous = rule, continuous

    def pay(self, report: Tensor, sent: Tensor, alive: Tensor) -> Tensor:
        return synchrony(report, sent, alive, self.rule, self.continuous)


class PeerPayment(Payment):
    """Pay each report its sender's `peer_prices`, judged over the whole collection.

    No single action or report moves a price, so the payment teaches only whether to speak. An agent
    loses nothing by reporting what it alone has seen.
    """

    pools_steps = True

    def pay(self, report: Tensor, sent: Tensor, alive: Tensor) -> Tensor:
        return zero_sum(peer_prices(report, sent) * sent, alive)
