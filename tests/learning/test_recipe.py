"""The general recipe: what adapts to a task that has no rule of its own."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from support import assert_same_run, collected, train_small
from tensordict import TensorDict

from commrl import envs
from commrl.components import StandardisingEncoder
from commrl.components.standardiser import Standardiser
from commrl.core import compact, keys
from commrl.core.errors import InputError
from commrl.pipelines.config import resolve
from commrl.pipelines.config.sections import PolicyGradient
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.entropy import EntropyWeight
from commrl.pipelines.learning.sizing import envs_for
from commrl.pipelines.run import RunFolder
from commrl.pipelines.run.budget import Budget
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

GENERAL = {"preset": "general"}


def test_the_statistics_are_those_of_all_batches():
    batches = [torch.randn(50, 3) * (1 + i) + 10 * i for i in range(4)]
    standardiser = Standardiser(3)
    for batch in batches:
        standardiser.adapt(batch)
    result = standardiser(torch.cat(batches))
    torch.testing.assert_close(result.mean(0), torch.zeros(3), atol=1e-5, rtol=0)
    torch.testing.assert_close(result.std(0, correction=0), torch.ones(3))


def test_rare_constant_and_unseen_values_stay_small():
    seen = torch.tensor([0.0, 0.1, 0.0]).repeat(1000, 1)
    seen[0, 0] = 1
    standardiser = Standardiser(3)
    standardiser.adapt(seen)
    assert standardiser(seen)[0].tolist() == pytest.approx([5, 0, 0], abs=1e-5)
    assert standardiser(torch.tensor([1e9, 1.1, -1e9])).tolist() == pytest.approx([10, 1, -10])


def test_the_statistics_stop_in_the_schedules_second_half():
    standardiser = Standardiser(1)
    standardiser.set_progress(0.75)
    standardiser.adapt(torch.tensor([[1.0], [3.0]]))
    standardiser.adapt(torch.tensor([[100.0], [300.0]]))
    assert standardiser(torch.tensor([3.0])).item() == 1


@pytest.mark.parametrize("agents", [None, 3])
def test_an_encoder_ignores_units_and_the_observations_form(agents):
    index = torch.rand(200, 3, 80).argsort()[..., :4].int()
    value = torch.rand(200, 3, 4)
    dense, results = compact.scatter(index, value, 80), []
    other_units = dense * 10 ** (6 * torch.rand(80) - 3)
    sparse = TensorDict({compact.INDEX: index, compact.VALUE: value}, [200, 3])
    for observation in (dense, other_units, 3 - dense * -7, sparse):
        torch.manual_seed(1)
        encoder = StandardisingEncoder(80, 8, agents)
        encoder.adapt(observation.flatten(0, 1))
        results.append(encoder.compute(observation))
        torch.testing.assert_close(results[-1], results[0], atol=1e-4, rtol=1e-4)
    assert results[0].std() > 0.1


@pytest.mark.parametrize("learner", ["qmix", "mappo"])
def test_a_run_standardises_the_state_of_its_mixer_or_critic(tmp_path, learner):
    train_small("silent", "blocker", GENERAL, {"learner": learner, "frames": 1}, out=tmp_path)
    stored = RunFolder(tmp_path).read_checkpoint()["loss"]
    means = {name: x for name, x in stored.items() if name.endswith("standardiser.mean")}
    reader = "mixer" if learner == "qmix" else "critic"
    assert means[f"{reader}.standardiser.mean"].any() and len(means) > 1


def test_the_entropys_weight_grows_below_a_falling_floor():
    weight = EntropyWeight(PolicyGradient(entropy=0.01, entropy_floor=0.5), continuous=False)
    # Two choices, of which four and two options are legal.
    legal = torch.tensor([1, 1, 1, 1, 1, 1, 0, 0]).bool().expand(1, 1, 1, 8)

    def at(share):
        return weight(torch.tensor(share * math.log(8)), legal, 2, legal[..., :1]).item()

    assert [at(0.9), at(0.5), at(0.2)] == pytest.approx([0.01, 0.01, 0.61])
    weight.set_progress(0.5)
    assert [at(0.3), at(0.2)] == pytest.approx([0.01, 0.11])


def test_a_gaussians_floor_is_on_its_deviation():
    weight = EntropyWeight(PolicyGradient(gaussian_entropy=0, gaussian_floor=1), continuous=True)
    used = torch.ones(1, 1, 1, 3, dtype=torch.bool)

    def at(deviation):
        entropy = 3 * torch.distributions.Normal(0, deviation).entropy()
        return weight(entropy, used, None, used[..., :1]).item()

    assert [at(1.5), at(0.5)] == pytest.approx([0, 0.1])
    weight.set_progress(1)
    assert [at(0.5), at(0.1)] == pytest.approx([0, 0.1])


def test_a_baselines_noise_is_not_scaled_up_to_an_advantage():
    config, _, _, episodes = collected("silent", "beacon", GENERAL)
    episodes[keys.after(keys.REWARD)].zero_()
    value = torch.randn_like(episodes[keys.VALUE])
    faint, clear = (advantages(episodes, x * value, config.train, config.pg)[0] for x in (1e-4, 1))
    assert faint.abs().max() < 0.02 and clear.abs().max() > 1


@pytest.mark.parametrize(
    ("task", "settings", "count"),
    [
        ("beacon", {"env.horizon": 20}, 512),
        ("beacon", {"env.horizon": 100}, 112),
        ("beacon", {"env.horizon": 500}, 160),  # in windows
        ("beacon", {"env.horizon": 20, "env.agents": 32}, 112),
        ("beacon", {"env.horizon": 20, "frames": 96_000}, 112),
        ("beacon", {"train.envs": 7}, 7),
        ("pettingzoo/mpe2.simple_v3", {}, 32),
    ],
)
def test_a_collections_size_follows_the_task(task, settings, count):
    if "/" in task:
        pytest.importorskip("mpe2")
    config = resolve("silent", task, GENERAL, settings)
    assert envs_for(config, envs.catalog.build_task(task, config.env, "cpu")) == count


def spent(curve, noise=0.0, seed=0):
    """The budget, and the schedules' course, of a run whose return is `curve(millions)`."""
    budget, frames = (
        Budget(resolve("silent", "mine:make", {"frames": 500_000, "max_frames": 20_000_000})),
        0,
    )
    random, course = np.random.default_rng(seed), []
    while frames < budget.frames:
        course.append(budget.progress(frames))
        frames += 10_000
        budget.observe(frames, curve(frames / 1e6) + noise * random.normal())
    return budget, np.array(course)


