"""Battles that vary: NDQ's maps, SMACv2's teams and starts, and a user's own."""

from functools import partial

import pytest
import torch
from combat_scripted import guided, score
from test_combat import ATTACK, DUMMIES, EAST, STOP, Fight, make
from torch.testing import assert_close

from commrl.core import keys
from commrl.core.compiling import has_compiler
from commrl.core.errors import InputError
from commrl.envs.combat import terrain
from commrl.envs.combat.roster import Units

CORNERS = torch.tensor([[3.5, 2], [3.5, 28.86], [28.5, 28], [28.5, 2]])


def places(env):
    return env.world["units"][:, :2].mT


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("1o2r_vs_4r", (3, 10, 49, 68, 50)),
        ("1o10b_vs_1r", (11, 7, 84, 148, 50)),
        ("protoss_5_vs_5", (5, 11, 92, 130, 200)),
        ("terran_5_vs_5", (5, 11, 82, 120, 200)),
        ("zerg_10_vs_11", (10, 17, 170, 306, 200)),
    ],
)
def test_sizes_follow_smacs_layout(name, sizes):
    env = make(name)
    now = env.reset()
    seen, state = now[keys.OBSERVATION].shape[-1], now[keys.STATE].shape[-1]
    assert (env.n_agents, env.n_actions, seen, state, env.horizon) == sizes and seen == env.obs_size


@pytest.mark.parametrize(("name", "allies"), [("1o2r_vs_4r", 3), ("1o10b_vs_1r", 11)])
def test_the_overlord_starts_with_the_enemy_who_waits_in_a_random_corner(name, allies):
    env = make(name, 400)
    start = places(env)
    corner = torch.cdist(start[:, 0], CORNERS).min(1)
    assert corner.values.max() < 0.15 and corner.indices.bincount().min() > 70
    assert (start[:, allies:] - start[:, :1]).abs().max() <= 0.2
    assert terrain.wall_at(env.task._terrain.walls, *start[:, 1:].unbind(-1))[0].min() > 0.3
    assert ((start[:, 1] - start[:, 2]).abs().amax(1) <= 0.2).all() == (allies == 3)
    alone = torch.cdist(start[:, 1:allies], start[:, :1]).amin((1, 2)) > 7
    for _ in range(4):
        now = env.advance(torch.where(torch.arange(allies) == 0, ATTACK, STOP).expand(400, -1))
    assert (places(env) - start)[alone][:, allies:].norm(dim=-1).max() < 1.6
    assert now[keys.ACTION_MASK][alone, 0, ATTACK].all() and not now[keys.REWARD][alone].any()


@pytest.mark.parametrize(("name", "least"), [("1o2r_vs_4r", 0.65), ("1o10b_vs_1r", 0.95)])
def test_fighters_who_know_the_way_mostly_win(name, least):
    _, won, _ = score(make(name, 64), partial(guided, wait=0))
    assert won.float().mean() > least


def test_a_blast_hits_all_ground_enemies_near_it_once_and_harder_if_they_are_light():
    spots = [(10, 16), (9, 12), (11, 16), (10, 18.5), (10, 13.2), (10.5, 15)]
    fight = Fight("1 baneling, 1 overlord", "1 dummy_marauder, 2 dummy_marine, 1 overlord", spots)
    assert fight.play(ATTACK, STOP).health.tolist() == [0, 200, 125 - 19, 10, 45, 200]
    assert fight.play(0, STOP, steps=3).health.tolist() == [0, 200, 125 - 19, 10, 45, 200]
    assert not fight.now[keys.DONE]


def test_a_baneling_that_is_killed_goes_off_too():
    spots = [(10, 16), (3, 16), (12, 16)]
    fight = Fight("1 baneling, 1 overlord", "1 marine", spots, health=[1.0, 200, 45])
    assert fight.play(STOP, STOP).health.tolist() == [0, 200, 10]


@pytest.mark.parametrize(("banelings", "wins"), [(7, False), (8, True)])
def test_a_roach_takes_eight_blasts(banelings, wins):
    ring = torch.polar(torch.tensor(1.1), torch.arange(banelings) * 6.283 / banelings)
    spots = [(3, 16), *(torch.view_as_real(ring) + 16).tolist(), (16, 16)]
    fight = Fight(f"1 overlord, {banelings} baneling", "1 roach", spots)
    fight.play(STOP, *[ATTACK] * banelings)
    assert fight.now[keys.SUCCESS].item() == wins


