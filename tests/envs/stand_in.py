"""A stand-in for SMAC that enforces its protocol and has its traps. It is not a battle.

Two agents each see a number. The first must name it; the second dies after one step.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np


class StarCraft2Env:
    def __init__(
        self,
        map_name="3m",
        seed=None,
        continuing_episode=False,
        log=None,
        lose_every=0,
        real_process=False,
        fails_first=None,
        **options,
    ):
        self.continuing_episode, self.options = continuing_episode, options
        self.log, self.lose_every, self.real_process = log, lose_every, real_process
        self.random = np.random.default_rng(seed)
        self.force_restarts = self.episodes = self.divisor = self.total_steps = 0
        self.games, self.running, self.fails_first = [], False, fails_first

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 4, "obs_shape": 3, "state_shape": 2, "episode_limit": 3}

    def reset(self):
        if self.fails_first and not Path(self.fails_first).exists():
            Path(self.fails_first).touch()
            self.force_restarts += 1
            raise KeyError(0)
        if not self.episodes:
            assert not self.divisor, "reset again before an episode ended: a second game"
            self.divisor += 2
            self._note("launch")
            if self.real_process:
                self.games.append(
                    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
                )
                self._note(f"pid {self.games[-1].pid}")
        self.number, self.time, self.running = int(self.random.integers(2)), 0, True
        return self.get_obs(), self.get_state()

    def step(self, actions):
        assert self.running, "stepped outside an episode"
        for action, legal in zip(actions, self.get_avail_actions(), strict=True):
            assert type(action) is int and legal[action], "illegal action"
        self.total_steps += 1
        if self.lose_every and self.total_steps % self.lose_every == 0:
            self.force_restarts, self.running = self.force_restarts + 1, False
            return 0, True, {}
        self.time += 1
        won = self.time > 1 and actions[0] == 2 + self.number
        lost = self.time > 1 and actions[0] == 3 - self.number
        info = {"battle_won": won, "dead_allies": 1 + lost, "dead_enemies": int(won)}
        self.running = not (won or lost or self.time == 3)
        if not (self.running or won or lost) and self.continuing_episode:
            info["episode_limit"] = True
        self.episodes += not self.running
        return 2 * won / self.divisor, not self.running, info

    def get_obs(self):
        seen = np.array([1, self.number, self.time / 3], np.float32)
        return [seen, seen * (self.time == 0)]

    def get_state(self):
        return np.array([self.number, self.time / 3], np.float32)

    def get_avail_actions(self):
        return [[0, 1, 1, 1], [1, 0, 0, 0] if self.time else [0, 1, 0, 0]]

    def close(self):
        if self.divisor:
            self._note("close")
        for game in self.games:
            game.kill()
            game.wait()
        self.divisor = 0

    def _note(self, text):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{text} {os.getpid()}\n")


class StarCraftCapabilityEnvWrapper:
    """As SMACv2's: it forwards what it lacks, and its reset may return None."""

    def __init__(self, **options):
        self.env = StarCraft2Env(**options)

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self):
        self.env.reset()


class EPyMARLEnv:
    """No death and no SMAC: action 0 is an ordinary one, and a step gives five values."""

    def get_env_info(self):
        return {
            "n_agents": 1,
            "n_actions": 2,
            "obs_shape": [2],
            "state_shape": 1,
            "episode_limit": 2,
        }

    def reset(self, seed=None, options=None):
        self.seed, self.time = seed, 0
        return self.get_obs(), {}

    def step(self, actions):
        self.time += 1
        return self.get_obs(), [0.0], actions.tolist() == [1], self.time == 2, {}

    def get_obs(self):
        return [[1, self.seed % 7]]

    def get_state(self):
        return [self.time]

    def get_avail_actions(self):
        return [[1, self.time == 0]]


class EPyMARLWrapper:
    """As EPyMARL's: it needs a seed, hides the game, and hands `reset`'s seed to a getter."""

    def __init__(self, seed, **options):
        self.env = StarCraft2Env(seed=seed, **options)
        for name in ("get_env_info", "get_obs", "get_state", "get_avail_actions", "close"):
            setattr(self, name, getattr(self.env, name))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()[0], {}

    def step(self, actions):
        reward, terminated, info = self.env.step(actions)
        return self.get_obs(), reward, terminated, False, info
