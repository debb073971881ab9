"""Whether a run's batches can fit in memory, judged before any is made."""

from commrl.components.addressed import AddressedReach
from commrl.components.packets import Pack, Reach
from commrl.components.tarmac import MATCH
from commrl.components.trust import LeaveOneOut
from commrl.core.devices import require_room
from commrl.core.reading import unrecorded
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy import Policy


@unrecorded()
def require_room_to_learn(config: Config, env: TaskEnv, width: int) -> None:
    """Refuse a batch that surely cannot fit.

    Each step holds three copies of the task's outputs, and 12 × `width` floats or more per agent.
    """
    steps = env.rows_kept(config.train.max_steps)
    episode, seen = 4 * steps * env.n_agents * width, 3 * steps * env.step_bytes
    collected = seen + episode * (2 if config.value_based else 12)
    require_room("train.envs", env.batch_size[0], collected, env.device)
    if config.value_based:
        require_room("q.batch", config.q.batch, seen + episode * 12, env.device)


def held_values(policy: Policy, env: TaskEnv) -> int:
    """Roughly, the values that one agent holds in a step and that `model.width` does not bound."""
    graph = policy.graph
    carried = sum(graph.widths[s] for s, key in graph.carried.items() if key not in graph.lasting)
    attention = env.n_agents if policy.writes(MATCH) else 0
    return carried + attention + _received_values(policy, env)


def _received_values(policy: Policy, env: TaskEnv) -> int:
    """The values that one agent holds of an exchange, if each receiver has its own packets."""
    modules = list(policy.modules())
    if not any(
        isinstance(m, Reach) and (m.per_link or policy.teams > 1 or isinstance(m, AddressedReach))
        for m in modules
    ):
        return 0
    sizes = [m.layout.size for m in modules if isinstance(m, Pack)]
    return env.n_agents * sum(sizes + [m.features for m in modules if isinstance(m, LeaveOneOut)])
