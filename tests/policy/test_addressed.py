"""A packet and a gate for each link, through all that a broadcast goes through."""

import pytest
import torch
from support import SMALL, build, loss_for
from torch.testing import assert_close

from commrl.components import Chain, KeepLast, MeanInbox, Part, PruneGate
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.config import resolve
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy import Parts
from commrl.pipelines.policy import build as common
from commrl.pipelines.policy.link import connect
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.run import seeding

RECEIVED = keys.received(keys.MESSAGE)
EVERYONE = torch.ones(4, 4)
# Sender by receiver: 0 tells all, 1 tells itself and 2, and the others are silent.
SOME = torch.tensor([[1.0, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])


class Numbering(Part):
    """Sender i tells receiver j the two values 10 i + j + 1 and 1, over the links that are open."""

    def __init__(self, opened):
        super().__init__([keys.ALIVE], [keys.MESSAGE, keys.SENT])
        self.opened = opened

    def compute(self, alive):
        slots, batch = torch.arange(len(self.opened)), alive.shape[:-2]
        message = torch.stack([10.0 * slots[:, None] + slots + 1, torch.ones_like(self.opened)], -1)
        return message.expand(*batch, -1, -1, -1), self.opened[..., None].expand(*batch, -1, -1, -1)


def played(opened, *settings, task="beacon", include_own=True):
    config = resolve("commnet", task, SMALL, *settings)
    env = seeding.make_env(config, 64)
    parts = Parts(
        encoder=Chain(common.encoder(config, env), common.memory(config, env)),
        speaker=Numbering(opened),
        receiver=MeanInbox(include_own),
        head=common.head(config, env, 2),
    )
    policy = connect(parts, config, env)
    policy.keep(RECEIVED, keys.DELIVERED)
    for _ in range(3):
        policy.adapt(play(env, policy, explore=True))
    return play(env, policy, explore=True)


def test_each_receiver_gets_its_own_packet_and_each_link_costs_its_bits():
    step = played(SOME)[0, 0]
    heard = [[1, 0, 0, 0], [2, 12, 0, 0], [3, 13, 23, 0], [4, 0, 0, 34]]  # and its own, always
    assert step[RECEIVED][..., 0].tolist() == heard
    assert step[keys.BITS].flatten().tolist() == [3 * 64, 64, 0, 0]
    assert step[keys.SEND_RATE].flatten().tolist() == pytest.approx([1, 1 / 3, 0, 0])
    assert not played(torch.eye(4))[keys.BITS].any()


def test_nothing_is_sent_to_the_dead_or_to_a_rival():
    cars = {"env.slots": 4, "env.add_rate": 0.4}
    episodes = played(EVERYONE, cars, task="traffic-junction/easy")
    alive = episodes[keys.ALIVE]
    assert episodes[keys.BITS].equal(64.0 * alive * (alive.sum(-2, keepdim=True) - 1))
    step = played(EVERYONE, {"env.horizon": 2}, task="vmas/simple_tag")[0, 0]
    friends = step[keys.TEAM] == step[keys.TEAM][:, None]
    assert step[keys.DELIVERED].equal(friends) and step[keys.BITS].sum() == 3 * 2 * 64


def test_loss_delay_noise_and_graphs_act_on_each_link():
    others = ~torch.eye(4, dtype=torch.bool)
    lossy = played(EVERYONE, {"channel.loss": 0.25})
    assert lossy[keys.DELIVERED][..., others].float().mean() == pytest.approx(0.75, abs=0.02)
    assert lossy[keys.BITS].eq(3 * 64).all()
    late, clean = played(SOME, {"channel.delay": 2})[0], played(SOME)[0]
    assert not late[RECEIVED][:2, others].any() and late[2:][RECEIVED].equal(clean[2:][RECEIVED])
    noise = played(EVERYONE, {"channel.noise": 0.5})[RECEIVED][..., 1] - 1
    assert (
        noise[..., others].std() == pytest.approx(0.5, abs=0.02) and not noise[..., ~others].any()
    )
    assert not noise[..., 1, 0].equal(noise[..., 2, 0])
    line = played(EVERYONE, {"channel.graph": "line"})[0, 0][keys.DELIVERED]
    assert line.equal((torch.arange(4) - torch.arange(4)[:, None]).abs() <= 1)


def test_codes_and_budgets_count_each_link():
    for coding, bits in [({"channel.bits": 8}, 16), ({"channel.codebook": 5}, 5)]:
        step = played(SOME, coding)[0, 0]
        assert step[keys.BITS].sum() == 4 * bits
        assert_close(step[RECEIVED], played(SOME)[0, 0][RECEIVED], atol=0.1, rtol=0)
    bits = played(SOME, {"channel.budget": 1})[keys.BITS][..., 0].flatten(0, 1)
    assert set(map(tuple, bits.tolist())) == {(32 + 3 * 64, 32, 0, 0), (32, 32 + 64, 0, 0)}


def test_a_liar_lies_on_each_link_and_a_defence_sees_it():
    liar = {"liars.count": 1, "liars.kind": "inverted"}
    heard = played(EVERYONE, liar)[0, 0][RECEIVED][:, 3, 0]
    assert heard.tolist() == [35 - 31, 35 - 32, 35 - 33, 34]  # mirrored within 1 to 34
    assert not played(EVERYONE, liar, {"liars.kind": "muted"})[keys.DELIVERED][..., :3, 3].any()
    median = played(EVERYONE, liar, {"defence.average": "median"})[0, 0][RECEIVED]
    assert median[0, :, 0].tolist() == [(4 + 11) / 2] * 4  # of 1, 11, 21 and 4


@pytest.mark.parametrize("kind", ["stuck", "random", "replaying", "gradient", "learned"])
def test_an_addressed_team_learns_beside_every_liar_and_defence(kind):
    defence = {"reliability": True, "alike": True}
    link = {"liars": {"count": 2, "kind": kind, "collude": True}, "defence": defence}
    config, env, policy = build("maic", "beacon", link, {"channel": {"bits": 4, "loss": 0.1}})
    policy.keep(policy.head)
    policy.adapt(play(env, policy, explore=True))
    episodes = play(env, policy, explore=True)
    again = policy.unroll(episodes, [policy.head])[policy.head]
    assert_close(*(x * acting_mask(episodes) for x in (again, episodes[policy.head])))
    loss_for(config, env, policy)(episodes)["loss_td"].backward()
    assert policy.in_order[policy.places["speaker"]].module[0].net[0].weight.grad.any()


def test_a_tasks_one_channel_refuses_addresses():
    with pytest.raises(InputError, match="cannot be addressed"):
        build("ndq", "switch")


def test_pruning_meets_its_share_even_among_equal_scores_and_only_in_evaluation():
    alive, gate = torch.ones(4000, 3, 1, dtype=torch.bool), PruneGate("score", share=0.8)
    score = torch.randint(2, (4000, 3, 3, 1)).float()
    gate.adapt(score, alive)
    assert gate.compute(score, alive).all()
    sent = gate.eval().compute(score, alive)
    assert sent.float().mean() == pytest.approx(0.2, abs=0.01) and score[sent].all()


def test_a_kept_message_ages_and_then_goes():
    part, kept, seen = KeepLast(2, 1, most=2), torch.zeros(1, 4), []
    for value in (5.0, 0, 0, 0, 7, 0):
        received = torch.tensor([[[value], [0.0]]])
        message, known, age, kept = part.compute(received, received[..., 0] > 0, kept)
        seen.append((message[0, 0, 0].item(), known[0, 0].item(), age[0, 0].item()))
        assert not known[0, 1]
    assert seen == [(5, 1, 0), (5, 1, 1), (5, 1, 2), (0, 0, 0), (7, 1, 0), (7, 1, 1)]
