"""The tasks against recordings and statistics of the original code."""

import gzip
import json
import math

import pytest
import torch

from commrl import envs
from commrl.core import keys
from commrl.envs.tasks import roads, traffic_junction

SIZES = ("easy", "medium", "hard")
TRACES = [
    "spread",
    "blocker",
    "pp-easy-mixed-preyagent",
    "pp-easy-mixed-vision2",
    *(f"pp-{size}-{mode}" for size in SIZES for mode in ("mixed", "competitive", "cooperative")),
    *(f"tj-{size}{vision}" for size in SIZES for vision in ("", "-vision1")),
]


def load(reference, name):
    return json.loads(gzip.decompress((reference / "traces" / f"{name}.json.gz").read_bytes()))


def make(record, num_envs=1, **options):
    name = record["task"].replace("_", "-")
    if "difficulty" in record:
        name += "/" + record["difficulty"]
    for option in ("mode", "vision", "prey_is_agent", "add_rate"):
        if option in record:
            options[option] = record[option]
    return envs.make(name, num_envs, **options)


def cells(positions, width):
    return torch.tensor([[row * width + col for row, col in positions]])


def spawn_noise(spawns, size, slots):
    entries = len(roads.MAPS[size].entries)
    noise = {
        "arrives": torch.zeros(1, entries, dtype=torch.bool),
        "route": torch.zeros(1, entries, dtype=torch.long),
        "priority": torch.full((1, slots), 0.99),
    }
    for order, spawn in enumerate(spawns):
        noise["arrives"][0, spawn["entry"]] = True
        noise["route"][0, spawn["entry"]] = spawn["route"]
        noise["priority"][0, spawn["slot"]] = order / 100
    return noise


def assert_matches(env, td, recorded, width):
    observation = torch.zeros(env.n_agents, env.obs_size)
    for agent, pairs in enumerate(recorded["obs"]):
        for index, value in pairs:
            observation[agent, index] = value
    torch.testing.assert_close(td[keys.OBSERVATION][0], observation, atol=1e-5, rtol=0)
    world = env.world
    assert torch.equal(world["cell"], cells(recorded["pos"], width))
    ours = {
        "reward": lambda: td[keys.REWARD],
        "team_reward": lambda: td[keys.REWARD].mean(),
        "alive": lambda: td[keys.ALIVE],
        "terminated": lambda: td[keys.TERMINATED],
        "truncated": lambda: td[keys.TRUNCATED],
        "state": lambda: td[keys.STATE],
        "completed": lambda: td[keys.AGENT_TERMINATED],
        "failed": lambda: ~td[keys.SUCCESS],
        "reached": lambda: world["cell"] == world["prey"],
        "age": lambda: world["age"],
        "gap": lambda: world["gap"],
        "finished": lambda: world["finished"],
    }
    for field in recorded.keys() - {"obs", "pos", "prey", "actions", "spawns"}:
        expected = torch.tensor(recorded[field]).float().flatten()
        torch.testing.assert_close(
            ours[field]().float().flatten(), expected, atol=1e-5, rtol=0, msg=field
        )


def test_every_recording_is_replayed(reference):
    names = {path.name.removesuffix(".json.gz") for path in (reference / "traces").iterdir()}
    assert names == set(TRACES)


@pytest.mark.parametrize("name", TRACES)
def test_recording_replays_exactly(reference, name):
    trace = load(reference, name)
    config = trace["config"] | {"task": trace["task"]}
    env = make(config, **({"fresh": False} if name == "blocker" else {}))
    width = config["size"] if "size" in config else config["shape"][1]
    assert (env.obs_size, env.horizon) == (config["obs_size"], config["max_steps"])
    for episode in trace["episodes"]:
        td, start = env.reset(), episode["start"]
        if trace["task"] in ("blocker", "predator_prey") and not episode.get("continues"):
            env.world["cell"] = env.world["home"] = cells(start["pos"], width)
            if "prey" in start:
                env.world["prey"] = cells([start["prey"]], width)
            else:
                env.world["gap"] = torch.tensor([start["gap"]])
            td = env.outputs()
        assert_matches(env, td, start, width)
        for step in episode["steps"]:
            if "spawns" in step:
                noise = spawn_noise(step["spawns"], config["difficulty"], env.n_agents)
                env.task.draw = lambda count, generator, noise=noise: noise
            td = env.step(td.set(keys.ACTION, torch.tensor([step["actions"]])))["next"]
            assert_matches(env, td, step, width)
            if "spawns" in step:
                born = td[keys.IS_INIT].flatten().nonzero().flatten().tolist()
                assert born == sorted(spawn["slot"] for spawn in step["spawns"])
        if episode["success"] is not None:
            assert td[keys.SUCCESS].item() == episode["success"]


@pytest.mark.parametrize("size", SIZES)
def test_roads_and_curriculum_match(reference, size):
    trace = load(reference, f"tj-{size}")
    assert [[list(cell) for cell in r] for r in roads.MAPS[size].routes()] == trace["routes"]
    assert roads.MAPS[size].cell_ids() == trace["cell_ids"]
    rates = traffic_junction.curriculum(*traffic_junction.ADD_RATES[size])
    changes = [[e, rate] for e, rate in enumerate(rates) if e == 0 or rate != rates[e - 1]]
    assert changes == trace["curriculum"]


@pytest.mark.parametrize("row", range(18))
def test_random_play_matches(reference, row):
    results = json.loads((reference / "grid-stats.json").read_text())["results"]
    assert len(results) == 18
    expected, episodes = results[row], 3000
    env = make(expected, episodes, seed=row, compact=True)
    td, running = env.reset(), torch.ones(episodes, dtype=torch.bool)
    totals = {"return": torch.zeros(episodes), "length": torch.zeros(episodes)}
    while running.any():
        td = env.step(env.rand_action(td).set("_step", running))["next"]
        totals["return"] += td[keys.REWARD].mean((1, 2))
        totals["length"] += running
        running = ~td[keys.DONE][:, 0]
    for name, values in (totals | {"success": td[keys.SUCCESS].float()}).items():
        error = math.hypot(expected[name]["se"], values.std() / episodes**0.5)
        slack = 5 / expected["episodes"] if expected[name]["se"] == 0 else 0
        assert abs(values.mean() - expected[name]["mean"]) <= 4 * error + slack, name
