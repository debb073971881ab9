"""The bonus that a team gets while it has found next to no reward."""

import pytest
import torch
from support import assert_same_run, collected, train_small

from commrl.core import keys
from commrl.pipelines.learning.curiosity import EarlyCuriosity
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.run import RunFolder
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

REWARD = keys.after(keys.REWARD)
# Three agents must load one food at once, which random play does once in 200,000 frames.
BARREN = "foraging/grid-1s-11x11-6p-4f-coop"
SHORT = {"env.max_level": 1, "env.horizon": 25}


def paying(episodes, count, usual=0.0):
    """These episodes with `usual` at every step, and one other reward in the first `count`."""
    reward = torch.full_like(episodes[REWARD], usual)
    reward[:count, 0] += 1
    return episodes.copy().set(REWARD, reward)


@pytest.fixture
def barren():
    _, env, _, episodes = collected("silent", BARREN, SHORT, {"train.envs": 16})
    return env.task, episodes


@pytest.mark.parametrize("usual", [0.0, -1.0])
def test_only_a_collection_with_no_reward_gets_a_bonus_until_enough_are_found(barren, usual):
    task, episodes = barren
    curiosity, acting = EarlyCuriosity(task, 0.1), acting_mask(episodes)
    for count, deviation in [(0, 0.1), (1, 0), (0, 0.1), (16, 0), (14, 0), (0, 0.1)]:
        given = paying(episodes, count, usual)
        result = curiosity(given)
        bonus = result[keys.BONUS]
        assert bonus[acting].std().item() == pytest.approx(deviation, rel=0.01)
        assert bonus[acting].mean().item() == pytest.approx(0, abs=1e-6)
        assert not bonus[~acting].any() and result[REWARD].equal(given[REWARD])
    for count in (1, 0):
        assert keys.BONUS not in curiosity(paying(episodes, count, usual)).keys(True)


def test_the_bonus_ends_with_the_schedule_and_adds_to_a_methods_own(barren):
    task, episodes = barren
    curiosity, episodes = EarlyCuriosity(task, 0.1), paying(episodes, 0)
    episodes[keys.BONUS] = torch.ones_like(episodes[REWARD])
    curiosity.set_progress(0.5)
    bonus = curiosity(episodes)[keys.BONUS][acting_mask(episodes)]
    assert (bonus.mean().item(), bonus.std().item()) == pytest.approx((1, 0.05), rel=0.01)
    curiosity.set_progress(1)
    assert curiosity(episodes)[keys.BONUS].eq(1).all()


def test_the_step_that_reaches_a_new_observation_earns_most_in_any_units(barren):
    task, episodes = barren
    seen = torch.zeros_like(episodes[keys.OBSERVATION])
    seen[..., :3] = torch.randint(2, (*seen.shape[:-1], 3))
    seen[5, 8, 2, 3:6] = 1
    bonuses = []
    for units in (1, torch.logspace(-3, 3, task.obs_size)):
        curiosity = EarlyCuriosity(task, 0.1)
        batch = paying(episodes, 0).set(keys.OBSERVATION, (seen + 2) * units)
        bonuses.append([curiosity(batch)[keys.BONUS] for _ in range(30)][-1])
    assert bonuses[0][5, 7, 2] == bonuses[0].max() > 0.5
    torch.testing.assert_close(*bonuses, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("task", ["predator-prey/medium", "traffic-junction/easy"])
def test_compact_observations_and_empty_slots_are_scored(task):
    _, env, _, episodes = collected("silent", task)
    episodes[REWARD] = torch.zeros_like(episodes[REWARD])
    bonus = EarlyCuriosity(env.task, 1.0)(episodes)[keys.BONUS][:, :-1]
    arrived = acting_mask(episodes)[:, :-1] & episodes[keys.ALIVE][:, 1:]
    assert bonus[arrived].std().item() == pytest.approx(1, rel=0.02)
    assert not bonus[~arrived].any()


@pytest.mark.parametrize("learner", ["ippo", "qmix"])
def test_a_task_that_pays_at_once_trains_as_without_curiosity(tmp_path, learner):
    settings = {"preset": "general", "learner": learner, "frames": 800, "train.envs": 16}
    for weight in (0, 0.1):
        out = tmp_path / str(weight)
        train_small("commnet", "beacon", settings, {"train.curiosity": weight}, out=out)
    without, with_it = (RunFolder(tmp_path / name).read_checkpoint() for name in ("0", "0.1"))
    torch.testing.assert_close(without["policy"], with_it["policy"], rtol=0, atol=0)


@pytest.mark.parametrize(("learner", "window"), [("ippo", 10), ("qmix", None)])
def test_a_curious_run_resumes_exactly(tmp_path, learner, window):
    settings = SHORT | {"frames": 450, "learner": learner, "train.window": window}
    train_small("silent", BARREN, settings, out=tmp_path / "whole")
    with pytest.raises(Interrupted):
        train_small("silent", BARREN, settings, out=tmp_path / "broken", seconds=0)
    api.resume(tmp_path / "broken", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_the_bonus_does_not_drown_a_reward_that_is_found_now_and_then(tmp_path):
    settings = {"preset": "general", "frames": 300_000, "seed": 5001, "eval.points": 1}
    assert api.train("commnet", "hallway", settings, out=tmp_path, quiet=True)["success"] > 0.9


@pytest.mark.slow
def test_a_team_finds_food_that_random_play_does_not(tmp_path):
    settings = SHORT | {"frames": 600_000, "seed": 3, "eval.points": 1}
    assert api.train("commnet", BARREN, settings, out=tmp_path, quiet=True)["summed_return"] > 0.1
