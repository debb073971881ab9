"""The baseline's correction by the last rewards."""

from dataclasses import replace

import pytest
import torch
from support import collected

from commrl.core import keys
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.baseline import refitted
from commrl.pipelines.policy.policy import acting_mask


def random_batch(seed, episodes=40, steps=5, agents=3):
    draws = torch.Generator().manual_seed(seed)
    value = torch.randn(episodes, steps + 1, agents, 1, generator=draws)
    reward, returns, chance = torch.randn(3, episodes, steps, agents, 1, generator=draws)
    return value, reward, returns, chance < 1


@pytest.mark.parametrize("seed", range(3))
def test_it_is_least_squares_on_those_who_act(seed):
    value, reward, returns, acting = random_batch(seed)
    rows = acting[:, 3, :, 0]
    known = [value[:, 3] ** 0, value[:, 3], value[:, 2], reward[:, 2], reward[:, 1]]
    known, error = torch.cat(known, -1)[rows], (returns[:, 3] - value[:, 3])[rows]
    fit = known @ torch.linalg.lstsq(known, error).solution
    change = refitted(value, reward, returns, acting) - value
    torch.testing.assert_close(change[:, 3][rows], (1 - 5 / rows.any(1).sum()) * fit)
    assert not change[:, :-1][~acting].any() and not change[:, -1].any()


def test_a_few_episodes_keep_their_baseline():
    value, *rest = random_batch(0, episodes=5)
    assert refitted(value, *rest).equal(value)


@pytest.mark.parametrize("size", [0, 1e-6, 1, 1e6])
def test_constant_rewards_and_empty_times_make_no_error_larger(size):
    value, reward, returns, acting = random_batch(1)
    value, returns, acting[:, -1] = size * value, size * returns, False
    fitted = refitted(value, torch.full_like(reward, size), returns, acting)
    before, after = (((returns - x[:, :-1]) * acting).square().sum((0, 2)) for x in (value, fitted))
    assert (after <= before).all()


def test_advantages_lose_an_episodes_luck_and_keep_the_actions_effect():
    settings = {"preset": "general", "train.envs": 512, "pg.normalise": False}
    config, _, _, episodes = collected("silent", "beacon", settings)
    torch.manual_seed(0)
    reward, acted = episodes[keys.after(keys.REWARD)], acting_mask(episodes)[:, 2:-1]
    luck, effect = 10 * torch.randn_like(reward[:, :1]), torch.randn_like(reward)
    reward.copy_(luck + effect)

    def estimated(refit):
        pg, train = replace(config.pg, refit_baseline=refit), replace(config.train, td_lambda=1)
        return advantages(episodes, torch.zeros_like(reward), train, pg)[0][:, 2:][acted]

    own = effect[:, 2:-1][acted]
    assert estimated(True).std() < 0.15 * estimated(False).std()
    assert (estimated(True) * own).mean().item() == pytest.approx(1, abs=0.1)
