"""A compiled step gives the plain chain's results."""

from dataclasses import replace

import pytest
import torch
from support import (
    PAIRS,
    SMALL,
    assert_same_run,
    build,
    loss_for,
    quick_options,
    terms_and_gradients,
)
from torch.testing import assert_close

from commrl.components import OpenGate, RandomGate
from commrl.components.heads import ILLEGAL
from commrl.core import keys, products
from commrl.pipelines.learning import (
    EpisodeCollector,
)
from commrl.pipelines.learning.playing import play
from commrl.pipelines.speed import fusing
from commrl.pipelines.speed.deciding import fusion_for
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api, immac

ON = {"train.compile": True, "train.envs": 11}
LINK = {"channel.loss": 0.3, "channel.delay": 1, "channel.bits": 4, "defence.reliability": True}
SHORT = {"env.size": 2, "env.predators": 2}


@pytest.fixture
def uncompiled(monkeypatch):
    """The functions that would be compiled, run as they are. Compiling each takes seconds."""
    monkeypatch.setattr(fusing, "_kernel", lambda name, function, *rest: function)


@pytest.fixture(params=[0, 1000], ids=["whole", "loop"])
def either_plan(request, monkeypatch):
    monkeypatch.setattr("commrl.pipelines.speed.fusion.WHOLE_FROM", request.param)


def fused(method, task, *settings):
    config, env, policy = build(method, task, ON, {"env": quick_options(task)}, *settings)
    policy.adapt(play(env, policy, explore=True))
    policy.fusion = fusion_for(policy, config, env)
    assert policy.fusion
    return config, env, policy


def assert_same_as_plain(config, env, policy, tolerance=2e-4):
    policy.keep(policy.head)
    for count in (11, 7):  # one step must serve any size
        loss = loss_for(config, env, policy)
        episodes = play(env, policy, explore=True, training=True)[:count]
        ours = terms_and_gradients(loss, episodes)
        assert len(policy.fusion.plans) == 2 and all(policy.fusion.plans.values())
        fusion, policy.fusion = policy.fusion, None
        assert_close(
            ours,
            terms_and_gradients(loss_for(config, env, policy), episodes),
            atol=tolerance,
            rtol=tolerance,
        )
        # A time limit is bootstrapped from the step after the last.
        seen = torch.arange(episodes.shape[1]) <= episodes[keys.VALID].sum(1)
        acted = episodes[keys.ALIVE].squeeze(-1) & seen.unsqueeze(-1)
        again = policy.unroll(episodes, [policy.head])[policy.head]
        assert_close(episodes[policy.head][acted], again[acted], atol=tolerance, rtol=tolerance)
        if not env.task.continuous:
            chosen = episodes[keys.ACTION_MASK].gather(-1, episodes[keys.ACTION].unsqueeze(-1))
            assert chosen[episodes[keys.VALID].squeeze(-1)].all()
        policy.fusion = fusion
        policy.adapt(episodes)  # new thresholds and codes must reach the step


@pytest.mark.parametrize(("method", "learner"), PAIRS)
@pytest.mark.thorough
def test_every_method_learns_the_same_fused(uncompiled, either_plan, method, learner):
    task = "combat/3m" if learner in ("qmix", "mappo") else "traffic-junction/easy"
    assert_same_as_plain(
        *fused(method, task, {"learner": learner, "env.horizon": 25 if "combat" in task else 8})
    )


@pytest.mark.parametrize(
    ("method", "task", "settings"),
    [
        ("ic3net", "predator-prey/easy", SHORT | {"preset": "paper", "train.cut_gradients": 3}),
        ("gin", "predator-prey/easy", SHORT | {"preset": "paper"}),
        ("immac", "predator-prey/medium", {"env.horizon": 6}),
        ("tarmac", "traffic-junction/hard", {"env.horizon": 12, "env.add_rate": 0.3}),
        ("commnet", "vmas/navigation", {"env.horizon": 4}),
        ("immac", "beacon", {"channel.codebook": 3, "channel.budget": 2, "gate.kind": "learned"}),
        ("gin", "predator-prey/easy", {"env.prey_is_agent": True, "env.horizon": 4}),
        ("commnet", "beacon", LINK | {"message.rounds": 2}),
    ],
)
def test_presets_wide_inputs_and_links_learn_the_same_fused(
    uncompiled, either_plan, method, task, settings
):
    assert_same_as_plain(*fused(method, task, settings))