def test_teams_are_drawn_as_smacv2_draws_them():
    kinds = make("protoss_5_vs_5", 4000).world["kinds"]
    assert torch.equal(kinds[:, :5], kinds[:, 5:].sort(1).values - 3)
    assert_close(
        kinds[:, :5].flatten().bincount() / 20_000,
        torch.tensor([0.45, 0.45, 0.1]),
        atol=0.012,
        rtol=0,
    )
    options = {"allies": "2 random", "enemies": "1 zealot, 3 random", "mix": "1 marine, 1 medivac"}
    kinds = make("3m", 6000, **options).world["kinds"]
    # Of the three pairs that are not all medivacs, two have one. The enemy's extra is never one.
    assert (kinds[:, 0] == 0).all() and kinds[:, 1].float().mean() == pytest.approx(2 / 3, abs=0.02)
    assert (kinds[:, 2] == 2).all() and (kinds[:, 5] == 3).all()
    assert (kinds[:, 3:5] == 4).float().mean(0).tolist() == pytest.approx([1 / 3] * 2, abs=0.02)


def test_starts_are_laid_out_as_in_smacv2():
    allies, enemies = places(make("terran_10_vs_11", 500, starts="reflect")).split([10, 11], 1)
    mirrored = torch.stack([32 - enemies[:, :10, 0], enemies[:, :10, 1]], -1)
    assert torch.cdist(allies, mirrored).amin(2).max() < 0.35
    assert allies[..., 0].max() < 15.2 and enemies[..., 0].min() > 15.8
    assert allies.mean((0, 1)).tolist() == pytest.approx([7.5, 16], abs=0.4)
    allies, enemies = (places(make("zerg_20_vs_20", 500, starts="surround")) - 16).split(20, 1)
    assert allies.abs().max() <= 0.1 and enemies.abs().min() >= 1.9
    assert (enemies[..., 0].abs() - enemies[..., 1].abs()).abs().max() < 0.5
    diagonal = (enemies > 0).long() @ torch.tensor([1, 2])
    groups = torch.tensor([len(row.unique()) for row in diagonal]).bincount()
    assert groups[1:].min() > 95 and diagonal.flatten().bincount().min() > 2000
    surrounded = (places(make("zerg_5_vs_5", 1000))[:, :5] - 16).abs().amax((1, 2)) <= 0.1
    assert surrounded.float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("race", ["protoss", "terran", "zerg"])
def test_a_drawn_team_fights_exactly_as_that_fixed_team_does(race):
    torch.manual_seed(0)
    drawn = make(f"{race}_5_vs_5", 48, starts="surround")
    names = [kind.split()[1] for kind in drawn.task.options.mix.split(",")]
    kinds = drawn.world["kinds"]
    chosen = next(i for i, row in enumerate(kinds) if len(row.unique()) == 6)
    # The fixed team lists each slot as a kind of its own, to keep the order.
    units = [{"name": f"u{i}", "like": names[kind % 3]} for i, kind in enumerate(kinds[chosen])]
    sides = [", ".join(f"1 u{i}" for i in range(first, first + 5)) for first in (0, 5)]
    fixed = make(f"{race}_5_vs_5", units=units, allies=sides[0], enemies=sides[1])
    fixed.world |= fixed.task.world_of(drawn.world["units"][chosen, None], fixed.world["kinds"], {})
    earned = 0
    for _ in range(25):
        action, noise = drawn.rand_action()[keys.ACTION], drawn.task.draw(48, None)
        changes, paid = drawn.task.step(drawn.world, action, noise)
        own = {"cooldown_noise": noise["cooldown_noise"][chosen, None]}
        alike, paid_alike = fixed.task.step(fixed.world, action[chosen, None], own)
        assert_close(changes["units"][chosen], alike["units"][0], atol=1e-3, rtol=1e-4)
        assert_close(paid[chosen], paid_alike[0])
        assert torch.equal(changes["legal"][chosen], alike["legal"][0])
        drawn.world |= changes
        fixed.world |= alike | {"units": changes["units"][chosen, None]}
        earned += paid[chosen, 0]
    assert earned > 0


def test_each_unit_has_its_own_sight_and_order_range_and_smacv2_shows_its_place():
    units = [*DUMMIES, {"name": "scout", "like": "marine", "sight": 16, "order_range": 11}]
    options = {"units": units, "protocol": "smacv2"}
    fight = Fight(
        "1 scout, 1 marine", "1 dummy_marine", [(8, 16), (8, 12), (18, 16)], options=options
    )
    scout, marine = fight.now[keys.OBSERVATION][0].tolist()
    assert scout[4:9] == [1, 10 / 16, 10 / 16, 0, 1] and not any(marine[4:11])
    assert scout[-5:] == [1, 8 / 32, 16 / 32, 1, 0]
    assert fight.now[keys.ACTION_MASK][0, :, ATTACK].tolist() == [True, False]


