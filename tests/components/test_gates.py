import math

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from commrl import components
from commrl.core import keys

SCORES = {
    "continuous": lambda n: torch.rand(n, 1) ** 4,
    "three values": lambda n: torch.randint(3, (n, 1)) * 1e-6,
    "all equal": lambda n: torch.full((n, 1), 1234.5),
    "all zero": lambda n: torch.zeros(n, 1),
}


def test_a_threshold_is_inclusive():
    sent = components.ThresholdGate(0.5).compute(torch.tensor([[0.4], [0.5], [0.6]]))
    assert sent.flatten().tolist() == [False, True, True]


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.9, 1])
@pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
def test_a_rate_is_met_whatever_the_ties(scores, rate):
    gate = components.RateGate(rate)
    assert gate.compute(scores(20_000)).float().mean() == pytest.approx(rate, abs=0.015)
    gate.adapt(scores(20_000))
    assert gate.compute(scores(20_000)).float().mean() == pytest.approx(rate, abs=0.015)


def test_a_rate_gate_sends_the_top_and_moves_only_when_adapted():
    gate, scores = components.RateGate(0.2), torch.rand(20_000, 1)
    gate.adapt(torch.rand(20_000, 1))
    sent = gate.compute(scores)
    assert sent[scores > 0.83].all() and not sent[scores < 0.77].any()
    assert not gate.compute(scores / 2).any()


def test_a_random_gate_meets_its_rate():
    sent = components.RandomGate(0.1).compute(torch.ones(20_000, 1, dtype=torch.bool))
    assert sent.float().mean() == pytest.approx(0.1, abs=0.01)


def three_to_one(**options):
    gate = components.LearnedGate(2, **options)
    layer = gate[0].layer
    layer.weight.data.zero_()
    layer.bias.data.fill_(math.log(3))
    return layer.bias, gate(TensorDict({keys.HIDDEN: torch.ones(10_000, 1, 2)}, [10_000]))


def test_a_learned_gate_reports_the_probability_of_its_draw():
    _, result = three_to_one()
    assert result[keys.SENT].float().mean() == pytest.approx(0.75, abs=0.015)
    assert_close(result[keys.LOG_PROB].exp(), torch.where(result[keys.SENT], 0.75, 0.25))


def test_straight_through_is_binary_with_the_gradient_of_the_probability():
    bias, result = three_to_one(straight_through=True)
    assert result[keys.SENT].unique().tolist() == [0, 1]
    result[keys.SENT].mean().backward()
    assert bias.grad.item() == pytest.approx(0.75 * 0.25)


def test_importance_is_the_detached_error_and_trains_the_predictor_alone():
    scorer, observation = components.RNDScorer(5, width=8), torch.randn(6, 3, 5)
    result, rnd = scorer(TensorDict({keys.OBSERVATION: observation}, [6])), scorer[0]
    expected = ((rnd.target(observation) - rnd.predictor(observation)) ** 2).sum(-1, True) / 8
    assert_close(result[keys.IMPORTANCE], expected)
    assert not result[keys.IMPORTANCE].requires_grad
    result[keys.AUX_LOSS].mean().backward()
    assert all(weights.grad is None for weights in rnd.target.parameters())
    assert all(weights.grad.any() for weights in rnd.predictor.parameters())


def test_salience_is_standardised_importance_over_the_temperature():
    salience = components.Salience(temperature=2)
    salience.adapt(torch.tensor([[1e-4], [3e-4]]))  # mean 2e-4, deviation 1e-4
    assert salience.compute(torch.tensor([[5e-4]])).item() == pytest.approx(1.5)
