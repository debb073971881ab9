"""Exported agents against the policy that they came from."""

import json
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import own_tasks
import pytest
import torch
from support import METHODS, train_small

from commrl import envs
from commrl.components.links import DENIED
from commrl.core import choices, keys
from commrl.core.errors import InputError
from commrl.pipelines.export import runtime
from commrl.pipelines.export.booleans import SelectAsLogic
from commrl.pipelines.export.draws import Draws
from commrl.pipelines.policy.graph import run
from commrl.recipes import api, outputs

pytest.importorskip("onnxscript")

HAS_C = bool(shutil.which("cc") and find_spec("emx_onnx_cgen"))
CARS = ("traffic-junction/easy", {"env.add_rate": 0.5, "env.slots": 3})
DEFENDED = {"defence.reliability": True, "defence.alike": True, "defence.rate": 0.2}
CASES = [(method, *CARS) for method in METHODS if method != "curious-gin"]
CASES += [
    ("gin", "beacon", DEFENDED | {"defence.warmup": 0, "channel.bits": 4, "message.rounds": 1}),
    ("immac", "beacon", {"channel.budget": 1, "defence.average": "median", "defence.clip": 0.8}),
    ("commnet", "beacon", {"defence.outliers": True}),
    ("ic3net", "beacon", {"preset": "paper", "model.shared": False, "env.agents": 2}),
    (
        "tarmac",
        "beacon",
        {"channel.codebook": 8, "message.rounds": 2, "model.agent_id": True, "env.agents": 2},
    ),
    ("maic", "beacon", {"channel.bits": 8, "own.prune": 0.5, "env.agents": 3}),
    ("tarmac", "beacon", {"channel.bytes": 2}),
    ("commnet", "vmas/simple_tag", {"env.horizon": 4, "model.agent_id": False}),
    ("commnet", "own_tasks:Locks", {"model.agent_id": False, "env.horizon": 2}),
    ("commnet", "own_tasks:Spot", {"model.agent_id": False, "env.horizon": 2}),
    ("immac", "beacon", {"preset": "general", "model.agent_id": False}),
]


def exported(folder, method, task, settings, c=False):
    train_small(method, task, settings, {"frames": 300}, out=folder / "run")
    return outputs.export(folder / "run", out=folder / "export", task=task, c=c)


class Given:
    """Stands in for an agent's generator, so that it draws what the policy drew."""

    def __init__(self, uniform):
        self.uniform = uniform

    def random(self, dtype, out):
        out[:] = self.uniform

    def exponential(self, size):
        return np.ones(size)


def team_step(policy, now, state, uniform):
    """The whole team's step, with each agent's draws taken from its row of `uniform`."""
    values = policy._step([], now, state)
    with Draws(uniform) as draws:
        for node in policy.graph.nodes:
            outside = {DENIED, keys.ACTION} & set(node.module.out_keys)
            used = draws.used
            run([node], values)
            draws.used = used if outside else draws.used
    return values


def to(receiver, said):
    return {i: x.get(receiver) if isinstance(x, dict) else x for i, x in said.items()}


def bits_in(said):
    each = (b"".join(x.values()) if isinstance(x, dict) else x for x in said.values() if x)
    return 8 * sum(map(len, each))


@pytest.mark.skipif(not HAS_C, reason="needs a C compiler and the extra `c`")
@pytest.mark.parametrize(
    "case",
    [x if x[0] in ("tmc", "magic") else pytest.param(x, marks=pytest.mark.slow) for x in CASES],
    ids=str,
)
@pytest.mark.thorough
def test_the_c_agent_matches_the_test_vectors(tmp_path, case):
    assert exported(tmp_path, *case, c=True)["c"]["agent_bytes"] > 0  # or `check.c` has failed