def test_an_enemys_healing_pays_in_smac_but_not_in_smacv2():
    def paid(protocol):
        spots, options = [(3, 16), (28, 16)], {"protocol": protocol}
        fight = Fight("1 marine", "1 dummy_zergling", spots, options=options, health=[45.0, 9])
        fight.play(STOP)
        return fight.now[keys.REWARD].item()

    assert paid("smac") > 0 == paid("smacv2")


def test_with_epo_only_the_first_to_see_an_enemy_does_until_it_dies():
    def sees(fight):
        return (fight.now[keys.OBSERVATION][0, :, 8] > 0).tolist()

    spots = [(10.5, 16), (14, 13), (14, 19), (20, 16)]
    fight = Fight("3 marine", "1 dummy_marine", spots, options={"epo": 0})
    assert sees(fight) == [False, True, False]
    assert fight.now[keys.ACTION_MASK][0, :, ATTACK].all()
    fight.play(EAST, STOP, STOP)
    assert sees(fight) == [False, True, False]
    fight.env.world["units"][0, Units._fields.index("health"), 1] = 0
    fight.play(STOP, STOP, STOP)
    assert sees(fight) == [True, False, False]

    def seen(chance):
        env = make("3m", 600, sight=30, epo=chance)
        for _ in range(2):
            now = env.advance(torch.full((600, 3), STOP))
        return (now[keys.OBSERVATION][..., 8:19:5] > 0).float().mean((0, 2)).tolist()

    assert seen(0.3) == pytest.approx([1, 0.3, 0.3], abs=0.04) and seen(1) == [1, 1, 1]


def test_a_user_places_some_kinds_at_random_and_the_rest_keep_their_formation():
    starts = [{"allies": "stalker", "areas": [{"x": [2, 4]}, [30, 10]]}]
    start, usual = places(make("2s3z", 300, starts=starts)), places(make("2s3z", 300))
    x, y = start[:, :2].unbind(-1)
    assert (x > 29).float().mean() == pytest.approx(0.5, abs=0.07)
    assert (((x - 3).abs() <= 1.1) | ((x - 30).abs() <= 0.1)).all()
    assert 8.6 < y.min() < 9 and 23 < y.max() < 23.4  # shifted onto the strip of ground
    assert_close(start[:, 2:].mean(0), usual[:, 2:].mean(0), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allies": "3 random"}, r"env\.mix must read"),
        ({"allies": "3 random", "mix": "1 medivac, 1 baneling"}, "attack and live"),
        ({"starts": "mirror"}, "layout"),
        ({"starts": [{"allies": "zealot", "areas": [[1, 1]]}]}, "kind of allies"),
        ({"starts": [{"allies": "all"}]}, "areas"),
        ({"starts": [{"allies": "all", "area": [[1, 1]]}]}, "did you mean 'areas'"),
        ({"starts": [{"allies": "all", "areas": [[1, 40]]}]}, "below 32"),
        ({"starts": [{"allies": "all", "areas": [{"x": [5, 1]}]}]}, "lowest, highest"),
        ({"starts": [{"allies": "all", "areas": [[9, 9]]}] * 2}, "two tables"),
    ],
)
def test_bad_teams_and_starts_are_refused_by_their_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        make("3m", **options)


@pytest.mark.slow
@pytest.mark.skipif(not has_compiler(), reason="this machine has no C++ compiler")
def test_drawn_teams_compile_and_agree_with_the_eager_rules():
    options = {"mix": "2 colossus, 2 medivac, 2 baneling, 3 marine", "epo": 0.5}
    eager, compiled = (make("zerg_5_vs_5", 37, compile=on, **options) for on in (False, True))
    eager.reset(), compiled.reset()
    same = 0
    for _ in range(30):
        compiled.world, action = eager.world, eager.rand_action()[keys.ACTION]
        one, other = eager.advance(action), compiled.advance(action)
        rows = [(one[k].float() - other[k].float()).flatten(1) for k in one.keys(True, True)]
        same += (torch.cat(rows, 1).abs().amax(1) < 1e-3).sum()
    assert compiled.task._tick.active and compiled.task._outcome.active
    assert same > 0.98 * 30 * 37 and eager.world["dead_enemies"].any()
