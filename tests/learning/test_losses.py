"""The losses, on episodes small enough to work by hand."""

import pytest
import torch
from support import PAIRS, build, collected
from tensordict import TensorDict, pad
from torch import nn
from torch.testing import assert_close
from torchrl.modules import QMixer, VDNMixer
from torchrl.objectives.value.functional import td_lambda_return_estimate

from commrl.components import ActionLikelihood, EpsilonGreedy, Part, StateGuess
from commrl.components.heads import ILLEGAL
from commrl.core import keys
from commrl.core.errors import DivergedError
from commrl.pipelines.config.sections import Optim, PolicyGradient, Q, Train
from commrl.pipelines.learning import (
    CentralCritic,
    EpisodeQLoss,
    MAPPOLoss,
    ReinforceLoss,
    ScaledQMixer,
    Updater,
    minibatches,
)
from commrl.pipelines.learning.advantage import advantages
from commrl.pipelines.learning.ppo_loss import ADVANTAGE, OLD_LOG_PROB, VALUE_TARGET
from commrl.pipelines.learning.returns import lambda_returns
from commrl.pipelines.policy import Policy
from commrl.pipelines.policy.policy import acting_mask


def episode(rewards, terminated):
    """One episode from rewards [T][N], plus the row for its final observation."""
    reward = torch.tensor([*rewards, [0] * len(rewards[0])]).float()[None, ..., None]
    steps = torch.arange(reward.shape[1])[None, :, None]
    ended = (steps == len(rewards) - 1) & terminated
    everyone = torch.ones_like(reward, dtype=torch.bool)
    entries = {
        keys.VALID: steps < len(rewards),
        keys.ALIVE: everyone,
        keys.IS_INIT: everyone & (steps == 0)[..., None],
        keys.after(keys.REWARD): reward,
        keys.after(keys.TERMINATED): ended,
        keys.after(keys.AGENT_TERMINATED): everyone & ended[..., None],
    }
    return TensorDict(entries, reward.shape[:2])


class Table(Part):
    """Action values looked up by step, the same for every agent."""

    def __init__(self, values):
        super().__init__([keys.OBSERVATION, keys.ACTION_MASK], [keys.ACTION_VALUE])
        self.values = nn.Parameter(torch.tensor(values))

    def compute(self, step, legal):
        return self.values[step].where(legal, ILLEGAL)


def q_case(terminated, double=True, bootstrap=True):
    """Two agents, two steps, team rewards 1 and 2, γ = λ = ½, always taking action 0."""
    batch = episode([[0, 2], [2, 2]], terminated)
    batch[keys.OBSERVATION] = torch.arange(3)[None, :, None].expand(1, 3, 2)
    batch[keys.ACTION] = torch.zeros(1, 3, 2, dtype=torch.long)
    batch[keys.ACTION_MASK] = torch.ones(1, 3, 2, 2, dtype=torch.bool)
    policy = Policy(Table([[1.0, 0.0], [1.0, 2.0], [3.0, 1.0]]))
    train = Train(gamma=0.5, td_lambda=0.5, bootstrap=bootstrap)
    loss = EpisodeQLoss(policy, VDNMixer(2, "cpu"), train, Q(double=double, target_every=2))
    loss.target_policy.chain[0].values.copy_(torch.tensor([[0, 0], [10, 4], [6, 8]]))
    return loss, batch


def targets(loss, batch):
    packing = loss.policy.packing(batch)
    values = loss.policy.unroll_packed(packing, [keys.ACTION_VALUE]).packed[keys.ACTION_VALUE]
    return loss.targets(packing, values).flatten().tolist()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        # The online net picks actions 1 then 0, which the target values at 2·4 and 2·6.
        ({"terminated": False}, [1 + 0.5 * (0.5 * 8 + 0.5 * 8), 2 + 0.5 * 12]),
        ({"terminated": True}, [1 + 0.5 * (0.5 * 8 + 0.5 * 2), 2]),
        ({"terminated": False, "bootstrap": False}, [1 + 0.5 * (0.5 * 8 + 0.5 * 2), 2]),
        # The target net's own picks are worth 2·10 and 2·8.
        ({"terminated": False, "double": False}, [1 + 0.5 * (0.5 * 20 + 0.5 * 10), 2 + 0.5 * 16]),
    ],
)
def test_q_targets(case, expected):
    assert targets(*q_case(**case)) == expected


