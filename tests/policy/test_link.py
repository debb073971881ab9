"""The channel's faults, measured on played episodes."""

import pytest
import torch
from support import METHODS, build, collected
from torch.testing import assert_close

from commrl.components import coding, links
from commrl.components.packets import ARRIVED, BID, OWN, PACKET
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy.policy import acting_mask
from commrl.pipelines.run.metrics import Tally
from commrl.pipelines.run.restoring import fitted_weights
from commrl.recipes import api

TALKING = [method for method in METHODS if method != "silent"]
PG = {"learner": "reinforce"}
OPEN = PG | {"gate.kind": "open", "message.rounds": 1}
OTHERS = ~torch.eye(4, dtype=torch.bool)


def watch(method, task, settings, *wanted):
    _, _, policy, episodes = collected(method, task, settings)
    values = policy.unroll(episodes, wanted)
    return episodes, *(values[key] for key in wanted)


def twin(method, policy, settings):
    """The same team on another link."""
    other = build(method, "beacon", PG, settings)[2]
    other.load_state_dict(fitted_weights(other, policy.state_dict())[0])
    return other


def logits(policy, episodes):
    return policy.unroll(episodes, [keys.LOGITS])[keys.LOGITS]


@pytest.mark.parametrize("method", TALKING)
def test_a_channel_that_drops_nothing_changes_nothing(method):
    _, _, policy, episodes = collected(method, "beacon", PG)
    # Every edge is named, so packets take the way of a faulty channel.
    linked = twin(method, policy, {"channel.graph": "0-1 0-2, 0 - 3 1-2 1-3 2>3 3>2"})
    assert linked.writes(ARRIVED)
    wanted = [keys.LOGITS, keys.BITS, keys.SYNCHRONY]
    assert_close(linked.unroll(episodes, wanted), policy.unroll(episodes, wanted))


@pytest.mark.parametrize("method", TALKING)
def test_total_loss_equals_no_messages_but_still_costs_bits(method):
    _, _, policy, _ = collected(method, "beacon", PG)
    deaf = twin(method, policy, {"channel.loss": 1})
    episodes = play(build(method, "beacon")[1], deaf, explore=True)
    assert torch.equal(policy.unroll(episodes, [keys.BITS])[keys.BITS], episodes[keys.BITS])
    for agent in range(4):
        alone = episodes.clone()
        for slot in (slot for slot in policy.graph.stored if slot[-1].startswith("sent")):
            alone[slot][:, :, OTHERS[agent]] = False
        for slot in (slot for slot in policy.graph.stored if slot[-1].startswith("agents_sent")):
            alone[slot].unflatten(-1, (4, 4))[:, :, OTHERS[agent], agent] = 0  # MAGIC's draws
        assert_close(logits(deaf, episodes)[:, :, agent], logits(policy, alone)[:, :, agent])


@pytest.mark.parametrize(("burst", "mean_run"), [(None, 1 / 0.7), (5, 5)])
def test_measured_loss_and_bursts_equal_the_settings(burst, mean_run):
    settings = {"channel.loss": 0.3, "channel.burst": burst, "env.horizon": 200, "train.envs": 32}
    _, delivered = watch("immac", "beacon", OPEN | settings, keys.DELIVERED)
    lost = ~delivered[..., OTHERS]
    assert lost.float().mean() == pytest.approx(0.3, abs=0.015)
    assert lost[:, 0].float().mean() == pytest.approx(0.3, abs=0.07)
    ends = lost[:, :-1] & ~lost[:, 1:]
    assert lost[:, :-1].sum() / ends.sum() == pytest.approx(mean_run, rel=0.05)
    assert torch.corrcoef(lost.flatten(0, 1).T.float()).triu(1).abs().max() < 0.12
    assert delivered[..., ~OTHERS].all()


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_packet_arrives_after_the_delay_and_ones_own_at_once(rounds):
    settings = OPEN | {"channel.delay": 3, "message.rounds": rounds}
    _, own, arrived, delivered = watch("tarmac", "beacon", settings, OWN, ARRIVED, keys.DELIVERED)
    assert torch.equal(arrived[:, 3:, 0, 1], own[:, :-3, 1])
    assert torch.equal(arrived[:, :, 2, 2], own[:, :, 2])
    assert not arrived[:, :3, 0, 1].any() and not delivered[:, :3, 0, 1].any()


