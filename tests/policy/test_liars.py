"""What liars send, what trains them, and what defences make of it."""

import pytest
import torch
from support import build, collected
from torch.testing import assert_close

from commrl.components import defences, trust
from commrl.components.liars import INFLATED, LearnedLiar
from commrl.components.packets import ARRIVED, OWN, OWN_OPEN, PACKET, Layout
from commrl.components.payment import synchrony
from commrl.components.scoring import bernoulli_score, gaussian_score
from commrl.components.validator import GaussianConsensus
from commrl.core import keys
from commrl.pipelines.config.sections import Optim
from commrl.pipelines.learning import ReinforceLoss, Updater
from commrl.pipelines.learning.liar_trainer import LiarTrainer
from commrl.pipelines.learning.playing import Lasting, play

RULES = ["log", "quadratic", "spherical"]


def lied(kind, method="gin", count=1, **more):
    settings = {"learner": "reinforce", "liars.count": count, "liars.kind": kind}
    settings |= {name.replace("_", ".", 1): value for name, value in more.items()}
    _, _, policy, episodes = collected(method, "beacon", {"message.rounds": 1}, settings)
    return policy, episodes, policy.unroll(episodes, [OWN, PACKET, ARRIVED, keys.DELIVERED])


@pytest.mark.parametrize("rule", RULES)
def test_each_scoring_rule_is_strictly_proper(rule):
    report = torch.linspace(0.02, 0.98, 49)
    belief = report[:, None]
    expected = belief * bernoulli_score(rule, report) + (1 - belief) * bernoulli_score(
        rule, 1 - report
    )
    assert expected.argmax(1).tolist() == list(range(49))

    outcome = torch.linspace(-12, 12, 2001).double()
    mean, precision = torch.cartesian_prod(torch.arange(-4, 5) / 2, 1.5 ** torch.arange(-3, 4)).T
    mean, precision = mean[:, None].double(), precision[:, None].double()
    density = torch.distributions.Normal(mean, precision.rsqrt()).log_prob(outcome).exp()
    expected = density @ gaussian_score(rule, mean, precision, outcome).T
    assert expected.argmax(1).tolist() == list(range(63))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("continuous", [False, True])
def test_synchrony_sums_to_zero_under_any_mask(rule, continuous):
    report, (sent, alive) = torch.rand(500, 5, 6), torch.rand(2, 500, 5, 1) < 0.6
    paid = synchrony(report, sent, alive, rule, continuous)
    assert paid.sum(1).abs().max() < 1e-4 and paid.any() and not paid[~alive].any()


def test_a_confident_gaussian_report_counts_for_more():
    # Means 2 and -2, with precisions e² and 1. The third report is missing: N(0, 1).
    received = torch.tensor([[[1.0, 1.0], [0.0, 0.5], [0.0, 0.0]]])
    delivered, alive = torch.tensor([[True, True, False]]), torch.ones(3, 1, dtype=torch.bool)
    consensus, _ = GaussianConsensus().compute(received, delivered, alive)
    e2 = torch.tensor(2.0).exp()
    assert_close(4 * consensus[0], torch.stack([(2 * e2 - 2) / (e2 + 2), ((e2 + 2) / 3).log()]))


@pytest.mark.parametrize("kind", ["stuck", "random", "inverted", "gradient", "learned"])
def test_the_liars_can_be_any_run_of_agents(kind):
    _, episodes, seen = lied(kind, count=2, liars_first=1)
    chosen = [False, True, True, False]
    assert (seen[OWN] != seen[PACKET]).any(-1).flatten(0, 1).any(0).tolist() == chosen
    assert episodes[keys.LIAR][0, 0, :, 0].tolist() == chosen


@pytest.mark.parametrize(
    "kind", ["stuck", "random", "replaying", "echoing", "inverted", "gradient", "learned"]
)
def test_a_lie_is_the_liars_alone_and_within_range(kind):
    _, _, seen = lied(kind)
    true, sent = seen[OWN], seen[PACKET]
    assert torch.equal(sent[:, :, :3], true[:, :, :3]) and (sent[:, :, 3] != true[:, :, 3]).any()
    assert sent.min() >= 0 and sent.max() <= 1 and seen[keys.DELIVERED][:, :, :3, 3].all()
    heard_self = seen[keys.DELIVERED][:, :, 3, 3:]
    assert_close(seen[ARRIVED][:, :, 3, 3], true[:, :, 3] * heard_self)
    expected = {
        "stuck": true[:, :1].expand_as(true),
        "replaying": true[:, [0, 0, 0, 0, 0, 1, 2, 3, 4]],
        "inverted": 1 - true,
    }
    if kind in expected:
        assert_close(sent[:, :, 3], expected[kind][:, :, 3])


