"""Foraging against the lbforaging package, step by step and in random play."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from commrl import envs
from commrl.core import keys
from commrl.core.compiling import has_compiler
from commrl.core.errors import InputError

IDS = [
    "2s-10x10-3p-3f",
    "8x8-2p-2f-coop",
    "2s-5x5-9p-4f",
    "1s-6x6-4p-2f-ind-pen",
    "grid-1s-7x7-6p-4f-coop",
    "grid-5x5-3p-1f-pen",
]


def original(name):
    package, options = pytest.importorskip("lbforaging.foraging"), envs.default_options(name)
    game = package.ForagingEnv(
        players=options.agents,
        min_player_level=1,
        max_player_level=options.max_level,
        min_food_level=1,
        max_food_level=options.max_food_level,
        field_size=(options.size, options.size),
        max_num_food=options.foods,
        sight=options.sight,
        max_episode_steps=options.horizon,
        force_coop=options.coop,
        penalty=options.penalty,
    )
    if options.observation == "grid":  # the package gives these a space that Gymnasium refuses
        anything = SimpleNamespace(contains=lambda seen: True)
        game._grid_observation, game.observation_space = True, [anything] * options.agents
    return game


def things_of(game):
    foods = [(row, column, game.field[row, column]) for row, column in np.argwhere(game.field)]
    foods += [(0, 0, 0)] * (game.max_num_food - len(foods))
    return torch.tensor([*foods, *((*p.position, p.level) for p in game.players)]).T.float()


def flat(observations):
    return np.stack(observations).reshape(len(observations), -1)


@pytest.mark.parametrize("name", IDS)
def test_every_step_agrees_with_the_package(name):
    games, luck = [original(f"foraging/{name}") for _ in range(12)], np.random.default_rng(0)
    env, first = (
        envs.make(f"foraging/{name}", 12),
        [g.reset(seed=i)[0] for i, g in enumerate(games)],
    )
    env.world["things"] = torch.stack(list(map(things_of, games)))
    env.world["spawned"] = torch.tensor([float(game.field.sum()) for game in games])
    np.testing.assert_array_equal(env.outputs()[keys.OBSERVATION], list(map(flat, first)))
    running, eaten = list(range(12)), 0
    while running:
        actions = luck.choice(6, (12, env.n_agents), p=[0.02, 0.14, 0.14, 0.14, 0.14, 0.42])
        now = env.advance(torch.tensor(actions))
        assert now[keys.ACTION_MASK].all()
        for index in list(running):
            seen, paid, over, _, _ = games[index].step(actions[index])
            np.testing.assert_array_equal(now[keys.OBSERVATION][index], flat(seen))
            np.testing.assert_allclose(now[keys.REWARD][index, :, 0], paid, atol=1e-6)
            assert (now[keys.TERMINATED][index], now[keys.TRUNCATED][index]) == (over, False)
            eaten += max(paid) > 0
            if over:
                running.remove(index)
                assert now[keys.SUCCESS][index] == (not games[index].field.any())
    assert eaten or "coop" in name


@pytest.mark.parametrize("name", ["2s-6x6-3p-3f", "5x5-2p-4f-coop"])
def test_starts_and_random_play_have_the_packages_statistics(name):
    def figures(things, earned):
        there = things[:, 2:] > 0
        each = [(things * there).sum(2), (things * there).square().sum(2), there.sum(2)]
        return torch.cat([*each, things[:, 2, -2:], earned[:, None]], 1)

    env, luck = (
        envs.make(f"foraging/{name}", 8000, horizon=12, compile=False),
        np.random.default_rng(0),
    )
    torch.manual_seed(0)
    things = env.world["things"]
    for _ in range(12):
        now = env.advance(env.rand_action()[keys.ACTION])
    ours, starts, earned = figures(things, now[keys.STATS, "summed_return"][:, 0]), [], []
    for seed in range(400):
        (game := original(f"foraging/{name}")).reset(seed=seed)
        starts.append(things_of(game))
        earned.append(sum(sum(game.step(row)[1]) for row in luck.choice(6, (12, env.n_agents))))
    theirs = figures(torch.stack(starts), torch.tensor(earned).float())
    error = ours.std(0) * (1 / len(ours) + 1 / len(theirs)) ** 0.5
    assert ((ours.mean(0) - theirs.mean(0)).abs() <= 4 * error).all()


def test_every_registered_id_means_what_it_does_in_the_package():
    pytest.importorskip("lbforaging")
    import gymnasium

    specs = [spec for name, spec in gymnasium.registry.items() if name.startswith("Foraging")]
    assert len(specs) > 1000
    for spec in specs[::7]:
        ours, theirs = envs.default_options(f"foraging/{spec.id}"), spec.kwargs
        assert (ours.size, ours.size) == theirs["field_size"]
        same = {
            "agents": "players",
            "foods": "max_num_food",
            "coop": "force_coop",
            "sight": "sight",
        }
        same |= {"horizon": "max_episode_steps", "max_level": "max_player_level"}
        assert all(getattr(ours, name) == theirs[other] for name, other in same.items())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("8x9-2p-2f", "square"),
        ("8x8", "its form"),
        ("3x3-9p-1f", "do not fit"),
        ("999x999-2p-1f", "size"),
    ],
)
def test_a_bad_id_is_refused_by_its_cause(name, cause):
    with pytest.raises(InputError, match=cause):
        envs.make(f"foraging/{name}")


def test_many_environments_run_compiled_and_give_the_same():
    fast, plain = (envs.make("foraging/2s-6x6-3p-2f", 1030, compile=on) for on in (True, False))
    for step in range(20):
        action, going = plain.rand_action()[keys.ACTION], torch.arange(1030) >= step
        ours, theirs = (env.advance(action, going).to_dict() for env in (fast, plain))
        torch.testing.assert_close(ours, theirs)
    assert plain.world["summed_return"].any()
    assert all(rule.active == has_compiler() for rule in fast.task._compiled.values())
