"""Collections of a fixed number of steps, with episodes that run across them."""

import csv

import pytest
import torch
from support import METHODS, assert_same_run, build, loss_for, quick_options, train_small
from torch.testing import assert_close

from commrl.core import keys
from commrl.pipelines.config.sections import PolicyGradient, Train
from commrl.pipelines.learning import EpisodeBuffer, EpisodeCollector
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.run import Run, evaluation
from commrl.pipelines.run.metrics import Tally
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

LINK = {"channel": {"loss": 0.3, "burst": 2, "delay": 2, "bits": 4}}


def windows(method, task, steps, *settings):
    config, env, policy = build(method, task, {"env": quick_options(task)}, *settings)
    env.window = steps
    policy.keep(policy.head)
    return config, env, policy, iter(EpisodeCollector(env, policy, config.train.max_steps))


@pytest.mark.parametrize(
    ("method", "task", "settings"),
    [(method, "beacon", {"learner": "iql"}) for method in METHODS]
    + [
        ("gin", "traffic-junction/easy", LINK | {"env.horizon": 7, "env.add_rate": 0.6}),
        ("tarmac", "combat/3m", {"env.horizon": 9}),
        ("immac", "blocker", {}),
        ("commnet", "vmas/navigation", {"env.horizon": 7}),
        ("commnet", "pettingzoo/mpe2.simple_spread_v4", {"env.horizon": 7}),
    ],
)
def test_learning_repeats_acting_from_the_stored_state_and_through_replay(method, task, settings):
    _, env, policy, batches = windows(method, task, 5, settings)
    buffer = EpisodeBuffer(env, 64, 12)
    for _ in range(4):
        buffer.extend(batch := next(batches))
        assert batch.shape == (6, 6) and batch[keys.VALID][:, 0].all()
        for steps in (batch, buffer.sample()):
            again, acted = policy.unroll(steps, [policy.head])[policy.head], acting_mask(steps)
            assert_close(again * acted, steps[policy.head] * acted, atol=1e-4, rtol=1e-4)


def test_an_episode_owes_nothing_to_the_one_before_it():
    _, _, policy, batches = windows("commnet", "beacon", 20, {"channel.delay": 2})
    batch = next(batches)
    assert batch[keys.VALID][0, :, 0].tolist() == [*[*[True] * 8, False] * 2, True, True, False]
    alone = batch[:, 9:18].exclude(keys.START, keys.ENDED)
    assert_close(policy.unroll(alone, [policy.head])[policy.head], alone[policy.head])


def test_each_episode_is_counted_once_with_all_its_rewards():
    _, _, _, batches = windows("silent", "predator-prey/easy", 7, {"env.size": 3})
    tally, right = Tally(), []
    earned, length = torch.zeros(6), torch.zeros(6)
    for _ in range(12):
        tally.add_episodes(batch := next(batches))
        for row in batch.unbind(1)[:-1]:
            valid = row[keys.VALID][:, 0]
            earned, length = (
                earned + row[keys.after(keys.REWARD)].mean((1, 2)) * valid,
                length + valid,
            )
            over = valid & (row[keys.after(keys.TERMINATED)][:, 0] | (length == 20))
            right += zip(earned[over].tolist(), length[over].tolist(), strict=True)
            earned, length = earned * ~over, length * ~over
    assert tally.totals["return"][1] == len(right) > 20
    found = tally.means()
    assert [found["return"], found["length"]] == pytest.approx(torch.tensor(right).mean(0), 1e-4)


@pytest.mark.parametrize(("bootstrap", "at_limit"), [(True, 1 + 5), (False, 1)])
def test_returns_stop_at_an_episodes_end_and_bootstrap_at_the_windows(bootstrap, at_limit):
    """Rows: two steps, the final observation at a time limit, two more steps, and the last."""
    _, _, _, batches = windows("silent", "blocker", 5, {"train.max_steps": 2})
    batch = next(batches)
    batch[keys.ENDED][:, -1] = False  # as if the second episode went on
    batch[keys.after(keys.REWARD)] = torch.ones_like(batch[keys.after(keys.REWARD)])
    value = torch.full_like(batch[keys.after(keys.REWARD)], 10)
    train = Train(gamma=0.5, td_lambda=1, bootstrap=bootstrap)
    target = advantages(batch, value, train, PolicyGradient())[1][0, [0, 1, 3, 4], 0, 0]
    assert target.tolist() == [1 + at_limit / 2, at_limit, 1 + 6 / 2, 1 + 5]


