"""How a policy is wired, and that acting and learning are one computation."""

import copy
from dataclasses import replace
from typing import get_args

import pytest
import torch
from support import METHODS, PAIRS, build, collected
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import TransformedEnv

from commrl import components
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.config.sections import Receiver
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy import Policy
from commrl.recipes import immac

OUTPUTS = [keys.ACTION_VALUE, keys.LOGITS, keys.LOG_PROB, keys.VALUE, keys.BITS, keys.SYNCHRONY]
# Cars join, leave and reuse slots; on the small grid, episodes end at different times.
TASKS = [
    ("traffic-junction/easy", {"env.add_rate": 0.6}),
    ("predator-prey/easy", {"env.size": 3, "env.predators": 2}),
]
VARIANTS = [(method, {"learner": learner}) for method, learner in PAIRS]
VARIANTS += [(method, {"preset": "paper", "q.epsilon_start": 1}) for method in METHODS]
VARIANTS += [
    ("immac", {"learner": "qmix", "gate.kind": "learned"}),
    ("immac", {"learner": "reinforce", "gate.kind": "random", "receiver.kind": "mean"}),
    ("gin", {"gin.spread": 0.5, "gate.kind": "importance"}),
    ("tarmac", {"message.rounds": 2, "message.source": "memory", "model.shared": False}),
    ("immac-tarmac", {"receiver.mix": "scores", "gate.rate": 0.3, "novelty.bonus": 0.1}),
    ("commnet", {"message.rounds": 3, "message.source": "observation", "model.embedding": 8}),
]
LINKED = [
    ("gin", {"channel.loss": 0.3, "channel.burst": 2, "channel.delay": 1, "gate.rate": 0.5}),
    ("gin", {"gin.reports": "gaussian", "gin.rule": "spherical", "defence.reliability": True}),
    ("ic3net", {"learner": "qmix", "channel.budget": 1, "channel.noise": 0.1, "channel.range": 2}),
    ("immac-tarmac", {"liars.count": 1, "defence.clip": 0.9, "defence.average": "median"}),
    ("commnet", {"liars.count": 1, "liars.kind": "replaying", "defence.alike": True}),
]
VARIANTS += [
    ("commnet", {"learner": "vdn", "gate.kind": gate, "receiver.kind": receiver})
    for gate in ("importance", "learned")
    for receiver in get_args(Receiver.__annotations__["kind"])
]


@pytest.mark.parametrize(("task", "options"), TASKS)
@pytest.mark.parametrize(("method", "settings"), VARIANTS + LINKED, ids=str)
def test_acting_and_learning_agree(method, settings, task, options, monkeypatch):
    monkeypatch.setattr("commrl.pipelines.policy.policy.SPARSE_BELOW", 0)
    _, env, policy, _ = collected(method, task, settings, options, {"train.envs": 12})
    steps, seen, act = [], {}, policy.act

    def act_and_note(now, state, needed):
        # Run the whole chain on the same draws, carrying its state through the tensordict.
        before = torch.get_rng_state()
        whole = policy(TensorDict(now, [12]).clone().update(seen))
        seen.update({key[1:]: whole[key] for key in policy.out_keys if key[0] == "next"})
        steps.append(TensorDict({k: whole[k] for k in OUTPUTS if k in whole.keys(True)}, [12]))
        torch.set_rng_state(before)
        return act(now, state)

    policy.act = act_and_note
    episodes = play(env, policy, explore=True)
    valid, acted = episodes[keys.VALID][..., 0], torch.stack(steps, 1)
    needed = valid | valid.roll(1, 1)  # the real steps, and the final observation
    if "predator" in task:
        assert not needed.all()
    else:
        assert (episodes[keys.IS_INIT][:, 1:] & episodes[keys.ALIVE][:, :-1]).any()
    unrolled = policy.unroll(episodes, OUTPUTS)
    assert unrolled.keys() == set(acted.keys(True, True))
    if keys.SYNCHRONY in unrolled:  # a price depends on the whole collection, and not on one step
        acted[keys.SYNCHRONY] = episodes[keys.SYNCHRONY]
    for key, value in unrolled.items():
        assert_close(value[needed], acted[key][needed], atol=1e-5, rtol=1e-4)
        assert not value[~needed].any()

    # Leaving out the dead changes nothing for the living, in values or in gradients.
    monkeypatch.setattr("commrl.pipelines.policy.policy.SPARSE_BELOW", 2)
    living, results = episodes[keys.ALIVE][..., 0], []
    for outputs in (unrolled, policy.unroll(episodes, OUTPUTS)):
        values = [value[living] for value in outputs.values()]
        weights = [w for w in policy.parameters() if w.requires_grad]
        total = sum(value.square().mean() for value in values)
        results.append([values, torch.autograd.grad(total, weights, materialize_grads=True)])
    assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("method", "settings"), VARIANTS, ids=str)