def test_q_targets_skip_illegal_actions_and_dead_agents():
    loss, batch = q_case(terminated=False)
    batch[keys.ACTION_MASK][0, 2, 0, 0] = False  # agent 0 must take action 1, worth 8
    assert targets(loss, batch)[1] == 2 + 0.5 * (8 + 6)
    batch[keys.ALIVE][0, 2, 1] = False
    assert targets(loss, batch)[1] == 2 + 0.5 * 8


def test_q_loss_and_its_gradient():
    loss, batch = q_case(terminated=True)
    value = loss(batch)["loss_td"]
    assert value.item() == ((2 - 3.5) ** 2 + (2 - 2) ** 2) / 2
    value.backward()
    assert loss.policy.chain[0].values.grad.tolist() == [[2 * (2 - 3.5), 0], [0, 0], [0, 0]]


def test_the_target_is_copied_on_schedule():
    loss, _ = q_case(terminated=True)
    for copied in (False, True):
        loss.step_target()
        assert (
            torch.equal(loss.target_policy.chain[0].values, loss.policy.chain[0].values) == copied
        )


def test_the_barrier_keeps_its_gradient_where_entropy_loses_it():
    logits, action = torch.tensor([[20.0, 0.0, ILLEGAL]], requires_grad=True), torch.tensor([0])
    entropy = ActionLikelihood().compute(logits, action)[1]
    barrier = ActionLikelihood(barrier=True).compute(logits, action, logits > ILLEGAL)[1]
    assert barrier.item() == pytest.approx(-10)
    assert torch.autograd.grad(entropy, logits)[0].abs().max() < 1e-6
    assert_close(torch.autograd.grad(barrier, logits)[0], torch.tensor([[-0.5, 0.5, 0]]))


def test_guessing_the_state_scores_1_at_chance_and_ignores_padding():
    batch = episode([[0, 0], [0, 0]], terminated=True)
    batch[keys.STATE] = torch.tensor([[[10.0], [30.0], [1e6]]])
    exact = torch.tensor([-1.0, 1, 5]).view(1, 3, 1, 1).expand(-1, -1, 2, -1)
    for guess, error in [(exact, 0), (0 * exact, 1)]:
        found = StateGuess(1).compute(guess, batch[keys.STATE], batch[keys.VALID])["loss_state"]
        assert found[:, :2].eq(error).all()


def test_lambda_returns_match_torchrl():
    reward, value = torch.randn(2, 30, 9, 1)
    terminated = torch.rand(30, 9, 1) < 0.2
    done = terminated | (torch.rand(30, 9, 1) < 0.2)
    done[:, -1] = True
    expected = td_lambda_return_estimate(0.9, 0.7, value, reward, done, terminated)
    assert_close(lambda_returns(reward, value, 0.9 * ~terminated, 0.7 * ~done), expected)


def value_targets(batch, returns="own", **train):
    value = torch.full_like(batch[keys.after(keys.REWARD)], 8.0)
    pg = PolicyGradient(returns=returns, normalise=False)
    advantage, target = advantages(
        batch, value, Train(**{"gamma": 0.5, "td_lambda": 1} | train), pg
    )
    assert_close(advantage, target - 8)
    return target[0, ..., 0].T.tolist()


def test_own_and_team_returns():
    batch = episode([[0, 2], [4, 0]], terminated=True)
    assert value_targets(batch) == [[0 + 0.5 * 4, 4], [2, 0]]
    assert value_targets(batch, "team") == [[1 + 0.5 * 2, 2]] * 2
    assert value_targets(batch, td_lambda=0) == [[0 + 0.5 * 8, 4], [2 + 0.5 * 8, 0]]