def test_a_delayed_packet_does_not_outlive_its_sender():
    settings = OPEN | {"channel.delay": 2, "env.add_rate": 0.7}
    episodes, delivered = watch("commnet", "traffic-junction/easy", settings, keys.DELIVERED)
    alive, born = episodes[keys.ALIVE][..., 0], episodes[keys.IS_INIT][..., 0]
    same_life = alive[:, :-2] & alive[:, 2:] & ~born[:, 1:-1] & ~born[:, 2:]
    assert torch.equal(delivered[:, 2:, 0], same_life)


def test_noise_has_its_deviation_and_spares_ones_own_message():
    _, own, arrived = watch("immac", "beacon", OPEN | {"channel.noise": 0.2}, OWN, ARRIVED)
    assert (arrived[:, :, 0, 1:] - own[:, :, 1:]).std().item() == pytest.approx(0.2, rel=0.05)
    assert torch.equal(arrived[:, :, 0, 0], own[:, :, 0])


def test_range_follows_the_agents_on_the_grid():
    settings = OPEN | {"channel.range": 2, "env.mode": "competitive"}
    episodes, delivered = watch("tarmac", "predator-prey/easy", settings, keys.DELIVERED)
    place = 4 * episodes[keys.STATE][..., :6].unflatten(-1, (3, 2))
    assert torch.equal(delivered, torch.cdist(place, place) < 2.01) and not delivered.all()


def test_graphs():
    def heard_by_0(graph):
        return links.adjacency(graph, 4)[0, 1:].tolist()

    assert heard_by_0("ring") == [True, False, True] and heard_by_0("line") == [True, False, False]
    assert heard_by_0("0>1 2>0 3-0") == [False, True, True]
    assert links.adjacency("star", 4)[2].tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"channel.graph": "0-4"}, "agents are 0 to 3"),
        ({"channel.graph": "rign"}, "cannot read 'rign'"),
        ({"channel.graph": ""}, "cannot read"),
        ({"channel.range": 1}, "no positions in this task"),
        ({"channel.loss": 0.9, "channel.burst": 2}, "at most 0.667"),
        ({"channel.bits": 0}, "channel.bits"),
        ({"liars.count": 4}, "below the 4 agents"),
        ({"gate.bits": 5, "channel.budget": 1}, "not both"),
    ],
)
def test_an_impossible_link_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        build("immac", "beacon", settings)


def test_links_that_cannot_fit_are_refused_at_once(tmp_path):
    crowd = {"env.agents": 1024, "env.horizon": 100, "channel.loss": 0.1}
    with pytest.raises(InputError, match="would fit"):
        api.train("immac", "beacon", crowd, out=tmp_path)


@pytest.mark.parametrize("bits", [1, 3])
def test_values_fit_their_bits_and_all_of_a_packet_is_counted(bits):
    settings = OPEN | {"channel.bits": bits, "message.width": 5, "message.rounds": 2}
    episodes, packet = watch("immac-tarmac", "beacon", settings, PACKET)
    assert (
        2 ** (bits - 1) < max(len(values.unique()) for values in packet.flatten(0, 2).T) <= 2**bits
    )
    assert (episodes[keys.BITS] == 2 * (5 + 16 + 1) * bits).all()  # rounds × (value, key, score)


def test_a_quantiser_finds_a_good_range_and_passes_gradients_straight_through():
    quantiser, value = coding.Quantiser(1, 2), torch.randn(4000, 2) * torch.tensor([1, 50]) + 7
    on_air = torch.ones(4000, 1)
    quantiser.adapt(value, value, on_air)
    rounded = quantiser.compute(value.requires_grad_(), value, on_air)
    # The best 1-bit code for a Gaussian leaves 1 - 2/π of its variance.
    left = (rounded - value).square().mean(0) / value.var(0)
    assert_close(left, torch.full((2,), 1 - 2 / torch.pi), atol=0.02, rtol=0)
    assert (torch.autograd.grad(rounded.sum(), value)[0] == 1).all()


