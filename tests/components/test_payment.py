"""GIN's peer payment: worked values, and that no lie earns what the truth does."""

import pytest
import torch
from support import collected
from torch.testing import assert_close

from commrl.components import PeerPayment
from commrl.components.payment import peer_prices
from commrl.core import keys


def truthful(agents, steps=4000):
    """Noisy views of one slowly changing signal."""
    signal = torch.randn(steps + 4, 1, 3).unfold(0, 5, 1).mean(-1) * 2
    return (signal + torch.randn(steps, agents, 3)).sigmoid()


def test_a_price_is_how_well_a_sender_matches_the_median():
    # Offsets from each sender's mean are ±(1, 1, 2), so the covariances with the others are 1 · 3,
    # 1 · 3 and 2 · 2, and the second moments 1, 1 and 4. The slack is 0.01 · 1².
    report = torch.tensor([[1.0, 1.0, 2.0], [-1.0, -1.0, -2.0]]).unsqueeze(-1) + 0.5
    sent = torch.ones(2, 3, 1, dtype=torch.bool)
    price = torch.tensor([[1.0], [1.0], [(1 - 1 / (16 + 9 + 0.01)) * (1 - 9 / (16 + 1 + 0.01))]])
    assert_close(peer_prices(report, sent), price)
    paid, bonus = PeerPayment(0.1).compute(report.requires_grad_(), sent, sent)
    assert_close(paid, (price - price.mean()).expand(2, 3, 1))
    assert_close(bonus, 0.1 * paid)
    assert not bonus.requires_grad


LIES = {
    "constant": lambda true: torch.ones_like(true),
    "random": torch.rand_like,
    "inverted": lambda true: 1 - true,
    "echoing": lambda true: true[:, :-2].mean(1, True).roll(1, 0).expand_as(true),
    "shifted": lambda true: true + 0.3,
    "exaggerated": lambda true: true.round(),
}


@pytest.mark.parametrize(("agents", "liars"), [(3, 1), (5, 2)])
@pytest.mark.parametrize("lie", LIES.values(), ids=LIES)
def test_every_lie_earns_less_than_the_truth(lie, agents, liars):
    report = truthful(agents)
    everyone = torch.ones(*report.shape[:2], 1, dtype=torch.bool)
    honest = PeerPayment(1).compute(report, everyone, everyone)[0].mean(0)
    report[:, -liars:] = lie(report)[:, -liars:]
    paid = PeerPayment(1).compute(report, everyone, everyone)[0].mean(0)
    assert honest.abs().max() < 0.002
    # The signal changes slowly, so the echo comes closest.
    assert paid[-liars:].max() < -0.002 and paid[:-liars].mean() > 0


@pytest.mark.parametrize("agents", [1, 2, 3, 10])
@pytest.mark.parametrize("chance", [0, 0.6])
def test_it_sums_to_zero_and_never_pays_for_silence(agents, chance):
    report, alive = truthful(agents, 300), torch.rand(300, agents, 1) < 0.7
    sent = torch.rand(300, agents, 1) < chance
    paid = PeerPayment(1).compute(report, sent, alive)[0]
    assert paid.sum(-2).abs().max() < 1e-5 and not paid[~alive].any()
    assert (paid[~sent] <= 0).all() and peer_prices(report, sent).min() >= 0


def test_padding_moves_no_price():
    settings = {"env.size": 3, "train.envs": 32, "message.rounds": 1}
    _, _, policy, episodes = collected("gin", "predator-prey/easy", settings)
    valid, seen = episodes[keys.VALID][..., 0], policy.unroll(episodes, [keys.MESSAGE, keys.SENT])
    assert not valid[:, :-1].all()
    real = (seen[keys.MESSAGE][valid], seen[keys.SENT][valid], episodes[keys.ALIVE][valid])
    expected = PeerPayment(1).compute(*real)[0].detach()
    assert_close(episodes[keys.SYNCHRONY][valid], expected, atol=1e-4, rtol=0)
