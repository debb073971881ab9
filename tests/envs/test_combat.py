"""The combat simulator: its layout, each mechanic worked by hand, and its calibration."""

import logging

import pytest
import torch
from combat_scripted import at_random, focus_fire, score
from support import SMALL, assert_same_run
from torch.testing import assert_close

from commrl import envs
from commrl.core import compiling, keys
from commrl.core.errors import InputError
from commrl.envs.combat import terrain
from commrl.envs.combat.roster import Units
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

STOP, NORTH, SOUTH, EAST, WEST, ATTACK = 1, 2, 3, 4, 5, 6
# Agents, actions, observation, state and limit in SMAC; then random play's return in SMAClite
# with the game's unit data, where that is valid.
MAPS = {
    "3m": (3, 9, 30, 48, 60, 1.8),
    "8m": (8, 14, 80, 168, 120, 2.8),
    "5m_vs_6m": (5, 12, 55, 98, 70, 2.0),
    "2s3z": (5, 11, 80, 120, 120, 4.3),
    "3s5z": (8, 14, 128, 216, 150, 4.0),
    "3s5z_vs_3s6z": (8, 15, 136, 230, 170, 4.1),
    "MMM2": (10, 18, 176, 322, 180, 2.5),
    "6h_vs_8z": (6, 14, 78, 140, 150, 7.2),
    "corridor": (6, 30, 156, 282, 400, 3.2),
    "2c_vs_64zg": (2, 70, 332, 342, 400, None),
}
KINDS = ("marine", "marauder", "zealot", "stalker", "zergling", "hydralisk")
# Targets that neither move nor do any harm to speak of.
DUMMIES = [{"name": f"dummy_{k}", "like": k, "speed": 0, "range": 0.1} for k in KINDS]
DUMMIES += [{"name": "parked", "like": "medivac", "speed": 0}]


def make(name, count=1, **options):
    return envs.make(f"combat/{name}", count, **{"compile": False} | options)


class Fight:
    """One battle with its units placed by hand."""

    def __init__(self, allies, enemies, places, name="3m", options=(), **fields):
        options = {"allies": allies, "enemies": enemies, "units": DUMMIES} | dict(options)
        self.env = make(name, horizon=1000, **options)
        units = self.env.world["units"].clone()
        units[0, :2] = torch.tensor(places).T
        for field, values in fields.items():
            units[0, Units._fields.index(field)] = torch.tensor(values)
        self.env.world |= self.env.task.world_of(
            units, self.env.world["kinds"], self.env.task.draw(1, None)
        )
        self.now = self.env.outputs()

    @property
    def units(self):
        return Units(*self.env.world["units"][0])

    def play(self, *actions, steps=1):
        for _ in range(steps):
            self.now = self.env.advance(torch.tensor([actions]))
        return self.units

    def shots_to_kill(self):
        shots = 0
        while self.units.health[1]:
            before, after = self.units, self.play(ATTACK)
            strength = after.health[1] + after.shield[1]
            shots += bool(strength < before.health[1] + before.shield[1])
        return shots


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.thorough
def test_sizes_are_smacs_and_scripted_play_is_calibrated(name):
    *sizes, reference = MAPS[name]
    env = make(name, 48 if name == "5m_vs_6m" else 12)
    now = env.reset()
    assert [*now[keys.ACTION_MASK].shape[1:], now[keys.OBSERVATION].shape[-1]] == sizes[:3]
    assert [now[keys.STATE].shape[-1], env.horizon] == sizes[3:]
    (random, random_wins, _), (focused, wins, _) = score(env, at_random), score(env, focus_fire)
    assert not random_wins.any() and focused.mean() > random.mean() + 1
    assert reference is None or abs(random.mean() - reference) <= 1.5
    assert name != "5m_vs_6m" or wins.float().mean() <= 0.05


