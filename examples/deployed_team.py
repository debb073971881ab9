"""Play an exported team, with each agent in a process that has only NumPy and onnxruntime.

    commrl export runs/my-run --out export
    python examples/deployed_team.py export [EPISODES]

This process stands for the world and the radio. It passes the agents' packed bytes between them.
"""

import json
import multiprocessing
import runpy
import sys
from pathlib import Path

import numpy as np


def robot(folder, index, line):
    agent = runpy.run_path(str(folder / "agent.py"))["Agent"](folder, index, seed=index)
    while (step := line.recv()) is not None:
        observation, alive, legal, born = step
        if born:
            agent.reset()
        payload = agent.send(observation, alive, legal)
        heard = {}, False
        for exchange in range(agent.rounds):
            if exchange:
                payload = agent.reply(*heard)
            line.send((payload, agent.bid if agent.manifest["message"]["budget"] else 0))
            heard = line.recv()
        line.send(agent.act(*heard))
    assert "torch" not in sys.modules


def exchange(lines, budget):
    """Carry one round, within any budget of senders. Return the bytes sent."""
    asked = {index: said for index, line in lines.items() if (said := line.recv())[0]}
    granted = sorted(asked, key=lambda index: -asked[index][1])[:budget]
    sent = {index: asked[index][0] for index in granted}  # a broadcast, or {receiver: payload}
    for index, line in lines.items():
        inbox = {i: x.get(index) if isinstance(x, dict) else x for i, x in sent.items()}
        line.send((inbox, index in asked and index not in sent))
    return sum(sum(map(len, x.values())) if isinstance(x, dict) else len(x) for x in sent.values())


def main(folder, episodes=100):
    import torch

    from commrl import envs

    manifest = json.loads((folder / "manifest.json").read_bytes())
    env = envs.make(manifest["task"], num_envs=1, seed=1, **manifest["task_options"])
    context, lines = multiprocessing.get_context("spawn"), []
    for index in range(manifest["agents"]):
        near, far = context.Pipe()
        context.Process(target=robot, args=(folder, index, far), daemon=True).start()
        far.close()
        lines.append(near)

    idle = env.full_action_spec.zero()["agents", "action"][0, 0].numpy()
    earned, steps, sent = 0.0, 0, 0
    for _ in range(episodes):
        now = env.reset()
        while not now["done"]:
            seen = {name: value[0].numpy() for name, value in now["agents"].items()}
            alive = seen["alive"][:, 0]
            living = {index: line for index, line in enumerate(lines) if alive[index]}
            for i, line in living.items():
                line.send(
                    (seen["observation"][i], alive, seen["action_mask"][i], seen["is_init"][i])
                )
            for _ in manifest["stages"][1:]:
                sent += exchange(living, manifest["message"]["budget"])
            actions = [line.recv() if alive[index] else idle for index, line in enumerate(lines)]
            now = env.step(now.set(("agents", "action"), torch.tensor(np.array([actions]))))["next"]
            earned, steps = earned + now["agents", "reward"].mean().item(), steps + 1
    for line in lines:
        line.send(None)
    for process in multiprocessing.active_children():
        process.join()
    print(json.dumps({"return": earned / episodes, "payload_bits_per_step": 8 * sent / steps}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