@pytest.mark.parametrize("seed", range(5))
def test_the_budget_follows_the_curve_whatever_its_units(seed):
    def frames(curve):
        plain, _ = spent(curve, 0.01, seed)
        assert spent(lambda x: 1e4 * curve(x) - 1e6, 100, seed)[0].frames == plain.frames
        return plain.frames, plain.reason

    quick, slow = frames(lambda x: min(20 * x, 1)), frames(lambda x: min(x / 3, 1))
    assert quick[0] < 1_200_000 and 4_500_000 < slow[0] < 7_000_000
    assert quick[1] == slow[1] == "the return has levelled off"
    assert frames(lambda x: math.exp(x / 4)) == (
        pytest.approx(20e6, rel=0.01),
        "max_frames is 20,000,000",
    )
    assert frames(lambda x: 0.0) == (pytest.approx(3.75e6, rel=0.1), "the return has not risen")
    assert frames(lambda x: min(max(x - 2, 0), 1))[0] > 4_500_000


@pytest.mark.parametrize("seed", range(8))
def test_noise_does_not_end_a_slow_rise_early(seed):
    budget, _ = spent(lambda x: 1 - (1 + 25 * x) ** -0.55, 0.06, seed)
    assert 1_800_000 < budget.frames < 4_500_000


def test_the_schedules_wait_at_their_middle_and_then_finish():
    budget, course = spent(lambda x: min(x / 2, 1))
    progress, rate = course.T
    assert (np.diff(progress) >= 0).all() and progress[-1] > 0.99
    assert (progress[25:200] == 0.5).all() and budget.progress(10**9)[0] == 1
    assert rate[50] == 1 and rate[200] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("task", "settings", "kind"),
    [
        ("mine:make", {}, "soap"),
        ("mine:make", {"learner": "reinforce"}, "muon"),
        ("foraging/8x8-2p-2f", {}, "muon"),
        ("foraging/8x8-2p-2f", GENERAL, "soap"),
        ("foraging/8x8-2p-2f", {"preset": "paper"}, "rmsprop"),
    ],
)
def test_the_recipes_ppo_trains_with_soap(task, settings, kind):
    assert resolve("ic3net", task, {"learner": "ippo"} | settings).optim.kind == kind


