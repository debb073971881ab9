"""C agents in processes of their own, whose packets cross loopback by UDP and may be lost or late.

commrl export RUN --c --out export
python examples/udp_fleet.py export [EPISODES [LOSS [DELAY]]]

It suits teams that broadcast once a step and have discrete actions.
"""

import ctypes
import json
import multiprocessing
import random
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

HEADER = struct.Struct("<HI")  # the sender, and the tick at which its packet is due
BRIDGE = """
#include "agent.h"
commrl_agent agent;
int chosen(void) { return (int)agent.choice[0]; }
"""


def library(folder, scratch):
    """Compile a model's C agent, with one instance of it."""
    (bridge := Path(scratch, "bridge.c")).write_text(BRIDGE)
    sources = [path for path in folder.glob("*.c") if path.name != "check.c"]
    built = Path(scratch, f"{folder.parent.name}.so")
    flags = ["-O2", "-shared", "-fPIC", "-I", folder, "-lm", "-o", built]
    subprocess.run(["cc", bridge, *sources, *flags], check=True)
    return built


def robot(built, manifest, index, sockets, pipe, loss, delay):
    """Run one C agent. `pipe` brings its observations, and UDP carries its messages."""
    code, rng = ctypes.CDLL(str(built)), random.Random(index)
    agent, size = ctypes.byref(ctypes.c_char.in_dll(code, "agent")), manifest["message"]["bytes"]
    code.commrl_init(agent, index, 0)
    own, waiting = sockets[index], {}
    own.setblocking(False)
    while (step := pipe.recv()) is not None:
        tick, observation, alive, legal, born = step
        if born:
            code.commrl_reset(agent)
        outbox = ctypes.create_string_buffer(1 + size)  # `present`, and then the bytes
        code.commrl_send(
            agent, observation.tobytes(), alive.tobytes(), legal.tobytes(), None, outbox
        )
        if outbox.raw[0]:
            packet = HEADER.pack(index, tick + delay) + outbox.raw[1:]
            for other, peer in enumerate(sockets):
                if other != index and rng.random() >= loss:
                    own.sendto(packet, peer.getsockname())
        # Wait until every living agent has sent.
        pipe.send(None)
        pipe.recv()
        try:
            while packet := own.recv(65536):
                waiting[HEADER.unpack_from(packet)] = packet[HEADER.size :]
        except BlockingIOError:
            due = [waiting.pop((sender, tick), None) for sender in range(len(sockets))]
        inbox = b"".join(b"\1" + payload if payload else bytes(1 + size) for payload in due)
        code.commrl_act(agent, inbox, False)
        pipe.send(code.chosen())


def play(env, pipes, episodes, delay):
    """Step the task with the agents' actions, and return the mean return."""
    import torch

    total_return, tick = 0.0, 0
    for _ in range(episodes):
        now, tick = env.reset(), tick + delay  # so that no packet reaches the next episode
        while not now["done"]:
            seen, tick = {name: value[0].numpy() for name, value in now["agents"].items()}, tick + 1
            living = [index for index in range(len(pipes)) if seen["alive"][index]]
            for i in living:
                own = seen["observation"][i], seen["alive"], seen["action_mask"][i]
                pipes[i].send((tick, *own, seen["is_init"][i]))
            for i in living:
                pipes[i].recv()
            for i in living:
                pipes[i].send(None)
            actions = [pipes[i].recv() if i in living else 0 for i in range(len(pipes))]
            now = env.step(now.set(("agents", "action"), torch.tensor([actions])))["next"]
            total_return += now["agents", "reward"].mean().item()
    return total_return / episodes


def main(folder, episodes=200, loss=0.0, delay=0):
    from commrl import envs

    manifest = json.loads((folder / "manifest.json").read_bytes())
    env = envs.make(manifest["task"], num_envs=1, seed=1, **manifest["task_options"])
    sockets = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(manifest["agents"])]
    for peer in sockets:
        peer.bind(("127.0.0.1", 0))
    context, pipes = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as scratch:
        built = {model: library(folder / model / "c", scratch) for model in set(manifest["models"])}
        for index, model in enumerate(manifest["models"]):
            parent_end, child_end = context.Pipe()
            given = built[model], manifest, index, sockets, child_end, float(loss), int(delay)
            context.Process(target=robot, args=given, daemon=True).start()
            child_end.close()
            pipes.append(parent_end)
        print(json.dumps({"return": play(env, pipes, int(episodes), int(delay))}))
    for pipe in pipes:
        pipe.send(None)
    for process in multiprocessing.active_children():
        process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
