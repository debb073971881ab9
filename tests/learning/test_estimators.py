"""Gradients, optimisers and presets that could be wrong while a run still learns."""

import pytest
import torch
from support import build, collected, train_small
from torch.testing import assert_close

from commrl.components.gates import BernoulliLikelihood
from commrl.core import keys
from commrl.pipelines.config import resolve
from commrl.pipelines.learning import EpisodeBuffer, ReinforceLoss, Updater, critic_for
from commrl.pipelines.learning.muon import Muon
from commrl.pipelines.learning.playing import play
from commrl.pipelines.learning.scaling import RewardScaler
from commrl.pipelines.run import RunFolder

REWARD = keys.after(keys.REWARD)


@pytest.mark.parametrize("critic", ["local", "central"])
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("ic3net", {"preset": "paper"}),
        ("gin", {"preset": "paper"}),
        ("gin", {"gin.update_each_round": True, "gin.spread": 0.5}),
        (
            "ic3net",
            {"message.source": "observation", "model.embedding": 8, "receiver.kind": "mean"},
        ),
        ("ic3net", {"message.rounds": 2}),
        ("tarmac", {"gate.kind": "learned", "message.source": "last-memory"}),
    ],
)
def test_a_baseline_sees_this_steps_observation_and_none_of_its_draws(method, settings, critic):
    settings = settings | {"learner": "reinforce", "pg.critic": critic}
    config, env, policy, episodes = collected(method, "beacon", settings)
    loss = ReinforceLoss(policy, config.train, config.pg, critic_for(config, env))

    def baseline(batch):
        return loss.value(policy.unroll_packed(policy.packing(batch), loss.needs))

    redrawn, seeing = episodes.clone(), episodes.clone()
    for slot in policy.graph.stored:
        if "sent" in slot[-1] or "drawn" in slot[-1]:
            redrawn[slot][:, 3] = redrawn[slot][:, 3].logical_not()
    seeing[keys.OBSERVATION][:, 3] += 1
    before, after = baseline(episodes), baseline(redrawn)
    assert torch.equal(before[:, :4], after[:, :4])
    assert not torch.equal(before[:, 4], after[:, 4])  # the next step may know of them
    assert not torch.equal(before[:, 3], baseline(seeing)[:, 3])


def test_a_gate_paid_for_opening_has_the_true_gradient_once_the_baseline_has_fitted():
    settings = {"preset": "paper", "train.envs": 256, "train.gamma": 0, "optim.lr": 0.01}
    config, env, policy = build("ic3net", "beacon", settings)
    loss, gate = ReinforceLoss(policy, config.train, config.pg), policy.in_order[2][0].layer
    gate.weight.data.zero_(), gate.bias.data.zero_()
    others = torch.optim.Adam(
        [p for p in policy.parameters() if p is not gate.weight and p is not gate.bias], 0.02
    )
    for _ in range(60):
        episodes = play(env, policy, explore=True)
        terms = loss(episodes.set(REWARD, episodes[keys.SENT].float()))
        (gradient,) = torch.autograd.grad(-terms["loss_policy"], gate.bias, retain_graph=True)
        others.zero_grad(), terms["loss_value"].backward(), others.step()
    # d/dx σ(x) at 0. The baseline can do no better than the variance of a coin.
    assert gradient.item() == pytest.approx(0.25, abs=0.02)
    assert terms["loss_value"].item() / config.pg.value_weight == pytest.approx(0.25, abs=0.02)


