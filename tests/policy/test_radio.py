"""A budget in bytes, and radios that vary."""

import pytest
import torch
from support import METHODS, build
from torch.testing import assert_close

from commrl.components.coding import TransformCode
from commrl.components.distortion import SEVERITY, Lag
from commrl.components.packets import ARRIVED, OWN
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy.policy import acting_mask

OTHERS = ~torch.eye(4, dtype=torch.bool)
MANY = {"train.envs": 200, "env.horizon": 60}


def watched(*settings, method="commnet", task="beacon", kept=()):
    _, env, policy = build(method, task, *settings)
    policy.keep(keys.DELIVERED, ARRIVED, OWN, policy.head, *kept)
    policy.adapt(play(env, policy, explore=True))
    return env, policy, play(env, policy, explore=True)


@pytest.mark.parametrize("size", [1, 2, 9])
@pytest.mark.parametrize("method", [method for method in METHODS if method != "silent"])
def test_no_method_sends_a_packet_over_its_bytes_or_wastes_half_of_them(method, size):
    _, policy, episodes = watched({"channel.bytes": size}, method=method)
    (bits,) = {x.bits for x in policy.modules() if type(x).__name__.endswith("Meter")}
    assert bits <= 8 * size and (bits > 4 * size or method == "dial")
    assert episodes[ARRIVED].isfinite().all()


def test_bytes_set_the_width_unless_it_is_given_and_rule_out_other_codings():
    assert build("commnet", "beacon", {"channel.bytes": 2})[0].message_width == 4
    assert (
        build("commnet", "beacon", {"channel.bytes": 2, "message.width": 2})[0].message_width == 2
    )
    with pytest.raises(InputError, match=r"replaces channel\.bytes"):
        build("commnet", "beacon", {"channel.bytes": 2, "channel.bits": 4})


def test_a_transform_code_keeps_packets_that_lie_in_a_plane():
    code, packets = TransformCode(2, 10, 30), torch.rand(2000, 2) @ torch.randn(2, 30) + 5
    code.fit(packets)
    assert_close(code.decode(code.encode(packets)), packets, atol=0.15, rtol=0)
    code.fit(torch.ones(50, 30))
    assert_close(code.decode(code.encode(torch.ones(30))), torch.ones(30))


@pytest.mark.parametrize("burst", [None, 2])
def test_each_training_episode_draws_its_loss_and_evaluation_has_the_stated_one(burst):
    link = {"channel": {"loss": 0.5, "vary": 1, "burst": burst}}
    env, policy, episodes = watched(MANY, link, kept=[SEVERITY])
    drawn = episodes[SEVERITY][..., 0]
    lost = (~episodes[keys.DELIVERED][..., OTHERS]).float().mean((1, 2))
    assert drawn.eq(drawn[:, :1, :1]).all() and drawn.min() < 0.05 and drawn.max() > 0.95
    assert (lost - 0.5 * drawn[:, 0, 0]).abs().mean() < 0.03
    lost = (~play(env, policy.eval(), False)[keys.DELIVERED][..., OTHERS]).float().mean((1, 2))
    assert lost.mean() == pytest.approx(0.5, abs=0.01) and lost.min() > 0.35


def test_delay_and_noise_vary_too():
    _, _, episodes = watched(MANY, {"channel": {"delay": 2, "vary": 1}})
    first = episodes[keys.DELIVERED][:, :, 0, 1].float().argmax(1)
    assert (first.bincount() / 200).tolist() == pytest.approx([1 / 3] * 3, abs=0.1)
    _, _, episodes = watched(MANY, {"channel": {"noise": 2, "vary": 0.5}})
    noise = (episodes[ARRIVED][:, :, 0] - episodes[OWN]).std((1, 2, 3))
    assert [noise.min(), noise.max()] == pytest.approx([1, 2], abs=0.1)


def test_a_late_packet_gives_way_to_a_newer_one_that_is_due_with_it():
    lag, queue, heard = Lag(1, 2), torch.zeros(1, 4), []
    for value, steps, sent in [(1, 2, 1), (2, 1, 1), (3, 2, 1), (4, 1, 0), (5, 2, 1)]:
        given = (torch.tensor([[float(x)]]) for x in (value, sent, steps))
        packet, on_air, queue = lag.compute(*given, queue)
        heard.append((packet * on_air).item())
    assert heard == [0, 0, 2, 0, 3]
    _, _, episodes = watched(MANY, {"channel": {"delay": 1, "jitter": 1}})
    arrived = episodes[keys.DELIVERED][:, :, 0, 1].float().mean(0)
    assert arrived[0] == 0 and arrived[2:].mean() == pytest.approx(1 - 1 / 4, abs=0.02)


def test_half_of_the_packets_cross_the_fading_distance():
    settings = {"channel.fade": 2, "train.envs": 400}
    _, _, episodes = watched(settings, task="predator-prey/easy")
    place = episodes[keys.POSITION].float()
    apart = torch.cdist(place, place).square().round()
    for squared, share in [(0, 1), (4, 1 / 2), (8, 1 / 4)]:
        assert episodes[keys.DELIVERED][apart == squared].float().mean() == pytest.approx(
            share, abs=0.03
        )


def test_bits_flip_at_their_rate():
    _, policy, episodes = watched(MANY, {"channel": {"bits": 3, "flips": 0.1}})
    coder = next(part for part in policy.modules() if type(part).__name__ == "Quantiser")
    sent, heard = (coder.encode(x).int() for x in (episodes[OWN], episodes[ARRIVED][:, :, 0]))
    wrong = [((sent ^ heard) >> bit & 1).float().mean() for bit in range(3)]
    assert wrong == pytest.approx([0.1] * 3, abs=0.005)


@pytest.mark.parametrize("method", ["gin", "maic"])
def test_learning_sees_the_radio_that_acting_had(method):
    radio = {"loss": 0.3, "delay": 1, "jitter": 1, "noise": 0.1, "vary": 1, "fade": 3}
    link = {"channel": radio | {"bytes": 2, "flips": 0.05}}
    _, policy, episodes = watched(link, method=method, task="traffic-junction/easy")
    again = policy.unroll(episodes, [policy.head])[policy.head]
    assert_close(*(x * acting_mask(episodes) for x in (again, episodes[policy.head])))