def test_a_given_budget_is_exact():
    assert resolve("silent", "mine:make", {"frames": 10**6}).max_frames is None
    assert resolve("silent", "mine:make", {"frames": 5, "max_frames": 9}).max_frames == 9
    with pytest.raises(InputError, match="max_frames is below frames"):
        resolve("silent", "mine:make", {"max_frames": 9})


@pytest.mark.thorough
def test_a_growing_run_resumes_exactly_and_says_why_it_stopped(tmp_path):
    settings = {"frames": 200, "max_frames": 660} | GENERAL
    whole = train_small("commnet", "beacon", settings, out=tmp_path / "whole")
    assert 450 < whole["frames"] < 800 and whole["stopped_because"] == "max_frames is 660"
    with pytest.raises(Interrupted):
        train_small("commnet", "beacon", settings, out=tmp_path / "broken", seconds=0)
    for _ in range(3):
        with pytest.raises(Interrupted):
            api.resume(tmp_path / "broken", quiet=True, seconds=0)
    api.resume(tmp_path / "broken", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    with pytest.raises(InputError, match="has already run"):
        api.resume(tmp_path / "whole", frames=200, quiet=True)
    longer = api.resume(tmp_path / "whole", frames=2000, quiet=True)
    assert 2000 <= longer["frames"] < 2200 and "stopped_because" not in longer
    stored = json.loads((tmp_path / "whole" / "config.json").read_text())["settings"]
    assert (stored["frames"], stored["max_frames"]) == (2000, None)


@pytest.mark.thorough
def test_it_finds_sensors_optimum(tmp_path):
    settings = {"frames": 100_000, "seed": 7, "eval.points": 1} | GENERAL
    assert api.train("commnet", "sensor", settings, out=tmp_path, quiet=True)["return"] > 14


@pytest.mark.parametrize(
    ("settings", "keeps"), [({}, True), ({"receiver.keep": 0}, False), ({"env.agents": 17}, False)]
)
def test_a_small_team_still_hears_what_a_silent_sender_last_said(settings, keeps):
    gate = {"gate": {"kind": "random", "rate": 0.1}}
    _, _, policy, episodes = collected("immac", "beacon", GENERAL, settings, gate)
    inbox = policy.unroll(episodes, [keys.INBOX])[keys.INBOX][:, :-1].flatten(2)
    speaks = episodes[keys.SEND_RATE][:, :-1].flatten(2).any(-1)
    spoke_before = ~speaks & (speaks.cumsum(1) > 0)
    assert spoke_before.any() and (inbox[spoke_before].any(-1) == keeps).all()


@pytest.mark.slow
def test_a_team_that_has_learned_to_steer_does_not_drift_off(tmp_path, root, monkeypatch):
    """Under Muon, this return peaks near 21 and then falls by a third."""
    monkeypatch.syspath_prepend(root / "benchmarks" / "unseen")
    settings = {"seed": 3001, "frames": 1_000_000, "eval.points": 10}
    api.train("commnet", "gantry:Gantry", settings, out=tmp_path, quiet=True)
    with (tmp_path / "metrics.csv").open() as file:
        earned = np.array([float(row["return"]) for row in csv.DictReader(file)])
    assert earned[3] > 27 and (earned > 0.95 * np.maximum.accumulate(earned)).all()
