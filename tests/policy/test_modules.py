"""Parts behave as torch modules do, compiled or not."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import build, loss_for, terms_and_gradients
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from commrl.components import Copy, OpenGate, Part, RandomGate, to_agents
from commrl.core import errors, keys
from commrl.pipelines.learning import EpisodeCollector
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy.link import connect
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.run import evaluate
from commrl.pipelines.speed import fusing
from commrl.pipelines.speed.deciding import fusion_for
from commrl.recipes import commnet

WIDTH = 12


class Speaker(Part):
    def __init__(self, change):
        super().__init__([keys.HIDDEN], [keys.MESSAGE])
        self.layer, self.change = nn.Linear(WIDTH, WIDTH), change

    def compute(self, hidden):
        return self.change(self.layer(hidden))


class GumbelGate(Part):
    def __init__(self):
        super().__init__([keys.HIDDEN], [keys.SENT])
        self.layer = nn.Linear(WIDTH, 2)

    def compute(self, hidden):
        return functional.gumbel_softmax(self.layer(hidden), hard=True)[..., :1]


class Largest(Part):
    def __init__(self):
        super().__init__([keys.received(keys.MESSAGE)], [keys.INBOX])
        self.layer = nn.Linear(WIDTH, WIDTH)

    def compute(self, messages):
        return to_agents(self.layer(messages.amax(-2)), messages.shape[-2])


def team(*settings, task="beacon", **parts):
    config, env, _ = build("commnet", task, *settings)
    return config, env, connect(replace(commnet.parts(config, env), **parts), config, env)


def compiled_team(monkeypatch, **parts):
    """Without the compiler itself, which takes seconds."""
    monkeypatch.setattr(fusing, "compiled", lambda name, identity, make, *rest: make())
    errors.say_once.cache_clear()
    config, env, policy = team({"train.compile": True}, **parts)
    policy.fusion = fusion_for(policy, config, env)
    return config, env, policy


@pytest.mark.parametrize("field", ["speaker", "encoder", "receiver"])
def test_hooks_fire_on_parts_and_on_chains_until_removed(field):
    _, env, policy = team()
    part, seen = policy.in_order[policy.places[field]], []
    handles = [
        part.register_forward_pre_hook(lambda module, given: seen.append("before")),
        part.register_forward_hook(lambda module, given, step: seen.append(step[part.out_keys[0]])),
    ]
    episodes = play(env, policy, explore=True)
    assert seen[0] == "before" and seen[1].shape[:2] == (6, 4) and len(seen) >= 2 * 9
    acting = len(seen)
    policy.unroll(episodes, [policy.head])
    assert len(seen) > acting
    seen.clear()
    for handle in handles:
        handle.remove()
    play(env, policy, explore=True)
    assert not seen


def test_a_hook_may_change_what_a_part_writes():
    _, env, policy = team()
    policy.in_order[policy.places["gate"]].register_forward_hook(
        lambda module, given, step: step.set(keys.SENT, ~step[keys.SENT])
    )
    assert not play(env, policy, explore=True)[keys.BITS].any()


def test_a_replaced_part_is_used():
    config, env, policy = team()
    name = next(name for name, x in policy.named_modules() if isinstance(x, OpenGate))
    policy.set_submodule(name, RandomGate(0))
    assert evaluate(policy, config, 4, 0, env=env)["send_rate"] == 0
    name = next(name for name, x in policy.named_modules() if isinstance(x, Copy))
    policy.set_submodule(name, Speaker(torch.zeros_like))
    assert not policy(env.reset())[keys.MESSAGE].any()


def test_dropout_is_off_in_evaluation_and_on_again_after_it():
    config, env, policy = team(speaker=Speaker(nn.Dropout(0.5)))
    modes = []
    dropout = next(x for x in policy.modules() if isinstance(x, nn.Dropout))
    dropout.register_forward_hook(lambda module, *rest: modes.append(module.training))
    evaluate(policy, config, 4, 0, env=env)
    assert modes and not any(modes) and dropout.training


DRAWING = {
    "gumbel": lambda: {"gate": GumbelGate()},
    "dropout": lambda: {"speaker": Speaker(nn.Dropout(0.5))},
    "normal": lambda: {"speaker": Speaker(lambda x: torch.distributions.Normal(x, 1).rsample())},
    "coins": lambda: {"speaker": Speaker(lambda x: x + torch.bernoulli(x.sigmoid()))},
}


@pytest.mark.parametrize("kind", DRAWING)
@pytest.mark.parametrize("task", ["beacon", "traffic-junction/easy"])
def test_learning_sees_what_acting_drew(kind, task):
    parts = DRAWING[kind]()
    config, env, policy = team({"learner": "qmix"}, task=task, **parts)
    policy.keep(policy.head)
    loss, episodes = loss_for(config, env, policy), play(env, policy, explore=True)
    acted = acting_mask(episodes)
    for network in (policy, loss.target_policy):
        again = network.unroll(episodes[1:4], [policy.head])[policy.head]
        assert_close(again * acted[1:4], (episodes[policy.head] * acted)[1:4], atol=1e-5, rtol=1e-4)
    loss(episodes)["loss_td"].backward()
    assert all(part.layer.weight.grad.any() for part in parts.values())


@pytest.mark.parametrize("parts", [lambda: {"receiver": Largest()}, DRAWING["gumbel"]])
def test_a_users_part_is_compiled_as_ours_are(monkeypatch, caplog, parts):
    config, env, policy = compiled_team(monkeypatch, **parts())
    episodes = next(iter(EpisodeCollector(env, policy)))
    ours = terms_and_gradients(loss_for(config, env, policy), episodes)
    assert len(policy.fusion.plans) == 2 and all(policy.fusion.plans.values())
    assert "uncompiled" not in caplog.text
    policy.fusion = None
    assert_close(ours, terms_and_gradients(loss_for(config, env, policy), episodes))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x if x.sum() > 0 else x + 0, "reads a tensor's values"),
        (lambda x: x + 0 * torch.from_numpy(x.detach().numpy()), "reads a tensor's values"),
        (lambda x: x * (random.random() < 2), "draws from a generator other"),
        (lambda x: x * (np.random.rand() < 2), "draws from a generator other"),
        (Counting(), "changes something"),
    ],
)
def test_a_part_that_cannot_be_compiled_is_named_and_runs_as_it_is(
    monkeypatch, caplog, change, reason
):
    config, env, policy = compiled_team(monkeypatch, speaker=Speaker(change))
    policy.keep(policy.head)
    episodes = next(iter(EpisodeCollector(env, policy)))
    assert f"Speaker runs uncompiled, which is slower: it {reason}" in caplog.text
    assert loss_for(config, env, policy)(episodes)["loss_td"] > 0
    assert_close(policy.unroll(episodes, [policy.head])[policy.head], episodes[policy.head])


def test_a_compiled_step_never_keeps_an_old_python_value(monkeypatch):
    gains = [1.0]
    _, env, policy = compiled_team(monkeypatch, speaker=Speaker(lambda x: x * gains[0]))
    policy.keep(keys.MESSAGE)
    batches = iter(EpisodeCollector(env, policy))
    assert next(batches)[keys.MESSAGE].any() and all(policy.fusion.plans.values())
    gains[0] = 0.0
    assert not next(batches)[keys.MESSAGE].any()
