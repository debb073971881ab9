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


def robot(folder, index, pipe):
    """Run one agent. `pipe` brings its observations and the others' messages."""
    agent = runpy.run_path(str(folder / "agent.py"))["Agent"](folder, index, seed=index)
    while (step := pipe.recv()) is not None:
        observation, alive, legal, born = step
        if born:
            agent.reset()
        payload = agent.send(observation, alive, legal)
        heard = {}, False
        for exchange in range(agent.rounds):
            if exchange:
                payload = agent.reply(*heard)
            pipe.send((payload, agent.bid if agent.manifest["message"]["budget"] else 0))
            heard = pipe.recv()
        pipe.send(agent.act(*heard))
    assert "torch" not in sys.modules


def exchange(pipes, budget):
    """Carry one round, within any budget of senders. Return the bytes sent."""
    requests = {index: reply for index, pipe in pipes.items() if (reply := pipe.recv())[0]}
    granted = sorted(requests, key=lambda index: -requests[index][1])[:budget]
    sent = {index: requests[index][0] for index in granted}  # a broadcast, or {receiver: payload}
    for index, pipe in pipes.items():
        inbox = {i: x.get(index) if isinstance(x, dict) else x for i, x in sent.items()}
        pipe.send((inbox, index in requests and index not in sent))
    return sum(sum(map(len, x.values())) if isinstance(x, dict) else len(x) for x in sent.values())


def main(folder, episodes=100):
    import torch

    from commrl import envs

    manifest = json.loads((folder / "manifest.json").read_bytes())
    env = envs.make(manifest["task"], num_envs=1, seed=1, **manifest["task_options"])
    context, pipes = multiprocessing.get_context("spawn"), []
    for index in range(manifest["agents"]):
        parent_end, child_end = context.Pipe()
        context.Process(target=robot, args=(folder, index, child_end), daemon=True).start()
        child_end.close()
        pipes.append(parent_end)

    idle = env.full_action_spec.zero()["agents", "action"][0, 0].numpy()
    total_return, steps, sent = 0.0, 0, 0
    for _ in range(episodes):
        now = env.reset()
        while not now["done"]:
            seen = {name: value[0].numpy() for name, value in now["agents"].items()}
            alive = seen["alive"][:, 0]
            living = {index: pipe for index, pipe in enumerate(pipes) if alive[index]}
            for i, pipe in living.items():
                pipe.send(
                    (seen["observation"][i], alive, seen["action_mask"][i], seen["is_init"][i])
                )
            for _ in manifest["stages"][1:]:
                sent += exchange(living, manifest["message"]["budget"])
            actions = [pipe.recv() if alive[index] else idle for index, pipe in enumerate(pipes)]
            now = env.step(now.set(("agents", "action"), torch.tensor(np.array([actions]))))["next"]
            total_return, steps = total_return + now["agents", "reward"].mean().item(), steps + 1
    for pipe in pipes:
        pipe.send(None)
    for process in multiprocessing.active_children():
        process.join()
    print(
        json.dumps({"return": total_return / episodes, "payload_bits_per_step": 8 * sent / steps})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