@pytest.mark.parametrize(
    ("attacker", "target", "shots"),
    [
        ("marine", "marine", 8),  # 45 / 6
        ("marine", "zealot", 29),  # 8 leave 2 of the shield, the next does 3, then 97 / 5
        ("marauder", "marine", 5),  # 45 / 10
        ("marauder", "stalker", 9),  # 4 × 20 on the shield, then 80 / 19
        ("stalker", "marauder", 10),  # 125 / 13
        ("zealot", "zealot", 11),  # 6 hits leave 2 of the shield, the next does 5, then 95 / 7
        ("hydralisk", "zergling", 3),  # 36 beats 35 and 0.5 regained
        ("colossus", "zergling", 1),
    ],
)
def test_shots_to_kill(attacker, target, shots):
    assert (
        Fight(f"1 {attacker}", f"1 dummy_{target}", [(10, 16), (14, 16)]).shots_to_kill() == shots
    )


def test_cooldowns_vary_within_the_games_bounds():
    units = [{"name": "wall", "like": "dummy_marine", "health": 1e4}]
    fight = Fight("1 marine", "1 wall", [(10, 16), (14, 16)], options={"units": DUMMIES + units})
    waits = torch.stack([fight.play(ATTACK).cooldown[0] for _ in range(200)])
    # A shot every 0.8608 s, plus 1/32 s of noise on average and 1/32 s until the next tick.
    assert (1e4 - fight.units.health[1]) / 6 == pytest.approx(100 / 0.9233, abs=2)
    assert 0.8608 + 1 / 16 < waits.max() <= 0.8608 + 1 / 8


def test_allies_fire_only_when_ordered_and_walk_into_range():
    fight = Fight("1 marine", "1 dummy_marine", [(10, 16), (15.9, 16)])
    assert fight.play(STOP, steps=4).health[1] == 45
    after = fight.play(ATTACK)
    assert after.health[1] == 39 and 5.75 - 2.25 / 16 <= after.x[1] - after.x[0] <= 5.75


@pytest.mark.parametrize(("action", "way"), [(NORTH, (0, 1)), (SOUTH, (0, -1)), (WEST, (-1, 0))])
def test_a_move_covers_half_a_seconds_speed(action, way):
    after = Fight("1 stalker", "1 dummy_marine", [(10, 16), (30, 16)]).play(action)
    assert_close(torch.stack([after.x[0] - 10, after.y[0] - 16]), torch.tensor(way) * 2.9531 / 2)


def test_shields_return_after_ten_seconds_and_zerg_heal():
    places, health, shield = [(2, 16), (20, 16), (25, 16)], [45, 50, 10], [0, 0, 0]
    fight = Fight(
        "1 marine", "1 dummy_zealot, 1 dummy_zergling", places, health=health, shield=shield
    )
    assert fight.play(STOP, steps=20).shield[1] == 0
    after = fight.play(STOP, steps=10)
    assert after.shield[1] == pytest.approx(2 * 5) and after.health[1] == 50
    assert after.health[2] == pytest.approx(10 + 0.2734 * 15, abs=1e-3)
    # As in SMAC, what the enemy regains is paid for: 1 + 0.137, of 200 + 20 + 185.
    assert fight.now[keys.REWARD].item() == pytest.approx(1.1367 * 20 / 405, rel=1e-3)


def test_a_medivac_heals_for_energy_and_cannot_fight_alone():
    places = [(10, 16), (12, 16), (30, 16)]
    fight = Fight("1 marauder, 1 medivac", "1 dummy_marine", places, health=[5, 150, 45])
    assert fight.now[keys.ACTION_MASK][0, :, ATTACK:].tolist() == [[False, False], [True, False]]
    after = fight.play(STOP, ATTACK, steps=4)
    assert after.health[0] == pytest.approx(5 + 9 * 2)
    assert after.cooldown[1] == pytest.approx(50 - 18 * 0.33 + 0.5625 * 2, abs=1e-3)
    assert fight.now[keys.STATE][0, 7] == pytest.approx(after.cooldown[1] / 200)

    drained = Fight(
        "1 marauder, 1 medivac", "1 dummy_marine", places, health=[5, 150, 45], cooldown=[0] * 3
    )
    assert drained.play(STOP, ATTACK, steps=4).health[0] == pytest.approx(5 + 1.09 / 0.33, abs=0.01)
    alone = Fight(
        "1 marauder, 1 medivac", "1 marine", [(10, 16), (2, 9), (13, 16)], health=[5, 150, 45]
    )
    alone.play(STOP, STOP)
    assert alone.now[keys.TERMINATED] and not alone.now[keys.SUCCESS]


