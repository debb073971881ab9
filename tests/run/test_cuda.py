"""What holds on a CPU holds on a GPU."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from support import (
    PAIRS,
    SMALL,
    assert_same_run,
    collected,
    flags,
    loss_for,
    quick_options,
    terms_and_gradients,
    train_small,
)

from commrl import envs
from commrl.core import errors, keys
from commrl.pipelines.run import RunFolder
from commrl.pipelines.stopping import Interrupted
from commrl.recipes import api, attack, outputs
from commrl.recipes.analyse import analyse
from commrl.recipes.sweep import sweep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPU = {"device": "cuda"}
LIAR = {"liars.count": 1}
RESUMED = [
    ("immac", "blocker", {"learner": "qmix", "frames": 1500}),
    ("immac", "predator-prey/medium", {"learner": "vdn", "gate.kind": "learned", "frames": 1500}),
    ("gin", "traffic-junction/medium", {"frames": 1500}),
    ("immac-tarmac", "combat/3m", {"learner": "mappo", "env.compile": False, "frames": 900}),
    ("tarmac", "vmas/navigation", {"env.horizon": 10}),
    ("commnet", "vmas/simple_adversary", {"env.horizon": 10}),
    ("commnet", "beacon", {"channel": {"bits": 2, "budget": 2, "loss": 0.2, "burst": 2}}),
    ("commnet", "beacon", {"channel": {"codebook": 3, "noise": 0.1, "delay": 1, "graph": "ring"}}),
    ("immac", "blocker", {"channel.range": 2, "gate.bits": 500, "frames": 1500}),
    ("gin", "beacon", LIAR | {"defence": {"reliability": True, "alike": True, "warmup": 1}}),
    ("immac", "beacon", LIAR | {"liars.kind": "inflating", "defence.clip": 0.9}),
    ("commnet", "beacon", LIAR | {"liars.kind": "replaying", "defence.average": "median"}),
    ("gin", "beacon", LIAR | {"liars.kind": "gradient", "model.shared": False}),
]


def train(out, method, task, *settings, **options):
    return train_small(method, task, {"frames": 400}, *settings, out=out, **options)


@pytest.mark.parametrize("name", envs.TASKS)
def test_the_rules_give_the_same_step_on_both_devices(name):
    options = {"compile": name == "combat/MMM2"} if name.startswith("combat/") else {}
    cpu, gpu = envs.make(name, 16, **quick_options(name)), envs.make(name, 16, **GPU, **options)
    cpu.rollout(3)
    action = cpu.rand_action()[keys.ACTION]
    noise = cpu.task.draw(16, torch.Generator().manual_seed(0))
    world, moved = ({k: v.to(gpu.device) for k, v in x.items()} for x in (cpu.world, noise))
    results = (
        cpu.task.step(cpu.world, action, noise),
        gpu.task.step(world, action.to(gpu.device), moved),
    )
    torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)
    assert gpu.task.runtime_info().get("compiled", False) == options.get("compile", False)


@pytest.mark.parametrize(("method", "learner"), PAIRS)
def test_losses_and_gradients_are_the_same_on_both_devices(method, learner):
    config, env, policy, episodes = collected(
        method, "traffic-junction/medium", {"learner": learner}
    )
    loss = loss_for(config, env, policy)
    moved = copy.deepcopy(loss).to("cuda")
    results = terms_and_gradients(loss, episodes), terms_and_gradients(moved, episodes.to("cuda"))
    torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("method", "task", "settings"), RESUMED, ids=str)
def test_a_gpu_run_resumes_exactly(tmp_path, method, task, settings):
    if task.startswith("vmas/"):
        pytest.importorskip("vmas")
    train(tmp_path / "whole", method, task, GPU, settings)
    with pytest.raises(Interrupted):
        train(tmp_path / "broken", method, task, GPU, settings, seconds=0)
    torch.manual_seed(99)
    api.resume(tmp_path / "broken", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(("method", "learner"), PAIRS)
def test_a_gpu_run_continues_on_a_cpu(tmp_path, method, learner):
    train(tmp_path, method, "traffic-junction/easy", GPU, {"learner": learner, "frames": 240})
    assert api.evaluate(tmp_path)["length"] == 20
    assert api.resume(tmp_path, frames=480, device="cpu", quiet=True)["frames"] == 480
    assert api.resume(tmp_path, frames=720, quiet=True, **GPU)["frames"] == 720


@pytest.mark.parametrize(("method", "learner"), [("immac", "qmix"), ("gin", "mappo")])
def test_beacon_is_solved_on_a_gpu(tmp_path, method, learner):
    settings = {"learner": learner, "seed": 7, "eval.points": 1}
    summary = api.train(method, "beacon", GPU, settings, out=tmp_path, quiet=True)
    assert summary["return"] >= 0.9
    assert api.evaluate(tmp_path, **GPU)["return"] == summary["return"]


def test_a_gpu_run_is_analysed_there(tmp_path):
    train(tmp_path, "commnet", "beacon", GPU)
    found = analyse(tmp_path, partner=tmp_path, episodes=16, **GPU)
    scored = api.evaluate(tmp_path, episodes=16, **GPU)["return"]
    assert found["intact"] == pytest.approx(scored)


def test_a_gpu_run_is_attacked_there_and_drawn_without_it(tmp_path):
    train(run := tmp_path / "run", "gin", "beacon", GPU)
    defended = {"defence": {"reliability": True, "warmup": 1}, "channel.bits": 4}
    report = attack.attack(run, defended, out=tmp_path / "attack", frames=300, quiet=True, **GPU)
    assert {"gradient", "learned", "learned-against-defence"} <= set(report["liars"])
    assert outputs.render(run, out=tmp_path / "episode.gif") == 8


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_sweep_gives_what_one_run_does(tmp_path, device):
    settings = "".join(f"{name} = {value}\n" for name, value in (SMALL | {"frames": 400}).items())
    study = f'methods = ["immac"]\ntasks = ["beacon"]\nseeds = [1, 2]\n[settings]\n{settings}'
    (tmp_path / "study.toml").write_text(study)
    assert sweep(tmp_path / "study.toml", out=tmp_path / "out", device=device, quiet=True) == {}
    alone = ["train", "immac", "beacon", *flags(SMALL), "--frames", "400", "--seed", "1"]
    alone += ["--device", device, "--out", str(tmp_path / "alone")]
    script = "from commrl.recipes.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", script, *alone], check=True)
    first = (
        tmp_path
        / "out"
        / json.loads((tmp_path / "out/study.json").read_text())["runs"][0]["folder"]
    )
    assert (first / "metrics.csv").read_text() == (tmp_path / "alone/metrics.csv").read_text()
    assert RunFolder(first).read_config()[0].device.startswith(device)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("method", "learner"), PAIRS)
def test_collections_and_updates_run_as_graphs(tmp_path, caplog, method, learner, window):
    errors.say_once.cache_clear()
    train(tmp_path, method, "beacon", GPU, {"learner": learner, "train.window": window})
    assert "which is slower" not in caplog.text


def test_compiled_rules_and_a_compiled_step_run_inside_graphs(tmp_path, caplog):
    errors.say_once.cache_clear()
    settings = {"learner": "qmix", "train.window": 8, "train.compile": True}
    train(tmp_path, "silent", "combat/3m", GPU, settings)
    assert "which is slower" not in caplog.text