@pytest.mark.parametrize("why", ["silent", "dead"])
def test_only_the_channel_crosses_agents(method, settings, why):
    _, _, policy, episodes = collected(method, "beacon", settings)
    decisions = [s for s in policy.graph.stored if s[-1].startswith(("sent", "gate_opened"))]
    # MAGIC's gate follows its draws, of which agent 0's come first: 1 opens a link, and 0 shuts it.
    drawn = [slot for slot in policy.graph.stored if slot[-1].startswith("agents_sent")]
    head = keys.LOGITS if policy.writes(keys.LOGITS) else keys.ACTION_VALUE

    def others_notice_agent_0():
        changed = episodes.clone()
        for slot in (keys.OBSERVATION, *policy.graph.stored):
            if changed[slot].is_floating_point() and slot not in drawn:
                changed[slot][:, :, 0] += torch.rand_like(changed[slot][:, :, 0])
        before, after = (policy.unroll(batch, [head])[head] for batch in (episodes, changed))
        assert not torch.equal(before[:, :, 0], after[:, :, 0])
        return not torch.equal(before[:, :, 1:], after[:, :, 1:])

    for slot in decisions:
        episodes[slot].fill_(True)
    assert others_notice_agent_0() == (method != "silent")
    for slot in decisions if why == "silent" else [keys.ALIVE]:
        episodes[slot][:, :, 0] = False
    for slot in drawn if why == "silent" else ():
        episodes[slot][:, :, :4] = 0
    assert not others_notice_agent_0()


@pytest.mark.parametrize("method", METHODS)
def test_episodes_do_not_affect_each_other(method):
    _, _, policy, episodes = collected(method, TASKS[1][0], TASKS[1][1], {"learner": "reinforce"})
    together = policy.unroll(episodes, [keys.LOGITS])[keys.LOGITS]
    alone = [policy.unroll(episodes[i : i + 1], [keys.LOGITS])[keys.LOGITS] for i in range(6)]
    assert_close(together, torch.cat(alone))


def test_a_new_life_starts_with_no_memory():
    _, _, policy, episodes = collected("silent", *TASKS[0], {"learner": "reinforce"})
    logits, born = (
        policy.unroll(episodes, [keys.LOGITS])[keys.LOGITS],
        episodes[keys.IS_INIT][..., 0],
    )
    memoryless = policy(episodes.clone())[keys.LOGITS]
    assert_close(logits[born], memoryless[born])
    assert not torch.allclose(logits[~born], memoryless[~born])


def test_only_what_feeds_the_next_step_is_looped():
    _, _, policy = build("immac", "beacon", {"learner": "qmix", "message.remember": True})
    plan = policy._plan([keys.ACTION_VALUE, keys.AUX_LOSS], replay=True)
    looped = {type(node.module).__name__ for node in plan.loop}
    assert looped - {"Copy", "Projection"} == {
        "InboxProjection",
        "GRUCell",
        "Carrier",
        "WeightedSum",
    }


def test_a_stock_collector_carries_and_resets_the_state():
    _, env, policy = build("silent", "beacon", {"learner": "qmix"})
    primed = TransformedEnv(env, policy.primer(env))
    batch = next(iter(Collector(primed, policy, frames_per_batch=6 * 12)))
    hidden, following = batch[keys.HIDDEN], batch[keys.after(keys.HIDDEN)]
    assert torch.equal(hidden[:, 1:8], following[:, :7]) and hidden[:, 1:8].any()
    assert not hidden[:, 8].any()


def test_a_copy_has_its_own_weights():
    _, _, policy, episodes = collected("gin", "beacon")
    twin, before = copy.deepcopy(policy), policy.unroll(episodes, [keys.LOGITS])
    for weights in policy.parameters():
        weights.data.zero_()
    assert_close(twin.unroll(episodes, [keys.LOGITS]), before)


def test_any_tensordict_module_can_be_a_gate_and_its_draws_are_replayed():
    config, env, _ = build("immac", "beacon")
    coin = TensorDictModule(lambda x: torch.rand_like(x) < 0.5, [keys.IMPORTANCE], [keys.SENT])
    policy = replace(immac.parts(config, env), gate=coin).policy()
    episodes = play(env, policy, explore=True)
    assert 0.3 < episodes[keys.SENT].float().mean() < 0.7
    assert torch.equal(policy.unroll(episodes, [keys.BITS])[keys.BITS], episodes[keys.BITS])


def test_a_score_costs_bits_only_if_the_receiver_reads_it():
    for kind, values in [("importance", 12 + 1), ("mean", 12)]:
        settings = {"receiver.kind": kind, "gate.kind": "open", "message.width": None}
        assert (collected("immac", "beacon", settings)[3][keys.BITS] == 32 * values).all()


def test_rounds_add_their_bits_and_average_their_send_rate():
    episodes = collected("gin", "beacon", {"message.rounds": 2, "message.width": 5})[3]
    messages = episodes["agents", "sent.1"].float() + episodes[keys.SENT]
    assert_close(episodes[keys.BITS], messages * 5 * 32)
    assert_close(episodes[keys.SEND_RATE], messages / 2)


def test_a_key_that_does_not_connect_is_named_with_its_module():
    config, env, _ = build("immac", "beacon")
    with pytest.raises(InputError, match="RateGate reads agents/importance"):
        replace(immac.parts(config, env), scorer=None).policy()
    with pytest.raises(InputError, match="Copy reads state"):
        Policy(components.Copy(keys.STATE))


def test_gradients_can_be_cut_every_few_steps():
    _, _, policy, episodes = collected("commnet", "beacon", {"learner": "reinforce"})
    observation = episodes[keys.OBSERVATION].requires_grad_()
    for cut, first_reached in [(None, 0), (4, 4)]:
        logits = policy.unroll(episodes, [keys.LOGITS], cut)[keys.LOGITS]
        (gradient,) = torch.autograd.grad(logits[:, 6].square().sum(), observation)
        assert gradient.abs().sum((0, 2, 3)).nonzero().flatten().tolist() == list(
            range(first_reached, 7)
        )
