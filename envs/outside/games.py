"""Choosing the adapter for an environment that has no batch."""

from typing import Any

from commrl.core.errors import InputError
from commrl.envs.outside.finding import Source
from commrl.envs.outside.game import Game


def game_for(source: Source, env: Any) -> Game:
    """Wrap `env` in its adapter. Each is imported lazily, since its package may be absent."""
    bases = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    kind: type[Game]
    if "ray" in bases or hasattr(type(env), "get_agent_ids"):
        raise InputError(
            f"{source.name} is an RLlib MultiAgentEnv, which commrl does not read. Give it "
            "PettingZoo's parallel interface: `possible_agents`, `agents`, and the methods "
            "observation_space(agent) and action_space(agent)."
        )
    if "torchrl" in bases:
        from commrl.envs.outside.torchrl_env import TorchRLGame as kind
    elif hasattr(env, "get_env_info"):
        from commrl.envs.outside.pymarl_game import PyMARLGame as kind
    elif "pettingzoo" in bases or callable(getattr(env, "action_space", None)):
        from commrl.envs.outside.pettingzoo_game import PettingZooGame as kind
    elif hasattr(env, "action_space") or "gymnasium" in bases:
        from commrl.envs.outside.gymnasium_game import GymnasiumGame as kind
    else:
        raise InputError(
            f"{source.name} gave a {type(env).__name__}, which is not a PettingZoo, Gymnasium, "
            "TorchRL or PyMARL environment, or a VMAS scenario"
        )
    return kind(source, env)
