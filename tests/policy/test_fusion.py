"""A compiled step gives the plain chain's results."""

import pytest
import torch
from support import PAIRS, build, quick_options
from torch.testing import assert_close

from commrl.components import products
from commrl.core import fusing, keys
from commrl.pipelines.learning import (
    EpisodeQLoss,
    MAPPOLoss,
    ReinforceLoss,
    ScaledQMixer,
    critic_for,
)
from commrl.pipelines.learning.collector import play
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.policy.tuning import fusion_for

ON = {"train.compile": True, "train.envs": 11}
LINK = {"channel.loss": 0.3, "channel.delay": 1, "channel.bits": 4, "defence.reliability": True}
SHORT = {"env.size": 2, "env.predators": 2}


@pytest.fixture
def uncompiled(monkeypatch):
    """The functions that would be compiled, run as they are. Compiling each takes seconds."""
    monkeypatch.setattr(fusing, "_kernel", lambda name, function, *rest: function)


def fused(method, task, *settings):
    config, env, policy = build(method, task, ON, {"env": quick_options(task)}, *settings)
    policy.adapt(play(env, policy, explore=True))
    policy.fusion = fusion_for(policy, config, env)
    assert policy.fusion
    return config, env, policy


def loss_for(config, env, policy):
    torch.manual_seed(1)
    if config.value_based:
        return EpisodeQLoss(policy, ScaledQMixer(env, 8), config.train, config.q)
    if config.learner == "mappo":
        return MAPPOLoss(policy, config.train, config.pg, 0.2, critic_for(config, env))
    return ReinforceLoss(policy, config.train, config.pg, critic_for(config, env))


def terms_and_gradients(loss, episodes):
    terms = loss(loss.prepare(episodes) if isinstance(loss, MAPPOLoss) else episodes).to_dict()
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    total = sum(value for name, value in terms.items() if name.startswith("loss"))
    return terms, torch.autograd.grad(total, weights, materialize_grads=True)


def assert_same_as_plain(config, env, policy, tolerance=2e-4):
    loss = loss_for(config, env, policy)
    policy.keep(policy.head)
    for count in (11, 7):  # one step must serve any size
        episodes = play(env, policy, explore=True, training=True)[:count]
        ours = terms_and_gradients(loss, episodes)
        assert len(policy._fused) == 2 and all(policy._fused.values())
        fusion, policy.fusion = policy.fusion, None
        assert_close(
            ours,
            terms_and_gradients(loss_for(config, env, policy), episodes),
            atol=tolerance,
            rtol=tolerance,
        )
        acted = acting_mask(episodes).squeeze(-1)
        again = policy.unroll(episodes, [policy.head])[policy.head]
        assert_close(episodes[policy.head][acted], again[acted], atol=tolerance, rtol=tolerance)
        chosen = episodes[keys.ACTION_MASK].gather(-1, episodes[keys.ACTION].unsqueeze(-1))
        assert chosen[episodes[keys.VALID].squeeze(-1)].all()
        policy.fusion = fusion


@pytest.mark.parametrize("task", ["combat/3m", "traffic-junction/easy"])
@pytest.mark.parametrize(("method", "learner"), [pair for pair in PAIRS if pair[1] != "vdn"])
def test_every_method_learns_the_same_fused(uncompiled, method, learner, task):
    assert_same_as_plain(*fused(method, task, {"learner": learner, "env.horizon": 25}))


@pytest.mark.parametrize(
    ("method", "task", "settings"),
    [
        ("ic3net", "predator-prey/easy", SHORT | {"preset": "paper", "train.cut_gradients": 3}),
        ("gin", "predator-prey/easy", SHORT | {"preset": "paper"}),
        ("immac", "predator-prey/medium", {"env.horizon": 6}),
        ("tarmac", "traffic-junction/hard", {"env.horizon": 12, "env.add_rate": 0.3}),
        ("commnet", "beacon", LINK | {"message.rounds": 2}),
    ],
)
def test_presets_wide_inputs_and_links_learn_the_same_fused(uncompiled, method, task, settings):
    assert_same_as_plain(*fused(method, task, settings))


def test_the_compiled_step_gives_the_plain_results():
    assert_same_as_plain(
        *fused("immac", "combat/3m", {"learner": "reinforce", "pg.critic": "local"})
    )


@pytest.mark.skipif(not products.has_bfloat16(), reason="the processor has no bfloat16")
def test_bfloat16_stays_close_to_float32(uncompiled):
    wide = {"model.width": 32, "train.precision": "bfloat16", "learner": "reinforce"}
    assert_same_as_plain(*fused("commnet", "combat/3m", wide), tolerance=0.02)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_as_plain(*fused("commnet", "combat/3m", wide), tolerance=1e-6)