def test_the_enemy_medivac_heals_the_most_hurt_and_only_marines_can_hit_it():
    places = [(14, 15), (14, 17), (19, 14), (19, 18), (18, 16)]
    fight = Fight(
        "1 marauder, 1 marine", "2 dummy_marine, 1 parked", places, health=[125, 45, 30, 20, 150]
    )
    assert fight.now[keys.ACTION_MASK][0, 0, ATTACK + 2]
    assert fight.play(ATTACK + 2, ATTACK + 2).health[2:].tolist() == [30, 24.5, 145]


def test_a_colossus_hits_a_strip_across_its_line_of_fire():
    # The strip reaches 1.4 + 0.375 to each side, and 0.15 + 0.375 before and behind.
    places = [(10, 16), (15, 16), (15, 17.7), (15, 14.1), (15.9, 16), (15.5, 15.2)]
    after = Fight("1 colossus", "5 dummy_zergling", places).play(ATTACK)
    assert (after.health[1:] > 0).tolist() == [False, False, True, True, False]


def test_bodies_block_and_a_colossus_steps_over_them():
    def walk(walker):
        return Fight(f"1 {walker}", "1 dummy_zealot", [(10, 16), (13, 16)]).play(EAST, steps=5)

    blocked = walk("stalker")
    assert blocked.x.tolist() == pytest.approx([13 - 0.5 - 0.625, 13], abs=0.01)
    assert walk("colossus").x[0] == pytest.approx(10 + 2.25 * 2.5, abs=1e-3)


def test_only_as_many_zerglings_as_fit_round_a_zealot_can_bite():
    units = [{"name": "post", "like": "zealot", "health": 1e5, "shield": 0, "armour": 0}]
    env = make("3m", 8, allies="1 post", enemies="24 zergling", units=units, horizon=99)
    health = [env.advance(torch.full((8, 1), STOP))[keys.STATE][:, 0] * 1e5 for _ in range(50)]
    biters = (health[-21] - health[-1]) / (5 * 10 / 0.76)
    assert (biters > 5).all() and (biters < 8.5).all()  # 2π × 0.925 / 0.75 = 7.7


def test_zerglings_go_round_the_cliff_and_through_the_choke():
    units = [{"name": "post", "like": "colossus", "health": 1e5}]
    cases = [
        make("2c_vs_64zg", 2, allies="1 post", units=units, ally_start=[16, 18]),
        make("corridor", 2, allies="1 post", units=units, ally_start=[5, 5]),
    ]
    for env, arrived in zip(cases, [lambda x, y: y > 14, lambda x, y: x + y < 22], strict=True):
        walls = env.task._terrain.walls
        for _ in range(44):
            env.advance(torch.full((2, 1), STOP))
            x, y = env.world["units"][:, :2].unbind(1)
            assert terrain.wall_at(walls, x, y)[0].min() > 0
        assert arrived(x, y).all()


@pytest.mark.parametrize("name", ["corridor", "2c_vs_64zg", "6h_vs_8z"])
def test_a_lone_zergling_reaches_its_prey_from_anywhere(name):
    env = make(name, 64, allies="1 zealot", enemies="1 zergling", enemy_hunts=True, enemy_rows=None)
    cells = env.task._terrain.open[: terrain.CELLS].nonzero()[:, 0]
    picked = cells[torch.randint(len(cells), (64, 2))]
    units = env.world["units"].clone()
    units[:, 0], units[:, 1] = picked // 32 + 0.5, picked % 32 + 0.51
    env.world |= env.task.world_of(units, env.world["kinds"], {})
    for _ in range(34):
        env.advance(torch.full((64, 1), STOP))
    assert (Units(*env.world["units"].unbind(1)).shield[:, 0] < 50).all()


def test_a_colossus_crosses_a_cliff_but_cannot_stay_on_it():
    places = [(16, 15.2), (20, 14.5), (2, 7)]
    fight = Fight("1 colossus, 1 marine", "1 dummy_marine", places, "2c_vs_64zg")
    assert fight.now[keys.ACTION_MASK][0, :, SOUTH].tolist() == [True, False]
    assert fight.play(SOUTH, SOUTH).y[:2].tolist() == pytest.approx([14.075, 14.5])
    assert fight.play(STOP, STOP).y[0] == pytest.approx(15)
    assert fight.play(SOUTH, STOP, steps=4).y[0] == pytest.approx(10.5)


