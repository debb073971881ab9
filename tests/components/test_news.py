"""The news scorer: worked values, and what it finds important in made-up streams."""

import torch
from support import collected
from torch.testing import assert_close

from commrl.components import NewsScorer
from commrl.core import keys


def fitted(stream):
    """A scorer adapted to `stream`, [steps, agents, width], whose lives all start at step 0."""
    scorer, last = NewsScorer(stream.shape[-1]), torch.cat([0 * stream[:1], stream[:-1]])
    scorer.adapt(stream.flatten(0, 1), last.flatten(0, 1))
    return scorer


def scores(scorer, stream, speaks):
    last = expected = torch.zeros_like(stream[0])
    spoke, found = torch.zeros_like(stream[0, :, :1]), []
    for step, features in enumerate(stream):
        importance, last, expected = scorer.compute(features, last, expected, spoke)
        found.append(importance)
        spoke = torch.full_like(spoke, speaks(step))
    return torch.stack(found).squeeze(-1)


def test_the_forecast_starts_at_the_mean_and_follows_what_was_sent():
    scorer = NewsScorer(1)
    scorer.load_state_dict(
        {
            "mean": torch.tensor([1.0]),
            "transition": torch.tensor([[0.5]]),
            "precision": torch.tensor([2.0]),
            "bound": torch.tensor([10.0]),
        }
    )
    stream = torch.full((4, 1, 1), 5.0)
    # Only step 1 is sent. The forecasts are 1, 1, 1 + 4 / 2 and 1 + 4 / 4.
    expected = 2 * torch.tensor([[4.0], [4.0], [2.0], [3.0]]).square()
    assert_close(scores(scorer, stream, lambda step: step == 1), expected)


def test_a_rare_cue_outranks_routine_noise_and_a_clock():
    clock = torch.eye(8)[:, None].expand(-1, 500, -1)
    routine = torch.eye(4)[torch.randint(4, (8, 500))]
    cue = torch.rand(8, 500, 1) < 0.02
    stream = torch.cat([clock, routine, cue], -1)
    found = scores(fitted(stream), stream, lambda step: step == 0)[1:]
    assert found[cue[1:, :, 0]].min() > found[~cue[1:, :, 0]].max()


def test_a_drift_is_news_until_it_is_sent():
    walk = torch.randn(400, 200, 3).cumsum(0)
    found = scores(fitted(walk), walk, lambda step: step % 10 == 0).mean(1)[11:].view(-1)
    just_sent, long_silent = found[0::10].mean(), found[9::10].mean()
    assert long_silent > 5 * just_sent


def test_unstable_dynamics_and_constant_features_stay_finite():
    growing = 1.5 ** torch.arange(10.0).view(-1, 1, 1) * torch.rand(1, 50, 2)
    for stream in (growing, torch.ones(10, 50, 2)):
        silence = stream[:1].expand(2000, -1, -1)
        assert scores(fitted(stream), silence, lambda step: step == 0).isfinite().all()


def test_a_sender_that_a_budget_denied_has_not_spoken():
    _, _, policy, episodes = collected("immac", "beacon", {"channel.budget": 1, "gate.rate": 1})
    spoke = policy.unroll(episodes, [keys.SPOKE])[keys.SPOKE]
    assert spoke.sum(2).eq(1).all()