@pytest.mark.thorough
def test_the_compiled_step_gives_the_plain_results(monkeypatch, caplog):
    monkeypatch.setattr("commrl.pipelines.speed.fusion.WHOLE_FROM", 0)
    assert_same_as_plain(
        *fused("immac", "combat/3m", {"learner": "reinforce", "pg.critic": "local"})
    )
    assert "uncompiled" not in caplog.text


@pytest.mark.skipif(not products.has_bfloat16(), reason="the processor has no bfloat16")
def test_bfloat16_stays_close_to_float32(uncompiled):
    wide = {"model.width": 32, "train.precision": "bfloat16", "learner": "reinforce"}
    assert_same_as_plain(*fused("commnet", "combat/3m", wide), tolerance=0.02)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_as_plain(*fused("commnet", "combat/3m", wide), tolerance=1e-6)


def test_a_fused_run_resumes_exactly_and_says_if_it_is_fused_no_more(uncompiled, tmp_path, capsys):
    settings = SMALL | ON | {"frames": 900, "learner": "qmix"}
    whole = api.train("immac", "traffic-junction/easy", settings, out=tmp_path / "a", quiet=True)
    with pytest.raises(Interrupted):
        api.train("immac", "traffic-junction/easy", settings, out=tmp_path / "b", seconds=0)
    api.resume(tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert api.evaluate(tmp_path / "a")["return"] == whole["return"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        api.resume(tmp_path / "b", frames=1200)
    assert "step was compiled in float32, now uncompiled" in capsys.readouterr().err


def test_only_long_runs_compile_and_a_part_that_branches_is_left_out(uncompiled):
    for frames, compiles in [(50_000, False), (5_000_000, True)]:
        config, env, policy = build("immac", "beacon", {"frames": frames})
        assert bool(fusion_for(policy, config, env)) == compiles

    class Moody(OpenGate):
        def compute(self, alive):
            return alive if alive.sum() % 2 else ~alive

    policy = replace(immac.parts(config, env), gate=Moody()).policy()
    policy.fusion = fusion_for(policy, config, env)
    episodes = play(env, policy, explore=True, training=True)
    loss_for(config, env, policy)(episodes)
    # It runs before the compiled step, and its decisions are stored.
    assert policy.fusion.steadiness.unsteady == {policy.in_order[policy.places["gate"]]}
    assert [bool(plan) for plan in policy.fusion.plans.values()] == [True, True]


@pytest.mark.parametrize("error", [1, torch.nan])
def test_a_kernel_that_computes_something_else_is_not_used(monkeypatch, error):
    monkeypatch.setattr(fusing, "compiled", lambda *_: lambda x: [2 * x + error])
    layer, x = Doubling(), torch.randn(50, 3)
    x[:, 0] = ILLEGAL
    assert fusing.Fused(layer, ["steps"]).forward([x])[0].equal(2 * x)


class Doubling(torch.nn.Module):
    def forward(self, x):
        return [2 * x]


def test_changing_a_parts_attribute_takes_it_out_of_the_compiled_step(uncompiled):
    _, env, policy = fused("immac", "beacon", {"gate.kind": "random", "gate.rate": 0})
    batches = iter(EpisodeCollector(env, policy))
    assert not next(batches)[keys.SENT].any() and not policy.fusion.steadiness.unsteady
    next(part for part in policy.modules() if isinstance(part, RandomGate)).rate = 1
    assert next(batches)[keys.SENT].all() and len(policy.fusion.steadiness.unsteady) == 1
