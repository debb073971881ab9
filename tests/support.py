"""Small runs and policies for the tests."""

import psutil
import torch

from commrl import recipes
from commrl.core import keys
from commrl.pipelines.config import methods, names, resolve
from commrl.pipelines.learning import (
    EpisodeQLoss,
    IndependentQLoss,
    MAPPOLoss,
    ReinforceLoss,
    ScaledQMixer,
    Updater,
    critic_for,
)
from commrl.pipelines.learning.playing import play
from commrl.pipelines.policy.link import connect
from commrl.pipelines.run import RunFolder, seeding
from commrl.recipes import api

METHODS = {name: methods.find_method(name).parts for name in recipes.METHODS}
# GIN refuses a team reward.
ALL_PAIRS = [
    (method, learner)
    for method in METHODS
    for learner in names.LEARNERS
    if not (method.endswith("gin") and learner in names.MIXING_LEARNERS)
]
FIELD = ["ndq", "maic", "masia", "tmc", "magic", "dial"]
# To save time: each of the field's methods under two learners, and IQL under three methods.
PAIRS = [
    (method, learner)
    for method, learner in ALL_PAIRS
    if (learner in ("qmix", "mappo") if method in FIELD else learner != "iql")
] + [("gin", "iql"), ("immac", "iql"), ("dial", "iql")]
SMALL = {
    "model.width": 12,
    "train.envs": 6,
    "q.batch": 4,
    "q.buffer": 16,
    "q.updates": 2,
    "q.target_every": 3,
    "eval.episodes": 16,
    "eval.curve_episodes": 4,
    "eval.points": 2,
}


def small(method, task, *settings):
    """`SMALL`, without what this run's learner would refuse as unread."""
    replays = resolve(method, task, *settings).value_based
    return {name: x for name, x in SMALL.items() if replays or not name.startswith("q.")}


def train_small(method, task, *settings, **options):
    sizes = small(method, task, *settings)
    return api.train(method, task, sizes, *settings, **{"quiet": True} | options)


def quick_options(task):
    """Compiling a battle takes far longer than the few steps of a test."""
    return {"compile": False} if task.startswith("combat/") else {}


def build(method, task, *settings):
    config = resolve(method, task, SMALL, *settings)
    env = seeding.make_env(config, config.train.envs)
    return config, env, connect(METHODS[method](config, env), config, env)


def collected(method, task, *settings):
    """A config, env and policy whose gate is calibrated, and a batch that it then played."""
    config, env, policy = build(method, task, *settings)
    if config.learner in ("mappo", "ippo"):  # as its loss would ask
        policy.keep(keys.LOG_PROB, keys.VALUE, policy.graph.critics_memory)
    policy.adapt(play(env, policy, explore=True))
    return config, env, policy, play(env, policy, explore=True)


def loss_for(config, env, policy):
    torch.manual_seed(1)
    if config.learner == "iql":
        return IndependentQLoss(policy, config.train, config.q)
    if config.value_based:
        return EpisodeQLoss(policy, ScaledQMixer(env, 8), config.train, config.q)
    if config.learner in ("mappo", "ippo"):
        return MAPPOLoss(policy, config.train, config.pg, 0.2, critic_for(config, env))
    return ReinforceLoss(policy, config.train, config.pg, critic_for(config, env))


def terms_and_gradients(loss, episodes):
    terms = loss(loss.prepare(episodes) if isinstance(loss, MAPPOLoss) else episodes).to_dict()
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    total = sum(value for name, value in terms.items() if name.startswith("loss"))
    torch.autograd.grad(total, weights, retain_graph=True, allow_unused=True)  # as recipes may
    return terms, torch.autograd.grad(total, weights, materialize_grads=True)


def on_update(monkeypatch, number, act):
    """Call `act(losses)` just before the given gradient step."""
    step, calls = Updater.step, []

    def counted(self, losses):
        calls.append(None)
        if len(calls) == number:
            act(losses)
        return step(self, losses)

    monkeypatch.setattr(Updater, "step", counted)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # it ended between the two questions
        return False


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def assert_same(a, b, where=""):
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_same(a[key], b[key], f"{where}/{key}")
    elif isinstance(a, list | tuple):
        for index, (x, y) in enumerate(zip(a, b, strict=True)):
            assert_same(x, y, f"{where}/{index}")
    else:
        if isinstance(a, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, msg=where)
        else:
            assert a == b, where


def assert_same_run(first, second):
    """Weights, optimisers, buffers, generators and every metric are identical."""
    states = [RunFolder(path).read_checkpoint() for path in (first, second)]
    for state in states:
        del state["history"]["run_id"], state["history"]["seconds"]
    assert_same(*states)
    assert (first / "metrics.csv").read_bytes() == (second / "metrics.csv").read_bytes()
