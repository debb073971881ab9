"""The built-in tasks as VMAS scenarios and PettingZoo environments, against the tasks' own."""

import numpy as np
import pytest
import torch
from support import quick_options

from commrl import envs
from commrl.core import keys

vmas, _ = pytest.importorskip("vmas"), pytest.importorskip("pettingzoo")


@pytest.mark.parametrize("name", envs.TASKS)
def test_a_vmas_scenario_follows_the_same_rules(name):
    from commrl.envs.exposed.as_vmas import Scenario

    options = quick_options(name) | {"horizon": 6}
    outer = vmas.make_env(Scenario(name), 3, continuous_actions=False, seed=1, **options)
    first = torch.stack(outer.reset(seed=2), 1)
    assert torch.equal(first, torch.stack(outer.reset(seed=2), 1))
    env = envs.make(name, 3, **options)
    env.load_state_dict(outer.scenario.env.state_dict())
    for _ in range(6):
        action = env.rand_action()[keys.ACTION]
        seen, paid, done, infos = outer.step(list(action.T))
        now = env.advance(action, ~env.outputs()[keys.DONE][:, 0])
        assert torch.equal(torch.stack(seen, 1), now[keys.OBSERVATION])
        assert torch.equal(torch.stack(paid, 1), now[keys.REWARD][..., 0])
        assert torch.equal(done, now[keys.DONE][:, 0])
        assert torch.equal(infos[-1]["action_mask"], now[keys.ACTION_MASK][:, -1])
    outer.reset_at(1)
    assert outer.done().tolist() == [True, False, True]


def test_continuous_vmas_actions_take_the_nearest_level():
    from commrl.envs.exposed.as_vmas import Scenario

    outer, env = vmas.make_env(Scenario("spread"), 1), envs.make("spread")
    seen = outer.step([torch.tensor([[push]]) for push in (0.1, -0.9, -0.4, 0.6)])[0]
    env.reset()
    assert torch.equal(torch.stack(seen, 1), env.advance(torch.arange(4)[None])[keys.OBSERVATION])


@pytest.mark.parametrize("name", envs.TASKS)
@pytest.mark.thorough
def test_a_pettingzoo_environment_passes_its_api_test_and_follows_the_rules(name):
    from pettingzoo.test import parallel_api_test

    from commrl.envs.exposed.as_pettingzoo import parallel_env

    options = quick_options(name) | {"horizon": 6}
    outer, env = parallel_env(name, **options), envs.make(name, seed=4, **options)
    parallel_api_test(outer, 10)
    outer.reset(seed=4), env.reset()
    while outer.agents:
        action = env.rand_action()[keys.ACTION]
        seen, paid, _, cut, _ = outer.step(dict(zip(outer.agents, action[0].tolist(), strict=True)))
        now = env.advance(action)[0]
        assert np.array_equal(list(seen.values()), now[keys.OBSERVATION])
        assert list(paid.values()) == now[keys.REWARD].flatten().tolist()
        assert np.array_equal(outer.state(), now[keys.STATE])
    assert now[keys.DONE] and set(cut.values()) == {now[keys.TRUNCATED].item()}
