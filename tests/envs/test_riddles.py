"""Sensor, Switch and Hallway: scripted players reach the derived scores."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from support import METHODS, build

from commrl import envs
from commrl.components import BroadcastChannel
from commrl.components.packets import ARRIVED
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.policy.link import connect

STAY, DOWN, UP = range(3)


def play(env, player):
    """Each episode's return, success and length. `player` gets the observations and the step."""
    now, earned = env.outputs(), 0
    for step in range(env.horizon):
        now = env.advance(player(now[keys.OBSERVATION], step).long(), ~now[keys.DONE][:, 0])
        earned += now[keys.REWARD].mean((1, 2))
    assert now[keys.TERMINATED].all()
    return earned, now[keys.SUCCESS].float(), env.world["step"].float()


def test_sensor_pays_15_with_one_bit_and_at_most_12_and_a_half_without():
    env = envs.make("sensor", 2)
    env.world["second"] = second = torch.tensor([False, True])
    start = dict(env.world)
    seen = [[[-1, 1], [1, 0], [0, -1]], [[-1, 1], [1, 1], [1, -1]]]
    assert env.outputs()[keys.OBSERVATION].tolist() == seen
    paid = {}
    for joint in product(range(5), repeat=3):
        env.world = dict(start)
        now = env.advance(torch.tensor([joint, joint]))
        paid[joint] = now[keys.REWARD][:, 0, 0]
        assert torch.equal(now[keys.SUCCESS][:, 0], paid[joint] == 10 + 10 * second)
    table = torch.stack(list(paid.values())).view(5, 25, 2)
    assert table.amax((0, 1)).mean() == 15
    assert table.amax(1).mean(-1).max() == 12.5  # the first agent cannot tell the two apart


def every_switch_episode():
    """Three prisoners, with all 729 orders of six days."""
    env, days = envs.make("switch", 729), torch.tensor(list(product(range(3), repeat=6)))
    inside = iter([*(days.T[..., None] == torch.arange(3)), torch.zeros(729, 3, dtype=torch.bool)])
    env.task.draw = lambda count, generator: {"inside": next(inside)}
    env.reset()
    return env


def test_one_bit_reaches_the_switch_riddles_oracle():
    been, bit = torch.zeros(729, 3, dtype=torch.bool), torch.zeros(729, 1, dtype=torch.bool)

    def player(seen, day):
        new = (seen[..., 0] > 0) & ~been
        tells = new & bit
        been[:], bit[:] = been | new, bit | new.any(1, keepdim=True) & (day > 0)
        return tells

    earned, success, _ = play(every_switch_episode(), player)
    assert earned.sum() == success.sum() == 540
    last_day = play(every_switch_episode(), lambda seen, day: torch.full((729, 3), day == 5))
    assert last_day[0].sum() == 540 - 189 and (last_day[2] == 6).all()
    assert not play(every_switch_episode(), lambda seen, day: 0 * seen[..., 0])[0].any()


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"silent", "ndq", "maic", "magic", "tmc"}))
def test_only_todays_occupant_hears_and_only_yesterdays_one_bit(method):
    _, env, policy = build(method, "switch", {"train.envs": 64})
    steps = env.append_transform(policy.primer(env)).rollout(2, policy, break_when_any_done=False)
    lasted = ~steps["next", "done"][:, 0, 0]
    inside, others = steps[keys.LINKED][lasted], ~torch.eye(3, dtype=torch.bool)
    delivered = steps[keys.DELIVERED][lasted] & others
    assert not delivered[:, 0].any() and delivered[:, 1].any()
    assert torch.equal(delivered[:, 1], inside[:, 1] & inside[:, 0].mT & others)
    if method == "dial":  # it makes yesterday's bit today, from yesterday's memory
        inside = inside.roll(1, 1) & torch.tensor([False, True]).view(2, 1, 1)
    assert torch.equal(steps[keys.BITS][lasted], inside.float())
    assert not steps[ARRIVED][lasted][~delivered & others].any()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"channel.codebook": 2}, "sends 2"),
        ({"channel.codebook": None}, "carries 1 bit"),
        ({"message.rounds": 2}, "sends 2"),
        ({"gate.kind": "learned"}, "one more symbol"),
    ],
)
def test_switch_refuses_a_wider_channel(settings, cause):
    with pytest.raises(InputError, match=cause):
        build("commnet", "switch", settings)


def test_switch_refuses_a_recipes_own_channel():
    config, env, _ = build("commnet", "switch")
    with pytest.raises(InputError, match="channel of its own"):
        connect(replace(METHODS["commnet"](config, env), channel=BroadcastChannel()), config, env)


def every_start(name, lengths, /, **options):
    cells = torch.cartesian_prod(*(torch.arange(1, length + 1) for length in lengths))
    env = envs.make(name, len(cells), **options)
    env.world["cell"] = cells
    return env


def enter_on(steps):
    return lambda seen, step: (seen[..., 0] > 1) | (step + 1 >= torch.tensor(steps))


@pytest.mark.parametrize(
    ("lengths", "lucky", "fewest"),
    [([6, 6], 1 / 6, 4.47), ([2, 6, 10], 1 / 60, 6.09), ([4, 6, 10], 1 / 60, 6.17)],
)
def test_hallway_is_won_by_a_clock_and_sooner_by_messages(lengths, lucky, fewest):
    def scores(player):
        env = every_start("hallway", lengths, lengths=lengths, prize=10)
        return [x.mean().item() for x in play(env, player)]

    def told(seen, step):
        return (seen[..., 0] > 1) | (seen == 1).all(1)

    assert scores(enter_on(max(lengths))) == [10, 1, max(lengths)]
    assert scores(told) == pytest.approx([10, 1, fewest], abs=0.005)
    assert scores(lambda seen, step: seen[..., 0] > 0)[1] == pytest.approx(lucky)
    assert scores(lambda seen, step: UP + 0 * seen[..., 0]) == [0, 0, max(lengths) + 10]


def test_hallway_groups_must_arrive_apart():
    def scores(player):
        return [
            x.mean().item() for x in play(every_start("hallway/group", [3, 5, 4, 6, 10]), player)
        ]

    assert scores(enter_on([5, 5, 10, 10, 10])) == [2, 1, 10]
    assert scores(enter_on(10)) == [-1, 0, 20]
    assert scores(lambda seen, step: seen[..., 0] > 0)[:2] == pytest.approx(
        [0.214, 0.0025], abs=5e-4
    )


def test_a_hidden_delay_defeats_the_clock_but_not_messages():
    age = torch.zeros(2000, 3)

    def by_own_clock(seen, step):
        age.add_(seen[..., 0] > 0)
        return (seen[..., 0] > 1) | (age >= 10)

    env = envs.make("hallway", 2000, delay=5)
    now = env.outputs()
    assert torch.equal(now[keys.ALIVE], now[keys.OBSERVATION] > 0) and env.task.births
    assert play(env, by_own_clock)[1].mean() == pytest.approx(1 / 36, abs=0.015)
    env.reset()
    assert play(env, lambda seen, step: (seen[..., 0] > 1) | (seen == 1).all(1))[1].all()
    steps = env.rollout(6, lambda now: now.update(env.full_action_spec.zero()), trust_policy=True)
    assert (steps[keys.IS_INIT].sum(1) == 1).all()


@pytest.mark.parametrize("lengths", [[], [0, 3], [[2], 3], [2.5], "4 6", [[]], [1] * 2000])
def test_bad_corridors_are_refused(lengths):
    with pytest.raises(InputError, match=r"env\.lengths"):
        envs.make("hallway", lengths=lengths)
