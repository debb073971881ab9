"""The formulas of NDQ, MAIC, MASIA, TMC, MAGIC and DIAL, on values worked by hand."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from commrl import envs
from commrl.components.coding import LateQuantiser
from commrl.recipes import dial, magic, maic, masia, ndq, tmc

ALIVE = torch.ones(1, 3, 1, dtype=torch.bool)


@torch.no_grad()
def constant(module, value=0.0):
    """Make its last layer give `value`, whatever it reads."""
    last = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1]
    last.weight.zero_()
    last.bias.copy_(torch.as_tensor(value))


def test_ndq_sends_unit_noise_round_its_means_and_pays_for_their_size():
    means = torch.tensor([1.5, 2.0, 0, 0]).expand(4000, 2, 4)
    message, size = ndq.NoisyMessages(width=2, gain=2).eval().compute(means)
    assert_close(message.mean((0, 1)), torch.tensor([[3.0, 4], [0, 0]]), atol=0.05, rtol=0)
    assert message[..., 0, 0].std() == pytest.approx(1, abs=0.03)
    guess, best = torch.tensor([[math.log(3), 0]]), torch.tensor([[0.0, 1]])
    terms = ndq.Information(0.1, 0.01, continuous=False).compute(guess, best, size[0, :1])
    assert terms["loss_expressiveness"].item() == pytest.approx(0.1 * math.log(4))
    assert terms["loss_succinctness"].item() == pytest.approx(0.1 * 0.01 * 25 / 2)
    assert (
        ndq.SenderSlots(1).compute(torch.arange(4.0).view(1, 2, 2)).tolist() == [[0, 1, 2, 3]] * 2
    )


def test_maic_weighs_living_receivers_and_sums_their_incentives():
    weights = maic.Weights(hidden=1, width=1)
    constant(weights.query, 1.0)
    nn.init.constant_(weights.key.weight, maic.KEYS**-0.5), nn.init.zeros_(weights.key.bias)
    model = torch.tensor([9.0, math.log(3), 0]).expand(1, 3, 3)[..., None]  # so the match is z
    alpha = weights.compute(torch.ones(1, 3, 1), model, ALIVE)
    assert_close(alpha[0, 0, :, 0], torch.tensor([0, 0.75, 0.25]))
    two = torch.tensor([True, False, True]).view(1, 3, 1)
    assert weights.compute(torch.ones(1, 3, 1), model, two)[0, 0, :, 0].tolist() == [0, 0, 1]
    incentives = maic.Incentives(hidden=1, width=1, actions=2)
    constant(incentives.out, [4.0, -8])
    shift = incentives.compute(torch.ones(1, 1, 1), model[:, :1], alpha[:, :1] / 2)
    assert_close(shift, torch.tensor([[[2.0, -4]]]))


def test_maics_losses_are_a_gaussian_divergence_and_an_entropy_in_bits():
    loss = maic.Modelling(1, 2, maic.Own(width=1, modelling=1, sparsity=1))
    constant(loss.informed, [1.0, math.log(4)])
    belief, weight = torch.zeros(1, 3, 3, 2), (1 - torch.eye(3)).view(1, 3, 3, 1) / 2
    terms = loss.compute(torch.ones(1, 3, 1), belief, torch.ones(1, 3, 2), weight, ALIVE)
    # KL(N(0, 1) ‖ N(1, 4)) = ln 2 + (1 + 1) / 8 - 1/2.
    assert terms["loss_modelling"].item() == pytest.approx(math.log(2) - 0.25)
    assert terms["loss_sparsity"].flatten().tolist() == pytest.approx([1, 1, 1])


def test_masia_attends_to_what_arrived_and_looks_no_further_than_its_episode():
    aggregator = masia.Aggregator(size=2, agents=3, width=1, gain=1)
    seen, rows = torch.randn(1, 3, 2), torch.zeros(3, 3 * masia.VALUES)
    latent = aggregator.compute(seen, torch.tensor([[True, False, False]]), rows)[0]
    assert_close(latent, latent[:1, :1].expand(3, 3))  # every row has the one value to attend to

    env, projector = envs.make("beacon", agents=1, horizon=2), nn.Linear(1, masia.PROJECTION)
    loss = masia.SelfSupervision(env, masia.Own(width=1, steps=1, weight=1), projector)
    list(map(constant, (loss.decoder, loss.reward, loss.predictor)))
    # Rows: two steps, a final observation, and a step of the next episode.
    valid, each = torch.tensor([True, True, False, True]).view(1, 4, 1), torch.ones(1, 4, 1, 1)
    reward = torch.tensor([1.0, 2, 100, 3]).view_as(each)
    target, state = each.expand(-1, -1, -1, masia.PROJECTION) / 2, torch.full((1, 4, 2), 3.0)
    terms = loss.compute(each, target, torch.ones(1, 4, 1, 5), reward, each > 0, state, valid)
    assert terms["loss_decoding"] == 9 and terms["loss_latent"] == 2 * masia.PROJECTION / 4
    assert terms["loss_reward"].item() == pytest.approx((1 + 4 + 9) / 3 + 4)


def test_tmc_sends_on_a_change_or_after_a_wait():
    gate = tmc.ChangeGate(1, threshold=0.05, patience=2).eval()
    state, sent = (torch.zeros(1, 1), torch.zeros(1, 1)), []
    for value in (0.3, 0.4, 0.55, 0.55, 0.55, 0.55):
        opened, *state = gate.compute(torch.tensor([[value]]), *state)
        sent.append(opened.item())
    assert sent == [True, False, True, False, False, True]
    assert gate.train().compute(state[0], *state)[0]


def test_tmc_pays_for_change_within_a_life_and_for_close_actions():
    message, acting = torch.tensor([1.0, 2, 3, 50]).view(1, 4, 1, 1), torch.ones(1, 4, 1, 1) > 0
    born = torch.tensor([True, False, False, True]).view_as(acting)
    loss = tmc.Regularisers(tmc.Own(smoothness=1, confidence=1), "values")
    terms = loss.compute(message, acting, born, torch.tensor([0.2, -5, 0.24]))
    change = 1.5 * (1 / 4.1 + 1 / 9.1) / 2 + 4 / 9.1
    assert terms["loss_smoothness"].item() == pytest.approx(change)
    assert terms["loss_confidence"].item() == pytest.approx(math.exp(-1), 1e-4)


def test_magic_draws_each_edge_by_its_logit_and_attends_over_those_that_exist():
    scheduler = magic.Scheduler(size=1, agents=2, opening=math.log(3))
    constant(scheduler.net, [0, -math.log(3)])
    sent = scheduler.compute(torch.ones(8000, 1, 1))
    assert sent.mean(0).flatten().tolist() == pytest.approx([0.75, 0.5], abs=0.02)
    assert set(sent.unique().tolist()) == {0, 1}
    assert torch.autograd.grad(sent.sum(), scheduler.net[-1].bias)[0].gt(0).all()
    attention = magic.GraphAttention(heads=1, width=1)
    nn.init.ones_(attention.theirs), nn.init.ones_(attention.own)
    received, delivered = torch.tensor([[[2.0], [-3], [0]]]), torch.tensor([[True, True, False]])
    first = 1 / (1 + math.exp(0.2 * (-3 + 1) - (2 + 1)))
    inbox = attention.compute(received, delivered, torch.ones(1, 1))
    assert inbox.item() == pytest.approx(2 * first - 3 * (1 - first))


def test_dial_trains_on_noisy_values_and_is_scored_on_bits():
    unit, code = dial.Regularise(noise=2, gain=1), LateQuantiser(1, 1)
    noisy = unit.compute(torch.full((8000, 1), 0.5))
    assert torch.std_mean(noisy.logit()) == pytest.approx((2, 0.5), abs=0.07)
    assert code.compute(noisy, noisy, noisy) is noisy
    plain = unit.eval().compute(torch.tensor([[0.1], [-0.1]]))
    assert code.eval().compute(plain, plain, plain).flatten().tolist() == [1, 0]
    heard = dial.SignedMean().compute(torch.tensor([[[1.0], [0], [0]]]), ~torch.eye(3).bool()[2:])
    assert heard.flatten().tolist() == [-1, 1, 0]