@pytest.mark.parametrize("learner", ["qmix", "iql", "mappo"])
def test_a_window_as_long_as_the_episodes_gives_their_loss(learner):
    config, env, policy = build("commnet", "beacon", {"learner": learner})
    loss, env.window = loss_for(config, env, policy), 8
    window = next(iter(EpisodeCollector(env, policy)))
    whole = window.exclude(keys.START, keys.ENDED, keys.EARNED, keys.LENGTH)
    prepare = getattr(loss, "prepare", lambda batch: batch)
    assert_close(loss(prepare(window)).to_dict(), loss(prepare(whole)).to_dict())


@pytest.mark.parametrize(
    ("method", "task", "settings"),
    [
        ("immac", "blocker", {}),
        ("gin", "traffic-junction/easy", {"defence": {"reliability": True, "warmup": 1}}),
        ("commnet", "vmas/navigation", {"env.horizon": 5}),
        ("commnet", "pettingzoo/mpe2.simple_spread_v4", {"env.horizon": 5}),
        ("commnet", "relay_task:Relay", {"learner": "vdn"}),
    ],
)
@pytest.mark.thorough
def test_running_episodes_survive_a_resume_and_an_evaluation(tmp_path, method, task, settings):
    settings = settings | {"train.window": 3, "frames": 260}
    train_small(method, task, settings, out=tmp_path / "whole")
    with pytest.raises(Interrupted):
        train_small(method, task, settings, out=tmp_path / "broken", seconds=0)
    for _ in range(4):
        with pytest.raises(Interrupted):
            api.resume(tmp_path / "broken", task=task, seconds=0, quiet=True)
    api.resume(tmp_path / "broken", task=task, quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    train_small(method, task, settings, {"eval.points": 7}, out=tmp_path / "watched")
    weights = (api.load(tmp_path / x, task=task)[0].state_dict() for x in ("whole", "watched"))
    assert_close(*weights, rtol=0, atol=0)


def test_scoring_in_windows_gives_the_whole_episodes_figures(monkeypatch):
    config, env, policy = build("ic3net", "predator-prey/easy", {"eval.greedy": False})
    whole = evaluation.evaluate(policy, config, 40, 1, env=env)
    monkeypatch.setattr(evaluation, "WINDOW", 3)
    pieces = evaluation.evaluate(policy, config, 40, 1, env=env)
    for name in ("return_interval", "agent_returns"):
        assert pieces.pop(name) == pytest.approx(whole.pop(name), 1e-5)
    assert pieces == pytest.approx(whole, 1e-5)
    assert play(env, policy, False).shape[1] > 4


@pytest.mark.thorough
def test_a_task_with_no_end_trains_in_windows_and_is_scored_over_a_stated_horizon(
    tmp_path, monkeypatch, capsys
):
    shapes, iteration = [], Run._iteration

    def noting(*arguments):
        for batch in iteration(*arguments):
            shapes.append(batch.shape)
            yield batch

    monkeypatch.setattr(Run, "_iteration", noting)
    settings = {"frames": 9000, "train.envs": 8, "eval": {"episodes": 2, "points": 1}}
    summary = api.train("silent", "endless_task:Endless", settings, out=tmp_path)
    assert set(shapes) == {(8, 65)} and summary["length"] == 1000 and summary["return"] > 900
    assert "1,000 steps, since random play found no end" in capsys.readouterr().err
    (row,) = csv.DictReader((tmp_path / "metrics.csv").open())
    assert float(row["train/length"]) == 1000
    assert 0 < float(row["train/kl"]) < 1 and 0 <= float(row["train/clip_fraction"]) < 1
    assert -1 <= float(row["train/explained_variance"]) <= 1