def test_a_time_limit_is_bootstrapped_unless_told_not_to():
    batch = episode([[2]], terminated=False)
    assert value_targets(batch) == [[2 + 0.5 * 8]]
    assert value_targets(batch, bootstrap=False) == [[2]]


def test_a_bonus_moves_own_returns_and_cancels_in_the_teams():
    batch = episode([[1, 1]], terminated=True)
    batch[keys.BONUS] = torch.tensor([0.25, -0.25]).view(2, 1).expand(1, 2, 2, 1)
    assert value_targets(batch) == [[1.25], [0.75]]
    assert value_targets(batch, "team") == [[1], [1]]


def test_an_own_return_ends_when_the_slot_is_refilled():
    batch = episode([[1], [-10], [4]], terminated=True)  # the newcomer crashes on entry
    batch[keys.after(keys.AGENT_TERMINATED)][0, 1] = batch[keys.IS_INIT][0, 2] = True
    assert value_targets(batch) == [[1, 0, 4]]


def test_a_team_return_outlives_the_agent():
    batch = episode([[0, 0], [0, 0], [0, 8]], terminated=True)
    batch[keys.ALIVE][0, 1:, 0] = False
    assert value_targets(batch, "team", td_lambda=0)[0][0] == 0.5 * 0.5 * 4


def test_reinforce_loss_from_its_definition():
    config, _, policy, batch = collected("gin", "traffic-junction/easy", {"learner": "reinforce"})
    out = policy.unroll(batch, [keys.LOG_PROB, keys.VALUE, keys.ENTROPY, keys.LOGITS])
    acted = acting_mask(batch)[:, :-1]
    advantage, target = (
        x[acted] for x in advantages(batch, out[keys.VALUE], config.train, config.pg)
    )
    assert (advantage.mean(), advantage.std(correction=0)) == pytest.approx((0, 1), abs=1e-4)
    log_prob, value, entropy = (
        out[k][:, :-1][acted] for k in (keys.LOG_PROB, keys.VALUE, keys.ENTROPY)
    )
    losses = ReinforceLoss(policy, config.train, config.pg)(batch)
    assert_close(losses["loss_policy"], -(advantage * log_prob).mean())
    assert_close(losses["loss_value"], config.pg.value_weight * (value - target).square().mean())
    assert_close(losses["loss_entropy"], -config.pg.entropy * entropy.mean())


def make_loss(config, env, policy):
    """The learner's loss module, and a function from episodes to its terms."""
    if config.value_based:
        mixer = ScaledQMixer(env, 8) if config.learner == "qmix" else VDNMixer(env.n_agents, "cpu")
        loss = EpisodeQLoss(policy, mixer, config.train, config.q)
    elif config.learner == "reinforce":
        loss = ReinforceLoss(policy, config.train, config.pg)
    else:
        loss = MAPPOLoss(policy, config.train, config.pg, 0.2, CentralCritic(env, 12))
        return loss, lambda episodes: loss(loss.prepare(episodes))
    return loss, loss


@pytest.mark.parametrize(("method", "learner"), PAIRS)
def test_padding_and_dead_agents_reach_no_loss(method, learner):
    config, env, policy, batch = collected(method, "traffic-junction/easy", {"learner": learner})
    loss, spoilt = make_loss(config, env, policy)[1], pad(batch, [0, 0, 0, 3])
    dead = ~spoilt[keys.ALIVE][..., 0]
    spoilt[keys.ACTION][dead] = 1 - spoilt[keys.ACTION][dead]
    spoilt[keys.OBSERVATION]["value"][dead] = 7
    spoilt[keys.after(keys.REWARD)][~spoilt[keys.VALID][..., 0]] = 1000
    assert_close(dict(loss(spoilt)), dict(loss(batch)))