def test_enemies_take_the_nearest_keep_their_target_and_answer_fire():
    fight = Fight("2 marine", "1 marine", [(16, 16), (16.5, 18), (20, 16)])
    assert fight.play(STOP, STOP).target[2] == 0
    assert fight.play(STOP, EAST).target[2] == 0
    # A zealot at its goal does not notice a marine 5.1 away, until it is attacked.
    for action, target in [(STOP, -1), (ATTACK, 0)]:
        places, goal = [(14.02, 16), (20, 16)], {"enemy_goal": [20, 16]}
        assert Fight("1 marine", "1 zealot", places, options=goal).play(action).target[1] == target


def test_enemies_come_to_the_help_of_one_who_is_shot():
    places, goal = [(13.5, 16), (19.4, 16), (21.5, 16)], {"enemy_goal": [21, 16]}
    fight = Fight("1 stalker", "1 dummy_marine, 1 zealot", places, options=goal)
    assert fight.play(STOP).target[2] == -1 and fight.play(ATTACK).target[2] == 0


def test_the_observation_and_the_state_are_laid_out_as_smacs():
    places = [(10, 8.7), (10, 12.7), (13, 12.7), (19.5, 8.7)]
    fields = {"health": [40, 100, 25, 80], "shield": [20, 50, 10, 80], "cooldown": [0.7, 0, 0, 0]}
    fight = Fight("1 stalker, 1 zealot", "1 zealot, 1 stalker", places, **fields)
    moves = [1, 0, 1, 1]
    enemies = [1, 5 / 9, 3 / 9, 4 / 9, 0.25, 0.2, 1, 0] + [0] * 8
    ally, own = [1, 4 / 9, 0, 4 / 9, 1, 1, 0, 1], [0.5, 0.25, 1, 0]
    assert_close(fight.now[keys.OBSERVATION][0, 0], torch.tensor(moves + enemies + ally + own))
    assert fight.now[keys.ACTION_MASK][0, 0].tolist() == [0, 1, *moves, 1, 0]
    stalker = [0.5, 0.7 * 16 / 35, -6 / 32, -7.3 / 32, 0.25, 1, 0]
    assert_close(fight.now[keys.STATE][0, :7], torch.tensor(stalker))
    assert_close(
        fight.now[keys.STATE][0, 14:20], torch.tensor([0.25, -3 / 32, -3.3 / 32, 0.2, 1, 0])
    )
    assert not fight.now[keys.STATE][0, 26:].any()
    fight.play(NORTH, ATTACK)
    assert fight.now[keys.STATE][0, 26:].nonzero().flatten().tolist() == [NORTH, 8 + ATTACK]

    myopic = Fight("1 stalker, 1 zealot", "1 zealot, 1 stalker", places, options={"sight": 4.5})
    seen = myopic.now[keys.OBSERVATION][0, 0]
    assert not seen[4:20].any() and seen[21] == pytest.approx(4 / 4.5)


def test_deaths_wins_and_the_time_limit():
    places = [(10, 16), (10, 18), (14, 16), (14, 18)]
    fight = Fight("2 marine", "2 marine", places, health=[1, 45, 1, 1])
    fight.play(ATTACK, STOP)  # both shots of the first pair land
    now, most = fight.now, 200 + 2 * (10 + 45)
    assert now[keys.ALIVE].flatten().tolist() == [False, True] and not now[keys.DONE]
    assert now[keys.AGENT_TERMINATED].flatten().tolist() == [True, False]
    assert not now[keys.OBSERVATION][0, 0].any() and not now[keys.STATE][0, :4].any()
    assert now[keys.ACTION_MASK][0, 0].tolist() == [True] + [False] * 7
    assert now[keys.REWARD].flatten().tolist() == pytest.approx([11 * 20 / most] * 2)
    fight.play(0, ATTACK + 1)
    assert fight.now[keys.SUCCESS] and fight.now[keys.TERMINATED]
    assert fight.now[keys.REWARD][0, 0] == pytest.approx(211 * 20 / most)

    draw = Fight("1 marine", "1 marine", places[::2], health=[1, 1])
    draw.play(ATTACK)
    assert draw.now[keys.TERMINATED] and not draw.now[keys.SUCCESS]
    last = make("3m", horizon=2).rollout(9)["next"][0, -1]
    assert last[keys.TRUNCATED] and not last[keys.TERMINATED]


