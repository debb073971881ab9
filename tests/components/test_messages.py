"""The channel, the aggregators and GIN's validator, against worked values."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from commrl import components
from commrl.components.aggregators import mean_inbox
from commrl.components.payment import synchrony
from commrl.components.reports import LOGIT, NOISE
from commrl.core import keys


def column(*values):
    return torch.tensor(values)[:, None]


def broadcast(message, sent, alive=(True, True, True), salience=None):
    payload = {keys.MESSAGE: message} | ({} if salience is None else {keys.SALIENCE: salience})
    given = payload | {keys.SENT: column(*sent), keys.ALIVE: column(*alive)}
    return components.BroadcastChannel(list(payload))(TensorDict(given))


def test_the_channel_drops_the_silent_and_the_dead_and_counts_every_value():
    result = broadcast(torch.ones(3, 4), (True, False, True), (True, True, False), torch.ones(3, 1))
    assert result[keys.DELIVERED].tolist() == [[True, False, False]]
    assert result[keys.received(keys.MESSAGE)].sum(-1).tolist() == [[4, 0, 0]]
    assert result[keys.BITS].flatten().tolist() == [(4 + 1) * 32, 0, 0]


@pytest.mark.parametrize(
    ("sent", "include_own", "expected"),
    [
        ((True, True, False), False, (6.0, 2.0, 4.0)),  # 0 and 1 hear each other; 2 hears both
        ((True, True, False), True, (4.0, 4.0, 4.0)),
        ((True, False, False), False, (0.0, 2.0, 2.0)),
        ((False, False, False), True, (0.0, 0.0, 0.0)),
    ],
)
def test_mean(sent, include_own, expected):
    result = components.MeanInbox(include_own)(broadcast(column(2.0, 6.0, 100.0), sent))
    assert_close(result[keys.INBOX], column(*expected))


def test_mean_over_separate_links():
    delivered = torch.tensor([[1, 1, 1], [0, 1, 1], [0, 0, 1]]).bool()
    received = column(2.0, 6.0, 10.0) * delivered[..., None]
    assert_close(mean_inbox(received, delivered, include_own=False), column(8.0, 10.0, 0.0))


@pytest.mark.parametrize(
    ("sent", "count_silent", "expected"),
    [
        ((True, True, False), False, (1 * 2 + 3 * 6) / 4),
        ((True, True, False), True, (1 * 2 + 3 * 6) / 5),  # the silent agent adds e⁰ below
        ((False, False, False), False, 0.0),
    ],
)
def test_importance_attention(sent, count_silent, expected):
    heard = broadcast(column(2.0, 6.0, 100.0), sent, salience=column(0, math.log(3), 50))
    result = components.ImportanceAttention(count_silent=count_silent)(heard)
    assert_close(result[keys.INBOX], torch.full((3, 1), expected))


def test_consensus_counts_a_closed_gate_as_a_half_and_skips_the_dead():
    # p = (0.9 + 0.5) / 2 = 0.7, so d = 0.2 and 4 n d = 1.6.
    heard = broadcast(column(0.9, 0.1, 0.0), (True, False, True), (True, True, False))
    result = components.Consensus(gain=4)(heard.clone())
    assert_close(result[keys.CONSENSUS], torch.full((3, 1), 0.2))
    assert_close(result[keys.INBOX], torch.full((3, 1), 1.6))
    assert_close(components.Consensus(centred=False)(heard)[keys.INBOX], torch.full((3, 1), 0.7))


def test_synchrony_pays_the_log_score_less_its_mean():
    # z = (.9, 0), (.2, .4), (.5, .5) gives p = (.53, .3) and bits (1, 0); 1 - 0 is clipped to .99.
    report = torch.tensor([[0.9, 0.0], [0.2, 0.4], [0.0, 1.0]])
    score = torch.tensor([0.9 * 0.99, 0.2 * 0.6, 0.5 * 0.5]).log()[:, None] / 2
    sent, alive = column(True, True, False), column(True, True, True)
    paid, bonus = components.Synchrony(0.15).compute(report.requires_grad_(), sent, alive)
    assert_close(paid, score - score.mean())
    assert_close(bonus, 0.15 * paid)
    assert not bonus.requires_grad
    assert_close(components.Synchrony(-10).compute(report, sent, alive)[1], -10 * paid)


def test_a_consensus_of_exactly_a_half_is_a_one():
    both = column(True, True)
    assert synchrony(torch.tensor([[0.75], [0.25]]), both, both)[0] > 0


@pytest.mark.parametrize("agents", [1, 2, 3, 10])
def test_synchrony_sums_to_zero_under_any_mask(agents):
    report = torch.randn(500, agents, 16).mul(8).sigmoid()
    sent, alive = torch.rand(2, 500, agents, 1) < 0.6
    paid = synchrony(report, sent, alive)
    assert paid.sum(-2).abs().max() < 1e-5
    assert not paid[~alive].any() and paid.any() == (agents > 1)


@pytest.mark.parametrize("centred", [True, False])
def test_a_report_follows_its_formula(centred):
    generator = components.ReportGenerator(5, 3, centred=centred)
    hidden, d = torch.randn(200, 2, 5), torch.rand(200, 2, 3) - 0.5
    alive = torch.ones(200, 2, 1, dtype=torch.bool)
    result = generator(
        TensorDict({keys.HIDDEN: hidden, keys.CONSENSUS: d, keys.ALIVE: alive}, [200])
    )
    nu, layers = result[NOISE] + 0.5, generator[1]
    assert nu.unique().tolist() == [0, 1] and nu.mean() == pytest.approx(0.5, abs=0.05)
    context = 2 * d + nu - 0.5 if centred else (d + 0.5) + nu
    expected = (layers.from_memory(hidden) + layers.from_context(context)).sigmoid()
    assert_close(result[keys.MESSAGE], expected)


def test_a_sampled_report_is_an_action():
    given = {keys.HIDDEN: torch.randn(9, 2, 5), keys.CONSENSUS: torch.zeros(9, 2, 3)}
    given[keys.ALIVE] = torch.ones(9, 2, 1, dtype=torch.bool)
    result = components.ReportGenerator(5, 3, spread=0.5)(TensorDict(given, [9]))
    density = torch.distributions.Normal(result[LOGIT], 0.5).log_prob(result[keys.MESSAGE].logit())
    assert_close(result[keys.LOG_PROB], density.sum(-1, True), atol=1e-4, rtol=0)
    assert result[keys.LOG_PROB].requires_grad and not result[keys.MESSAGE].requires_grad


def test_ic3net_divides_by_the_living_and_deafens_the_silent():
    result = components.IC3NetInbox()(broadcast(column(2.0, 6.0, 100.0), (True, True, False)))
    assert_close(result[keys.INBOX], column(6 / 2, 2 / 2, 0.0))


def attend(attention):
    """Agents 0 and 1 send 2 and 6. Their q·k / √4 are 0 and ln 3; their importances ln 4 and 0."""
    attention[0].layer.weight.data.zero_()
    attention[0].layer.bias.data.fill_(1)
    payload = {
        keys.MESSAGE: column(2.0, 6.0, 100.0),
        keys.SIGNATURE: column(0, math.log(3) / 2, 9).expand(3, 4),
        keys.SALIENCE: column(math.log(4), 0, 9),
    }
    flags = {keys.SENT: column(True, True, False), keys.ALIVE: column(True, True, True)}
    given = TensorDict(payload | flags | {keys.HIDDEN: torch.ones(3, 1)})
    return attention(components.BroadcastChannel(list(payload))(given))[keys.INBOX]


def test_tarmac():
    assert_close(attend(components.TarMACAttention(1, 4)), torch.full((3, 1), 2 / 4 + 6 * 3 / 4))


@pytest.mark.parametrize(
    ("mix", "first"),
    [("weights", 0.6 * 1 / 4 + 0.4 * 4 / 5), ("scores", 4**0.4 / (4**0.4 + 3**0.6))],
)
def test_tarmac_mixed_with_importance_behind_a_gate(mix, first):
    tarmac, importance = components.TarMACAttention(1, 4), components.ImportanceWeights()
    inbox = attend(components.MixedAttention(tarmac, importance, 0.4, mix))
    assert_close(inbox, torch.full((3, 1), first * 2 + (1 - first) * 6))