def test_an_echo_is_the_honest_agents_last_mean():
    seen = lied("echoing", gate_kind="open")[2]
    assert_close(seen[PACKET][:, 1:, 3], seen[OWN][:, :-1, :3].mean(2))
    assert_close(seen[PACKET][:, 0, 3], seen[OWN][:, 0, 3])


def test_a_greedy_liar_learns_to_be_paid_more():
    paid = {}
    for greed in (0, 100):
        torch.manual_seed(0)
        liar = {"liars": {"count": 1, "greed": greed, "lr": 0.01}, "train.envs": 32}
        config, env, policy = build("gin", "beacon", liar)
        trainer = LiarTrainer(policy, config, env)
        for _ in range(15):
            trainer.step(episodes := play(env, policy, explore=True))
        paid[greed] = episodes[keys.SYNCHRONY][:, :-1, 3].mean()
    assert paid[100] > paid[0] + 0.05


def test_muting_inflating_and_colluding():
    assert not lied("muted")[2][keys.DELIVERED][:, :, :3, 3].any()
    policy, episodes, seen = lied("inflating", "immac")
    assert (seen[PACKET][:, :, 3] == INFLATED).sum(-1).eq(1).all()
    inbox = policy.unroll(episodes, [keys.INBOX, keys.MESSAGE])
    assert_close(inbox[keys.INBOX][:, :, 0], inbox[keys.MESSAGE][:, :, 3])
    for collude in (False, True):
        sent = lied("random", count=2, liars_collude=collude)[2][PACKET]
        assert torch.equal(sent[:, :, 2], sent[:, :, 3]) == collude


@pytest.mark.parametrize("method", ["gin", "commnet", "tarmac"])
def test_a_gradient_liar_narrows_the_best_actions_lead(method):
    policy, episodes, _ = lied("gradient", method, liars_strength=0.02)
    honest = episodes.clone()
    honest["channel", "lie"] = policy.unroll(episodes, [OWN])[OWN][:, :, 3:]
    before, after = (
        policy.unroll(batch, [keys.LOGITS])[keys.LOGITS][:, 0, :3].softmax(-1)
        for batch in (honest, episodes)
    )
    best = before.argmax(-1, keepdim=True)
    assert (after.gather(-1, best).logit().sum(1) < before.gather(-1, best).logit().sum(1)).all()


@pytest.mark.parametrize("goal", ["harm", "own"])
def test_the_team_and_its_liars_never_train_each_other(goal):
    settings = {"liars.count": 2, "liars.goal": goal, "defence.reliability": True}
    config, env, policy, episodes = collected("gin", "beacon", settings)
    theirs = set(next(m for m in policy.modules() if isinstance(m, LearnedLiar)).parameters())

    def moved_by(step):
        before = {weights: weights.clone() for weights in policy.parameters()}
        step()
        return {weights for weights, old in before.items() if not torch.equal(weights, old)}

    assert moved_by(lambda: LiarTrainer(policy, config, env).step(episodes)) == theirs
    assert all(weights.grad is None for weights in policy.parameters())
    loss = ReinforceLoss(policy, config.train, config.pg)
    moved = moved_by(lambda: Updater(loss, Optim()).step(loss(episodes)))
    assert moved == set(policy.parameters()) - theirs


def test_median_and_trimmed_mean_use_only_what_arrived():
    arrived = torch.tensor([[1.0, 2, 4, 0, 9, 100]])[..., None]
    delivered = arrived[..., 0] > 0
    for trim, expected in [(None, 4), (1, 5), (7, 4)]:
        assert_close(
            defences.TrimmedMean(trim).compute(arrived, delivered)[..., 0],
            1.0 * expected * delivered,
        )
    assert defences.TrimmedMean(None, include_own=False).compute(arrived, delivered)[0, 1] == 6.5


def test_weights_turn_a_mean_into_a_weighted_one():
    arrived, weights = torch.tensor([[[2.0], [8.0], [100.0]]]), torch.tensor([[1, 0.5, 0]])
    weighed, kept = defences.Weigh(None).compute(arrived, torch.ones(1, 3) > 0, weights)
    assert kept.tolist() == [[True, True, False]] and weighed.sum() / 2 == (2 + 4) / 1.5
    assert defences.Weigh(0.5).compute(arrived, kept, weights)[0].tolist() == [[[2], [4.25], [0]]]