@pytest.mark.parametrize(("method", "task", "settings"), CASES, ids=str)
@torch.no_grad()
@pytest.mark.thorough
def test_exported_agents_act_as_the_team_does_and_send_its_bits(tmp_path, method, task, settings):
    with torch.enable_grad():
        manifest = exported(tmp_path, method, task, settings)
    policy, config = api.load(tmp_path / "run", task=task)
    env, count = envs.make(task, 1, 5, **manifest["task_options"]), manifest["agents"]
    agent_class = runpy.run_path(str(tmp_path / "export" / "agent.py"))["Agent"]
    agents = [agent_class(tmp_path / "export", index) for index in range(count)]
    state, reported, passed = {}, 0, 0
    now = env.reset()
    for _ in range(2 * env.horizon):
        uniform = torch.rand(1, count, manifest["draws"] + 64)
        values = team_step(policy, now, state, uniform)
        state = {key: values[key] for key in policy.graph.carried.values()}
        alive, inbox, bids = now[keys.ALIVE].flatten().numpy(), {}, 0
        living = {index: agents[index] for index in alive.nonzero()[0]}
        for index, agent in living.items():
            if now[keys.IS_INIT][0, index]:
                agent.reset()
            agent.generator = Given(uniform[0, index, : manifest["draws"]].numpy())
            inbox[index] = agent.send(
                now[keys.OBSERVATION][0, index], alive, now[keys.ACTION_MASK][0, index]
            )
        if config.channel.budget:
            asked = [index for index in living if inbox[index]]
            granted = [index for index in asked if not values[DENIED][0, index]]
            assert all(agents[g].bid >= agents[a].bid for g in granted for a in asked)
            inbox, bids = {index: inbox[index] for index in granted}, len(asked)
        for _ in range(agents[0].rounds - 1):
            passed += bits_in(inbox)
            inbox = {index: agent.reply(to(index, inbox)) for index, agent in living.items()}
        passed += bits_in(inbox) + 32 * bids
        reported += int(values.get(keys.BITS, torch.zeros(1)).sum())
        for index, agent in living.items():
            denied = DENIED in values and bool(values[DENIED][0, index])
            action, head = agent.act(to(index, inbox), denied), values[policy.head][0, index]
            if env.task.continuous:
                expected = torch.stack([head.clamp(-1, 1), values[keys.ACTION_SCALE][0, index]])
                np.testing.assert_allclose([action, agent.scale], expected, atol=1e-5)
            else:
                scores = choices.split(head, env.task.action_parts)
                greedy = torch.eye(scores.shape[-1])[scores.argmax(-1)]
                expected = greedy if config.value_based else scores.softmax(-1)
                np.testing.assert_allclose(agent.probabilities, expected, atol=1e-5)
                assert np.array_equal(action, scores.argmax(-1))
            np.testing.assert_allclose(
                agent.memory.sum(), sum(s[0, index].sum() for s in state.values()), atol=1e-3
            )
        now = env.step(env.rand_action(now))["next"]
        now = env.reset() if now[keys.DONE] else now
    assert passed == reported
    assert (passed > 0) == (method != "silent")