def test_a_codebook_is_exact_for_few_packets_and_near_the_bound_for_many():
    few = torch.randn(50, 8)[torch.randint(50, (3000,))]
    (exact := coding.Codebook(6, 8)).fit(few)
    assert_close(exact.compute(few, None, None), few)
    # 16 words for a uniform square do about as well as a 4 × 4 grid: 1 / (12 · 16) a value.
    many = torch.rand(3000, 2)
    (grid := coding.Codebook(4, 2)).fit(many)
    assert (grid.compute(many, None, None) - many).square().mean() < 1.2 / (12 * 16)
    assert (watch("tarmac", "beacon", {"channel.codebook": 5})[0][keys.BITS] == 5).all()


def test_a_broadcast_stays_one_when_nothing_tells_links_apart():
    settings = {"channel.bits": 2, "channel.delay": 1, "channel.noise": 0.1, "channel.budget": 2}
    assert watch("commnet", "beacon", settings, ARRIVED)[1].shape[2] == 1


@pytest.mark.parametrize("method", ["immac", "commnet", "gin"])
def test_a_budget_goes_to_the_highest_bids_and_all_bids_are_paid_for(method):
    settings = OPEN | {"channel.budget": 2, "channel.bits": 4}
    episodes, sent, bid, packet = watch(method, "beacon", settings, keys.SENT, BID, PACKET)
    assert (sent.sum(2) == 2).all()
    assert (bid.where(sent, 1e9).amin(2) >= bid.where(~sent, -1e9).amax(2)).all()
    assert (episodes[keys.BITS].sum(2) == 4 * 4 + 2 * packet.shape[-1] * 4).all()


def test_bids_can_be_small_beside_a_codebook():
    link = {"channel": {"budget": 1, "codebook": 3, "bid_bits": 2}}
    assert (collected("immac", "beacon", OPEN, link)[3][keys.BITS].sum(2) == 4 * 2 + 3).all()


def test_equal_bids_are_granted_fairly():
    asks = torch.ones(4000, 4, 1, dtype=torch.bool)
    denied = links.Arbiter(1).compute(asks, asks, torch.zeros(4000, 4, 1))
    assert_close(denied.float().mean(0), torch.full((4, 1), 0.75), atol=0.03, rtol=0)


@pytest.mark.parametrize("learner", ["reinforce", "qmix"])
@pytest.mark.parametrize("kind", ["rnd", "news", "learned", "random"])
@pytest.mark.parametrize("target", ["rate", "bits"])
def test_every_gate_meets_a_target(target, kind, learner):
    settings = {"learner": learner, "message.rounds": 2, "train.envs": 128}
    settings["novelty.kind" if kind in ("rnd", "news") else "gate.kind"] = kind
    settings |= {f"gate.{target}": 0.2 if target == "rate" else 100, "channel.bits": 4}
    _, env, policy, episodes = collected("immac", "traffic-junction/easy", settings)
    # A bit target first has to count the living. News depends in turn on what the gate has sent.
    for _ in range(4 if kind == "news" else 1):
        policy.adapt(episodes)
    episodes = play(env, policy, explore=True)
    assert not acting_mask(episodes).all()
    (tally := Tally()).add_episodes(episodes)
    measured = tally.means()["send_rate" if target == "rate" else "bits_per_step"]
    assert measured == pytest.approx(settings[f"gate.{target}"], rel=0.1)


def test_synchrony_sums_to_zero_whatever_is_lost_denied_or_forged():
    settings = {"channel.loss": 0.5, "channel.budget": 2, "liars.count": 1, "liars.kind": "random"}
    paid = collected("gin", "traffic-junction/easy", settings)[3][keys.SYNCHRONY]
    assert paid.sum(2).abs().max() < 1e-5 < paid.abs().max()


def test_discrete_reports_are_bits():
    settings = OPEN | {"gin.reports": "discrete"}
    episodes, packet = watch("gin", "beacon", settings, PACKET)
    assert packet.unique().tolist() == [0, 1] and (episodes[keys.BITS] == 12).all()