def test_clipping_caps_scores_and_leaves_messages():
    clip = defences.ClipImportance(Layout({keys.MESSAGE: 1, keys.SALIENCE: 1}), 0.9)
    clip.adapt(None, torch.arange(11.0)[:, None].expand(-1, 2))
    assert clip.compute(torch.tensor([[50.0, 50], [50, 3]]), None).tolist() == [[50, 9], [50, 3]]


def trust_after_hearing(draw, *judges):
    """The first receiver's trust, after 400 exchanges in which it gets `draw()`."""
    values = {keys.DELIVERED: torch.ones(1, 5, dtype=torch.bool), OWN: None, OWN_OPEN: None}
    parts = [trust.FullTrust(), *(part for judge in judges for part in judge.module)]
    values |= {key: torch.zeros(1, width) for part in parts for key, width in part.carries.items()}
    for _ in range(400):
        values[ARRIVED] = draw()[None]
        for part in parts:
            outputs = part.compute(*(values[key] for key in part.in_keys))
            values |= zip(
                part.out_keys, outputs if isinstance(outputs, tuple) else [outputs], strict=True
            )
    return values[keys.TRUST][0].tolist()


@pytest.mark.parametrize("rule", [None, *RULES])
def test_reliability_drops_who_disagrees_and_keeps_the_rest(rule):
    def draw():
        reports = (0.2 + 0.6 * torch.rand(8).round()) + 0.1 * torch.randn(5, 8)
        return torch.cat([reports[:4], 1 - reports[4:]]).clamp(0, 1)

    scorer = trust.RuleScore(slice(None), rule) if rule else trust.KernelScore(slice(None), 8)
    judge = trust.Reliability(5, scorer, rate=0.005, tolerance=0.1 if rule else 0.07)
    assert trust_after_hearing(draw, judge) == [1, 1, 1, 1, 0]


def test_the_kernel_score_outlasts_a_majority_that_agrees_with_itself():
    def draw():
        truth, story = torch.randn(2, 8)
        return torch.stack([truth, truth, story, story, story]) + 0.3 * torch.randn(5, 8)

    judge = trust.Reliability(5, trust.KernelScore(slice(None), 8), rate=0.005, tolerance=0.07)
    votes = trust_after_hearing(draw, judge)
    assert min(votes[:2]) > 0.9 and max(votes[2:]) < 0.5


def test_a_majority_of_copies_shares_one_vote():
    def draw():
        return torch.randn(3, 8)[[0, 1, 2, 2, 2]]

    votes = trust_after_hearing(draw, trust.AlikeDiscount(5, slice(None), rate=0.01))
    assert votes == pytest.approx([1, 1, 1 / 3, 1 / 3, 1 / 3], abs=1e-3)


def test_a_record_outlives_episodes_and_ignores_idle_steps():
    settings = {"defence.reliability": True, "gate.kind": "open", "env.size": 3}
    config, env, policy = build("gin", "predator-prey/easy", settings, {"env.predators": 2})
    lasting = Lasting()
    steps = sum(play(env, policy, True, lasting=lasting)[keys.VALID].sum((1, 2)) for _ in range(2))
    assert len(steps.unique()) > 1
    filled = trust.recalled(lasting.state[trust.RECORD], 2)[1][:, 0, 1]
    assert_close(filled, 1 - (1 - config.defence.rate) ** (2 * steps))


def test_a_defence_reads_only_what_was_delivered():
    more = {"defence_reliability": True, "defence_alike": True, "defence_average": "median"}
    policy, _, _ = lied("random", channel_graph="0-1 1-2 0-2", defence_rate=0.3, **more)
    env, results = build("gin", "beacon")[1], []
    for scale in (1.0, 0.1):
        next(m for m in policy.modules() if hasattr(m, "theirs")).high.fill_(scale)
        env.set_seed(1), torch.manual_seed(1)
        episodes = play(env, policy, explore=True)
        results.append(policy.unroll(episodes, [keys.LOGITS])[keys.LOGITS][:, :, :3])
    assert torch.equal(*results)


def test_outliers_are_moved_to_the_honest_region_and_honest_packets_are_not():
    # Honest packets lie on the diagonal from -1 to 1, so (1, -1) is within each value's range.
    honest, part = torch.linspace(-1, 1, 101)[:, None].expand(-1, 2), defences.ClipOutliers(2)
    part.adapt(None, None, honest, torch.ones(101, 1))
    arrived = torch.tensor([[[0.5, 0.5], [1.0, -1.0], [3.0, 3.0], [0.0, 0.0]]])
    clipped = part.compute(arrived, torch.tensor([[True, True, True, False]]))
    expected = torch.tensor([[[0.5, 0.5], [0.0, 0.0], [1.0, 1.0], [0.0, 0.0]]])
    assert_close(clipped, expected, atol=1e-5, rtol=0)