def test_allies_are_numbered_by_type_and_then_from_west_to_east():
    x = make("MMM2", 16).reset()[keys.STATE][:, 2:70:7]
    assert (x[:, 0] < x[:, 1]).all() and (x[:, 2:9].diff() >= 0).all() and (x.std(0) > 0).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allies": "3 marin"}, "did you mean 'marine'"),
        ({"enemies": "marine"}, "env.enemies must read like"),
        ({"enemies": "100000 zergling"}, "over the limit of 128"),
        ({"allies": "2 medivac"}, "only healers"),
        ({"units": [{"name": "tank", "helth": 5}]}, "unit 'tank'.*did you mean 'health'"),
        ({"units": [{"name": "tank", "like": "medivac", "damage": 5}]}, "damage or healing"),
        ({"units": [{"like": "marine"}]}, "needs a name"),
        ({"ground": [{"x": [9, 2]}]}, r"x in env.ground must be \[lowest, highest\]"),
        ({"ground": [{"z": [1, 2]}]}, "unknown bound"),
        ({"ground": []}, "room for 0"),
        ({"ally_start": [9, 2]}, "ally_start .* has room for 0 of its 3"),
        ({"enemy_goal": [40, 2]}, "enemy_goal must be"),
        ({"enemy_start": [9.5, 16]}, "overlap"),
    ],
)
def test_a_bad_battle_says_what_is_wrong(options, cause):
    with pytest.raises(InputError, match=cause):
        make("3m", **options)


EVERY_MECHANIC = {
    "allies": "1 colossus, 2 marine, 1 medivac",
    "enemies": "2 marauder, 5 zergling, 1 medivac",
    "enemy_rows": None,
}


@pytest.mark.thorough
def test_compiled_rules_agree_with_eager_ones_and_a_run_resumes_exactly(tmp_path):
    eager, compiled = (make("2c_vs_64zg", 21, compile=c, **EVERY_MECHANIC) for c in (False, True))
    eager.reset(), compiled.reset()
    if not compiled.task.runtime_info()["compiled"]:
        pytest.skip("this machine has no C++ compiler")
    same, total = 0, 0
    for _ in range(30):
        compiled.world, action = eager.world, eager.rand_action()[keys.ACTION]
        running = torch.rand(21) < 0.9
        one, other = (env.advance(action, running) for env in (eager, compiled))
        # Rounding may tip a threshold now and then.
        rows = [(one[k].float() - other[k].float()).flatten(1) for k in one.keys(True, True)]
        same, total = same + (torch.cat(rows, 1).abs().amax(1) < 1e-3).sum(), total + 21
    assert same > 0.98 * total and eager.world["dead_enemies"].any()

    settings = SMALL, {"env": EVERY_MECHANIC, "frames": 600, "learner": "qmix"}
    api.train("immac", "combat/2c_vs_64zg", *settings, out=tmp_path / "whole", quiet=True)
    with pytest.raises(Interrupted):
        api.train(
            "immac", "combat/2c_vs_64zg", *settings, out=tmp_path / "cut", quiet=True, seconds=0
        )
    api.resume(tmp_path / "cut", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_without_a_compiler_the_same_rules_run_and_say_so_once(
    request, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(compiling, "user_cache_path", lambda name: tmp_path)
    # monkeypatch would put this setting back by deleting it.
    (patch := torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")})).__enter__()
    request.addfinalizer(lambda: patch.__exit__(None, None, None))
    with caplog.at_level(logging.WARNING):
        steps = []
        for wanted in (True, False):
            torch.manual_seed(0)
            steps.append(make("3m", 2, compile=wanted).rollout(12)[keys.OBSERVATION])
    assert_close(*steps)
    assert sum("uncompiled" in line for line in caplog.messages) == 1


@pytest.mark.slow
def test_a_team_learns_to_win_3m(tmp_path):
    assert api.train("silent", "combat/3m", out=tmp_path, quiet=True)["success"] >= 0.95