def test_a_learned_gate_earns_the_entropy_bonus():
    logit, sent = 4 * torch.randn(50, 1), torch.rand(50, 1) < 0.5
    coin, (log_prob, entropy) = (
        torch.distributions.Bernoulli(logits=logit),
        BernoulliLikelihood().compute(logit, sent),
    )
    assert_close((log_prob, entropy), (coin.log_prob(sent.float()), coin.entropy()))
    _, _, policy, episodes = collected("ic3net", "beacon", {"learner": "reinforce"})
    entropy = policy.unroll(episodes, [keys.ENTROPY])[keys.ENTROPY].sum()
    assert all(x.any() for x in torch.autograd.grad(entropy, list(policy.in_order[2].parameters())))


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (130, 140)])
def test_muon_steps_each_matrix_of_a_stack_as_torchs_does(shape):
    stack = torch.nn.Parameter(torch.randn(3, *shape))
    each = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack]
    ours, first = Muon([stack], 0.1, 0.2), stack.detach().clone()
    theirs = torch.optim.Muon(each, 0.1, 0.2, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        stack.grad = torch.randn_like(stack) * torch.tensor([0.01, 1, 100]).view(3, 1, 1)
        for matrix, gradient in zip(each, stack.grad, strict=True):
            matrix.grad = gradient.clone()
        ours.step(), theirs.step()
    assert (stack - torch.stack(each)).norm() < 0.03 * (stack - first).norm()


def test_separate_weights_go_to_the_same_optimisers_as_shared_ones():
    def by_muon(shared):
        settings = {"model.shared": shared, "env.agents": 9, "learner": "reinforce"}
        config, _, policy = build("gin", "beacon", settings)
        (muon,) = (x for x in Updater(policy, config.optim).optimizers if isinstance(x, Muon))
        held = set(muon.param_groups[0]["params"])
        return [name for name, weights in policy.named_parameters() if weights in held]

    assert by_muon(False) == by_muon(True)


def test_replayed_rewards_all_have_the_latest_scale():
    _, env, _, episodes = collected("silent", "beacon")
    buffer, scaler = EpisodeBuffer(env, 64, 200), RewardScaler(0.9)
    for size in (1, 1, 50):
        scaled = scaler(episodes.clone().set(REWARD, torch.full_like(episodes[REWARD], size)))
        buffer.extend(scaled)
    sample, newest = buffer.sample(), scaled[REWARD].max().item()
    paid = sample[REWARD][sample[keys.VALID].squeeze(-1)]
    assert paid.min().item() == pytest.approx(newest / 50) and paid.max().item() == pytest.approx(
        newest
    )


@pytest.mark.parametrize("task", ["beacon", "traffic-junction/easy", "combat/3m", "vmas/balance"])
@pytest.mark.parametrize("preset", ["tuned", "paper"])
def test_mappo_is_central_and_ippo_local_and_nothing_else_differs(task, preset):
    central, local = (
        resolve("commnet", task, {"learner": x, "preset": preset}) for x in ("mappo", "ippo")
    )
    assert (central.pg.critic, local.pg.critic) == ("central", "local")
    assert (
        resolve("commnet", task, {"learner": "ippo", "preset": preset, "pg.critic": "central"})
        == central
    )


def test_only_mappo_trains_a_critic_of_the_state(tmp_path):
    for learner in ("mappo", "ippo"):
        train_small("commnet", "beacon", {"learner": learner, "frames": 1}, out=tmp_path / learner)
        weights = RunFolder(tmp_path / learner).read_checkpoint()["loss"]
        assert ("critic.from_state.weight" in weights) == (learner == "mappo")


@pytest.mark.parametrize("size", ["easy", "medium", "hard"])
@pytest.mark.parametrize("family", ["predator-prey/{}-competitive", "traffic-junction/{}"])
def test_the_presets_have_their_papers_returns_and_updates(family, size):
    gin, commnet, ic3net = (
        resolve(x, family.format(size), {"preset": "paper"}) for x in ("gin", "commnet", "ic3net")
    )
    steps = gin.train.envs * gin.env.horizon
    assert gin.frames == 2000 * steps and 500 <= steps < 500 + gin.env.horizon
    assert (commnet.pg.returns, ic3net.pg.returns) == ("team", "own")


@pytest.mark.thorough
def test_curious_gin_speaks_only_when_it_must(tmp_path):
    rates = {}
    for eta in ({}, {"gin.eta": 0}):
        settings = {"frames": 30_000, "train.envs": 32, "eval.episodes": 64, "pg.entropy": 0.01}
        summary = train_small("curious-gin", "beacon", settings, eta, out=tmp_path / str(len(eta)))
        rates[len(eta)] = summary["send_rate"]
    assert rates[0] < 0.1 < rates[1]