@pytest.mark.parametrize("gate", ["importance", "learned"])
@pytest.mark.parametrize(("method", "learner"), PAIRS)
def test_every_weight_is_trained_by_its_own_objective_alone(method, learner, gate):
    config, env, policy, batch = collected(
        method, "beacon", {"learner": learner, "gate.kind": gate}
    )
    losses = make_loss(config, env, policy)[1](batch)
    named = {name: weights for name, weights in policy.named_parameters() if weights.requires_grad}

    def trained_by(value):
        found = torch.autograd.grad(
            value, list(named.values()), allow_unused=True, retain_graph=True
        )
        return {
            name for name, grad in zip(named, found, strict=True) if grad is not None and grad.any()
        }

    predictor = {name for name in named if "predictor" in name and "loss_aux" in losses}
    if predictor:
        assert trained_by(losses.pop("loss_aux")) == predictor
    task_loss = sum(value for name, value in losses.items() if name.startswith("loss"))
    assert trained_by(task_loss) == set(named) - predictor


def test_qmix_is_monotonic_in_every_agent():
    _, env, _, batch = collected("silent", "blocker")
    mixer, values = ScaledQMixer(env, 8), torch.randn(*batch.shape, 3, 1, requires_grad=True)
    for weights in mixer.parameters():
        weights.data.normal_()
    mixer(values, batch[keys.STATE]).sum().backward()
    assert (values.grad >= 0).all()


def test_a_non_finite_loss_changes_no_weight():
    layer = nn.Linear(1, 1)
    before = layer.weight.clone()
    with pytest.raises(DivergedError, match="loss_x is nan"):
        Updater(layer, Optim()).step(TensorDict(loss_x=layer.weight.sum() * torch.nan))
    assert torch.equal(layer.weight, before)


def test_the_predictor_has_its_own_optimiser_and_rate():
    config, env, policy, _ = collected("immac", "beacon", {"novelty.kind": "rnd"})
    updater = Updater(make_loss(config, env, policy)[0], Optim(lr=1.0, final_lr_share=0.2))
    main, own = (optimizer.param_groups[0] for optimizer in updater.optimizers)
    assert set(own["params"]) == {w for name, w in policy.named_parameters() if "predictor" in name}
    for progress, rate in [(0.5, 1.0), (0.75, 0.6), (1.0, 0.2)]:
        updater.set_progress(progress)
        assert (main["lr"], own["lr"]) == pytest.approx((rate, config.novelty.lr))


def test_ppo_clips_the_ratio_only_where_that_lowers_the_objective():
    config, _, policy, _ = collected("silent", "beacon", {"learner": "mappo"})
    batch = episode([[0] * 4], terminated=True)
    ratio = torch.tensor([1.5, 0.5, 1.5, 0.5]).view(4, 1).expand(1, 2, 4, 1)
    batch[ADVANTAGE] = torch.tensor([2.0, 2, -2, -2]).view(4, 1).expand(1, 2, 4, 1)
    batch[OLD_LOG_PROB] = batch[VALUE_TARGET] = torch.full_like(ratio, -1)
    objective, _ = MAPPOLoss(policy, config.train, config.pg, 0.2).objective(
        batch, ratio.log() - 1, None
    )
    assert objective.flatten().tolist() == pytest.approx([2.4, 1, -3, -1.6])


@pytest.mark.parametrize("method", ["ic3net", "gin"])
def test_ppo_starts_with_the_gradient_of_reinforce(method):
    config, env, policy, batch = collected(method, "traffic-junction/easy", {"learner": "mappo"})
    critic = CentralCritic(env, 12)
    ppo = MAPPOLoss(policy, config.train, config.pg, 0.2, critic)
    losses = ppo(ppo.prepare(batch)), ReinforceLoss(policy, config.train, config.pg, critic)(batch)
    weights = [*policy.parameters(), *critic.parameters()]
    assert_close(
        *(torch.autograd.grad(x["loss_policy"] + x["loss_value"], weights) for x in losses)
    )


