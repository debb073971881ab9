"""CUDA graphs, with no GPU. A tape stands in for a graph: it repeats one call's operations on the
same memory, so a value read in Python, a changing shape or a baked-in number changes the result."""

import logging
import sys
from contextlib import nullcontext

import pytest
import torch
from support import ALL_PAIRS, FIELD, PAIRS, assert_same_run, build, quick_options, train_small
from torch.optim import rmsprop

from commrl import envs
from commrl.components import Part
from commrl.core import devices, errors, keys
from commrl.core.internals import TorchDispatchMode, tree_leaves, tree_map
from commrl.pipelines.learning import EpisodeBuffer, EpisodeCollector, Updater
from commrl.pipelines.learning.episodes import padded
from commrl.pipelines.run import RunFolder
from commrl.pipelines.speed import capture
from commrl.pipelines.speed.capture import Captured
from commrl.pipelines.speed.watching import memory_of
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api

ITERATIONS = 10
RESHAPING = {"squeeze_", "unsqueeze_", "transpose_", "t_", "resize_", "detach_"}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def as_now(nest):
            return tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, nest)

        given, result = as_now((args, kwargs or {})), func(*args, **(kwargs or {}))
        view = func.is_view and memory_of(tree_leaves(result)[0]) == memory_of(args[0])
        if not view and func.overloadpacket.__name__ not in RESHAPING:
            self.calls.append((func, given, as_now(result)))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for func, (args, kwargs), result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=False):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Watched(TorchDispatchMode):
    """Under any mode, as under a tape, some layers take a path that rounds differently."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.fixture
def tapes(monkeypatch, caplog):
    """Take the CPU for a GPU."""
    made = []

    def record(call, device, generators):
        with Tape() as tape:
            results = call()
        made.append(tape)
        return lambda: tape.replay() or results

    def one_hot(index, count):  # only the CPU's checks its indices in Python
        return (index[..., None] == torch.arange(count)).long()

    for name, module in list(sys.modules.items()):
        if name.startswith("commrl.envs") and hasattr(module, "one_hot"):
            monkeypatch.setattr(module, "one_hot", one_hot)
    monkeypatch.setattr(devices, "HOSTS", set())
    monkeypatch.setattr(capture, "record", record)
    monkeypatch.setattr(rmsprop, "_get_capturable_supported_devices", lambda *a, **k: ["cpu"])
    errors.say_once.cache_clear()
    caplog.set_level(logging.WARNING, "commrl")
    return made


def assert_replays_exactly(tmp_path, tapes, caplog, method, task, *settings):
    sizes = {"env": quick_options(task) | {"horizon": 4}, "frames": 24 * (ITERATIONS + 2)}
    train_small(method, task, sizes, *settings, out=tmp_path / "graphs")
    assert "without a CUDA graph" not in caplog.text and "uncompiled" not in caplog.text
    assert sum(tape.replays >= ITERATIONS for tape in tapes) >= 2
    count = len(tapes)
    train_small(method, task, sizes, *settings, {"train.compile": False}, out=tmp_path / "plain")
    assert len(tapes) == count
    assert_same_run(tmp_path / "graphs", tmp_path / "plain")


@pytest.mark.parametrize(
    ("method", "learner"),
    [
        pair if pair in PAIRS[::3] else pytest.param(*pair, marks=pytest.mark.slow)
        for pair in ALL_PAIRS
    ],
)
@pytest.mark.thorough
def test_replayed_collections_and_updates_equal_plain_ones(
    tmp_path, tapes, caplog, method, learner
):
    window = {"train.window": 4} if len(method + learner) % 2 else {}
    with Watched() if method in FIELD else nullcontext():
        settings = {"learner": learner} | window
        assert_replays_exactly(tmp_path, tapes, caplog, method, "beacon", settings)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("traffic-junction/hard", {"train.window": 3}),  # its curriculum moves
        ("predator-prey/medium", {}),
        ("combat/3m", {"learner": "qmix", "train.window": 3}),
        ("combat/zerg_5_vs_5", {"env.epo": 0.5}),
        ("foraging/8x8-2p-2f", {"train.window": 3}),
        ("blocker", {"preset": "paper"}),
        ("blocker", {"preset": "general"}),
        ("spread", {"channel": {"loss": 0.2, "burst": 2, "delay": 1, "bits": 4, "budget": 2}}),
        ("sensor", {"liars": {"count": 1, "kind": "random"}, "defence.reliability": True}),
    ],
)
@pytest.mark.thorough
def test_tasks_and_links_are_replayed_too(tmp_path, tapes, caplog, task, settings):
    quick = {"defence.warmup": 1} if "liars" in settings else {}
    assert_replays_exactly(tmp_path, tapes, caplog, "immac", task, settings, quick)


def test_a_run_of_graphs_resumes_exactly(tmp_path, tapes):
    settings = {"frames": 400, "train.window": 5}
    train_small("immac", "beacon", settings, out=tmp_path / "whole")
    with pytest.raises(Interrupted):
        train_small("immac", "beacon", settings, out=tmp_path / "broken", seconds=0)
    api.resume(tmp_path / "broken", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's values"),
        (lambda x: x[x > 0].sum(), "reads a tensor's values"),
        (lambda x: x * x.tolist()[0], "reads a tensor's values"),
    ],
)
def test_what_cannot_be_recorded_runs_plainly_and_is_named(tapes, caplog, function, fault):
    captured = Captured("Trying", function)
    for x in torch.randn(5, 3):
        assert captured(x, None).equal(function(x))
    assert f"Trying runs without a CUDA graph, which is slower: it {fault}" in caplog.text


@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_a_graph_with_one_wrong_value_is_dropped_and_leaves_no_trace(
    tapes, monkeypatch, caplog, error
):
    total = torch.zeros(1000)

    def record(call, device, generators):
        def replay():
            result = call()
            total[0] += error
            return result

        return replay

    monkeypatch.setattr(capture, "record", record)
    captured = Captured("Adding", lambda x: total.add_(x).mean())
    assert [captured(torch.ones(()), None) for _ in range(4)] == [1, 2, 3, 4]
    assert total.eq(4).all() and "gave another result" in caplog.text


def test_a_part_that_follows_a_python_number_is_not_frozen(tmp_path, tapes, caplog):
    (tmp_path / "warm.py").write_text(f"from {__name__} import warming as parts")
    for name, compiles in [("graphs", None), ("plain", False)]:
        settings = {"frames": 400, "train.compile": compiles}
        train_small("commnet", "beacon", settings, out=tmp_path / name, recipe=tmp_path / "warm.py")
    assert_same_run(tmp_path / "graphs", tmp_path / "plain")
    assert "Warming runs uncompiled" in caplog.text


class Warming(Part):
    def __init__(self):
        super().__init__([keys.HIDDEN], [keys.MESSAGE])

    def set_progress(self, progress):
        Warming.gain = 1 if progress < 0.5 else 2

    def compute(self, hidden):
        return hidden * getattr(Warming, "gain", 1)


def warming(config, env):
    from dataclasses import replace

    from commrl.recipes import commnet

    return replace(commnet.parts(config, env), speaker=Warming())


@pytest.mark.parametrize("task", ["beacon", "blocker", "traffic-junction/easy", "combat/3m"])
def test_starts_drawn_ahead_replace_only_the_idle_environments(task):
    env, twin = (envs.make(task, 4, 1, **quick_options(task)) for _ in range(2))
    env.rollout(2)
    starts, mask = list(env.draw_starts(3)), torch.tensor([True, False, True, False])
    assert len(starts) == 3 and not starts[2]["step"].any()
    twin.load_state_dict(env.state_dict())
    action = env.rand_action()[keys.ACTION]
    assert env.move(action, mask, starts[2]).equal(twin.move(action) * mask.view(-1, 1, 1))
    for name, value in env.world.items():
        assert value[mask].equal(twin.world[name][mask]), name
        assert value[~mask].equal(starts[2][name][~mask]), name


@pytest.mark.parametrize("window", [None, 3])
def test_a_gpus_replay_samples_what_a_cpus_does(monkeypatch, window):
    _, env, policy = build("commnet", "beacon", {"learner": "qmix"})
    env.window = window
    buffer = EpisodeBuffer(env, 16, 5)
    for max_steps in (2, 4):
        buffer.extend(EpisodeCollector(env, policy, max_steps).rollout())
    samples = []
    for hosts in ({"cpu"}, set()):
        monkeypatch.setattr(devices, "HOSTS", hosts)
        torch.manual_seed(1)
        samples.append(buffer.sample())
    assert samples[1].shape == (5, env.rows_kept())
    assert (padded(samples[0], env.rows_kept()) == samples[1]).all()


def test_a_graph_that_diverges_stops_the_run_and_keeps_its_checkpoint(tmp_path, tapes, monkeypatch):
    def set_progress(updater, progress):
        if progress > 0.5:
            updater._learned[0].data.fill_(torch.nan)

    monkeypatch.setattr(Updater, "set_progress", set_progress)
    with pytest.raises(errors.DivergedError, match="loss_td is nan"):
        train_small("commnet", "beacon", {"learner": "qmix", "frames": 800}, out=tmp_path)
    assert any(tape.replays > 2 for tape in tapes)
    assert all(x.isfinite().all() for x in RunFolder(tmp_path).read_checkpoint()["policy"].values())