@pytest.mark.thorough
def test_the_example_the_torch_models_and_a_damaged_packet(tmp_path, root):
    manifest = exported(tmp_path, "commnet", "beacon", {"channel.bits": 2, "learner": "mappo"})
    command = [sys.executable, root / "examples" / "deployed_team.py", tmp_path / "export", "3"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Traceback" not in ran.stderr
    assert json.loads(ran.stdout)["payload_bits_per_step"] == 4 * 12 * 2

    agent, observation = runtime.Agent(tmp_path / "export"), np.ones(17)
    payload = agent.send(observation)
    inputs = [torch.tensor(agent.tensors[name]) for name in manifest["stages"][0]["inputs"]]
    packet = torch.export.load(tmp_path / "export" / "send.pt2").module()(*inputs)[0]
    assert runtime.pack(packet.numpy(), manifest["message"]) == payload

    results = []
    for inbox in ({}, {1: payload[:-1], 2: None}, {1: payload}):
        agent.reset(), agent.send(observation), agent.act(inbox)
        results.append(agent.probabilities.tolist())
    assert results[0] == results[1] != results[2]
    with pytest.raises(RuntimeError, match="a step is send"):
        agent.act({})
    with pytest.raises(ValueError, match="finite"):
        agent.send(observation * np.nan)
    with pytest.raises(ValueError, match="true or false for each of 4"):
        agent.send(observation, alive=[0, 1, 2, 3])
    with pytest.raises(ValueError, match="senders' indices"):
        agent.send(observation), agent.act({"1": payload})
    with pytest.raises(InputError, match="already in use"):
        outputs.export(tmp_path / "run", out=tmp_path / "export")
    assert not any(str(root).encode() in p.read_bytes() for p in (tmp_path / "export").iterdir())


def test_only_an_actions_bounded_values_are_clipped(tmp_path):
    exported(tmp_path, "silent", "own_tasks:Throttle", {"model.agent_id": False, "env.horizon": 1})
    agent, actions = runtime.Agent(tmp_path / "export", seed=0), []
    agent.manifest["greedy"] = False
    for _ in range(200):
        agent.send([0, 0])
        actions.append(agent.act({}))
    bounded, unbounded = np.abs(actions).max(0)
    assert bounded == 1 and unbounded > 1.2


def test_an_agent_reads_and_gives_its_simulators_own_forms(tmp_path, monkeypatch):
    exported(tmp_path, "silent", "own_tasks:Rovers", {"model.agent_id": False, "env.horizon": 1})
    games, reset = [], own_tasks.Rovers.reset
    monkeypatch.setattr(
        own_tasks.Rovers, "reset", lambda game, seed: games.append(game) or reset(game, seed)
    )
    env = envs.make("own_tasks:Rovers", horizon=1)
    team = {name: runtime.Agent(tmp_path / "export", i) for i, name in enumerate(["left", "right"])}
    for _ in range(12):
        now, game, chosen = env.reset(), games[-1], {}
        for slot, (name, agent) in enumerate(team.items()):
            flat = agent.spaces.observation(game.seen(name))
            assert np.array_equal(flat, now[keys.OBSERVATION][0, slot])
            agent.send(flat), agent.act({})
            chosen[name] = np.float32(torch.rand(2) * 2 - 1)
        after = env.step(now.set(keys.ACTION, torch.tensor(np.array([[*chosen.values()]]))))["next"]
        for name, agent in team.items():
            np.testing.assert_allclose(agent.spaces.action(chosen[name]), game.given[name], 1e-6)
        assert after[keys.SUCCESS].item() == (game.target[1] > 0)
    with pytest.raises(ValueError, match="not in its space"):
        agent.spaces.observation({"place": [0, 0], "gears": (2, [0, 0])})


def test_an_agent_turns_telemetry_off_before_onnxruntime_loads(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    (tmp_path / "onnxruntime.py").write_text(
        "import os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert subprocess.check_output([sys.executable, runtime.__file__], text=True) == "1\n"


@pytest.mark.parametrize("bits", [1, 3, 8, 13])
def test_packing_is_tight_and_loses_nothing(bits):
    message = {
        "values": 7,
        "bits_per_value": bits,
        "bytes": -(-7 * bits // 8),
        "coding": "quantiser",
    }
    packets = np.random.default_rng(bits).integers(2**bits, size=(3, 7), dtype=np.int32)
    payloads = b"".join(runtime.pack(packet, message) for packet in packets)
    assert len(payloads) == 3 * message["bytes"]
    assert np.array_equal(runtime.unpack(payloads, message), packets)


def test_a_choice_between_booleans_is_exported_as_logic():
    chosen, first, second = torch.rand(3, 50) < 0.5

    def choices_made():
        both = [torch.where(chosen, first, second), first.where(chosen, False)]
        return torch.stack([*both, first.masked_fill(chosen, True)])

    expected = choices_made()
    with SelectAsLogic():
        assert torch.equal(choices_made(), expected)