def test_minibatches_deal_every_episode_once():
    batch = episode([[0]], terminated=True).expand(7, 2).clone()
    batch["number"] = torch.arange(7)[:, None].expand(7, 2)
    dealt = [part["number"][:, 0].tolist() for part in minibatches(batch, 3)]
    assert sorted(map(len, dealt)) == [2, 2, 3]
    assert sorted(number for part in dealt for number in part) == list(range(7))
    assert len(list(minibatches(batch, 100))) == 7


@pytest.mark.parametrize("learner", ["qmix", "vdn", "reinforce", "mappo"])
def test_every_learner_collects_a_curiosity_bonus_as_reward(learner):
    config, env, policy, batch = collected(
        "silent", "beacon", {"learner": learner, "novelty.bonus": 0.5}
    )
    assert batch[keys.BONUS][:, :-1].square().mean().sqrt() == pytest.approx(0.5, rel=0.1)
    loss, paid = make_loss(config, env, policy)[1], batch.clone().exclude(keys.BONUS)
    unpaid = dict(loss(paid))
    paid[keys.after(keys.REWARD)] = paid[keys.after(keys.REWARD)] + batch[keys.BONUS]
    assert_close(dict(loss(batch)), dict(loss(paid)))
    assert dict(loss(batch)) != unpaid


@pytest.mark.parametrize("learner", ["qmix", "vdn", "reinforce", "mappo"])
def test_every_learner_tells_a_time_limit_from_an_end(learner):
    settings = {"learner": learner, "train.bootstrap": True}
    config, env, policy, cut = collected("commnet", "predator-prey/easy-competitive", settings)
    ended, score = cut.clone(), make_loss(config, env, policy)[1]

    def loss(batch):  # mappo reads the values from acting, so they must follow the observations
        return score(batch.update(policy.unroll(batch, [keys.VALUE])).detach())

    ended[keys.after(keys.TERMINATED)][:, 19] = True
    for batch, matters in [(cut, True), (ended, False)]:
        before = dict(loss(batch))
        batch[keys.OBSERVATION]["value"][:, 20] += 1
        assert (dict(loss(batch)) != before) == matters


def test_the_mixer_computes_what_torchrls_does():
    _, env, _ = build("silent", "blocker")
    mixer, values = ScaledQMixer(env, 8), torch.randn(7, env.n_agents, 1)
    state = 27 * torch.rand(7, env.n_agents)
    assert_close(mixer(values, state), QMixer.mix(mixer, values, state / mixer.state_bound))


def test_the_target_has_its_own_mixer_until_it_is_copied():
    config, env, policy, batch = collected("silent", "blocker")
    loss = EpisodeQLoss(policy, ScaledQMixer(env, 8), config.train, Q(target_every=1))
    before = targets(loss, batch)
    loss.mixer.V[2].bias.data += 1
    assert targets(loss, batch) == before
    loss.step_target()
    assert targets(loss, batch)[0] > before[0] + 0.1


def test_the_dead_have_no_value_and_earn_no_bonus():
    batch = episode([[0, 0], [0, 0]], terminated=False)
    batch[keys.ALIVE][0, 1:, 0] = False
    batch[keys.BONUS] = torch.full((1, 3, 2, 1), 4.0)
    # The team's bonuses are 4 and then 2. Only the living agent bootstraps from a value of 8.
    assert value_targets(batch, "team") == [[4 + 0.5 * 2, 2], [4 + 0.5 * 6, 2 + 0.5 * 8]]


def test_exploration_and_entropy_fall_on_schedule():
    config, _, policy = build("silent", "beacon", {"learner": "reinforce"})
    loss = ReinforceLoss(policy, config.train, PolicyGradient(entropy=1, final_entropy_share=0.2))
    actor = EpsilonGreedy(start=1, end=0.2, share=0.5)
    for progress, epsilon, weight in [(0, 1, 1), (0.25, 0.6, 0.8), (1, 0.2, 0.2)]:
        actor.set_progress(progress), loss.set_progress(progress)
        assert (actor.epsilon.item(), loss.entropy_weight.weight) == pytest.approx(
            (epsilon, weight)
        )
