"""What every task promises as a TorchRL environment."""

import pytest
import torch
from support import quick_options
from torchrl.envs.utils import check_env_specs

from commrl import envs
from commrl.core import compact, keys
from commrl.core.errors import InputError


def rollout(env, steps=12):
    torch.manual_seed(1)
    return env.rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize("compact_form", [False, True])
@pytest.mark.parametrize("name", envs.TASKS)
def test_specs(name, compact_form):
    env = envs.make(name, num_envs=3, compact=compact_form, **quick_options(name))
    check_env_specs(env)
    step, n = env.rand_step(env.reset()), env.n_agents
    assert step[keys.ACTION].shape == step[keys.TEAM].shape == (3, n)
    assert step[keys.ACTION_MASK].shape == (3, n, env.n_actions)
    for key in (keys.ALIVE, keys.IS_INIT, keys.REWARD, keys.AGENT_TERMINATED):
        assert step[keys.after(key)].shape == (3, n, 1)
    assert step[keys.IS_INIT].all()


@pytest.mark.parametrize("name", ["predator-prey/medium", "traffic-junction/hard"])
def test_compact_and_dense_observations_agree(name):
    wide = envs.make(name, 4, vision=1)
    narrow = rollout(envs.make(name, 4, vision=1, compact=True))[keys.OBSERVATION]
    assert torch.equal(compact.dense(narrow, wide.obs_size), rollout(wide)[keys.OBSERVATION])


@pytest.mark.parametrize(
    "name", ["blocker", "beacon", "predator-prey/easy", "traffic-junction/easy"]
)
def test_the_seed_alone_decides_the_draws(name):
    first, again, other = (
        rollout(envs.make(name, 8, seed))[keys.OBSERVATION] for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    env, before = envs.make(name, 8), torch.get_rng_state()
    env.step(env.reset().update(env.full_action_spec.zero()))
    assert torch.equal(before, torch.get_rng_state())


def test_partial_steps_and_resets_leave_the_others_alone():
    env = envs.make("spread", 2)
    start = env.reset()
    down = torch.zeros(2, 4, dtype=torch.long)
    moved = env.step(
        start.clone().update({keys.ACTION: down, "_step": torch.tensor([True, False])})
    )
    moved = moved["next"]
    assert not torch.equal(moved[keys.STATE][0], start[keys.STATE][0])
    assert torch.equal(moved[keys.STATE][1], start[keys.STATE][1])
    assert moved[keys.REWARD].sum((1, 2)).tolist() == [-4, 0]
    kept = env.reset(moved.clone().set("_reset", torch.tensor([[False], [True]])))
    assert torch.equal(kept[keys.STATE], moved[keys.STATE])
    assert env.world["step"].tolist() == [1, 0]


def test_a_time_limit_truncates_and_an_end_terminates():
    limit = envs.make("predator-prey/easy-competitive", 4).rollout(99)["next"]
    assert limit.shape[1] == 20 and limit[keys.TRUNCATED][:, -1].all()
    assert not limit[keys.TERMINATED].any() and not limit[keys.AGENT_TERMINATED].any()
    end = envs.make("beacon", 4).rollout(99)["next"]
    assert end.shape[1] == 8 and end[keys.TERMINATED][:, -1].all()
    assert not end[keys.TRUNCATED].any() and end[keys.AGENT_TERMINATED][:, -1].all()


def test_beacon_shows_one_cue_early_and_pays_the_share_who_follow_it():
    env = envs.make("beacon", 4000)
    td, cues, rewards = env.reset(), [], []
    for step in range(8):
        assert (td[keys.OBSERVATION][..., :8].argmax(-1) == step).all()
        assert (td[keys.OBSERVATION].sum(-1) == 2).all()
        assert (td[keys.STATE] == td[keys.STATE][0]).all()  # the door is not in the state
        cues.append(td[keys.OBSERVATION][..., 12:])
        door = sum(cues).sum(1).argmax(-1)
        action = torch.stack([door, door, door, (door + 1) % 5], 1)
        td = env.step(td.set(keys.ACTION, action))["next"]
        rewards.append(td[keys.REWARD])
    cues = torch.stack(cues, 1)
    assert (cues.sum((1, 2, 3)) == 1).all()
    for axes, shares in [((2, 3), [0.25] * 4 + [0] * 4), ((1, 3), [0.25] * 4), ((1, 2), [0.2] * 5)]:
        assert cues.sum(axes).mean(0).tolist() == pytest.approx(shares, abs=0.03)
    assert not sum(rewards[:-1]).any() and (rewards[-1] == 0.75).all()


def test_blocker_keeps_its_columns_unless_fresh():
    stale, fresh = envs.make("blocker", 50, fresh=False), envs.make("blocker", 50)
    starts = stale.reset()[keys.STATE]
    assert (starts == starts[0]).all() and torch.equal(stale.reset()[keys.STATE], starts)
    assert not torch.equal(fresh.reset()[keys.STATE], fresh.reset()[keys.STATE])


def test_the_curriculum_moves_only_an_unset_add_rate():
    follows, fixed = (envs.make("traffic-junction/medium", add_rate=rate) for rate in (None, 0.7))
    assert follows.task.add_rate == 0.2
    for progress, rate in [(0, 0.05), (0.375, 0.12), (1, 0.2)]:
        follows.set_progress(progress)
        fixed.set_progress(progress)
        assert (follows.task.add_rate, fixed.task.add_rate) == (rate, 0.7)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bloker", {}, "did you mean 'blocker'"),
        ("blocker", {"frsh": True}, "did you mean 'fresh'"),
        ("blocker", {"fresh": 3}, "true or false"),
        ("blocker", {"num_envs": 0}, "num_envs"),
        ("blocker", {"device": "cuda:99"}, "not available"),
        ("traffic-junction/easy", {"add_rate": 1.5}, r"add_rate .*\[0, 1\]"),
        ("predator-prey/easy", {"predators": 25}, "do not fit"),
        ("predator-prey/hard", {"num_envs": 2**20, "size": 100, "vision": 5}, "would fit"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(InputError, match=message):
        envs.make(name, **options)


@pytest.mark.parametrize("action", [[[0, 0, -1]], [[0, 0, 5]], [[0.0, 0.0, 0.0]], [[0, 0]]])
def test_bad_actions(action):
    env = envs.make("blocker")
    with pytest.raises(InputError, match="agents/action"):
        env.step(env.reset().exclude(keys.AGENTS).set(keys.ACTION, torch.tensor(action)))
