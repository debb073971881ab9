"""Tasks by name."""

from typing import Any

import torch

from commrl.core.devices import find_device
from commrl.core.errors import InputError, unknown_name
from commrl.core.settings import Settings, override
from commrl.envs.combat import battle
from commrl.envs.combat.task import Combat
from commrl.envs.outside import building, finding
from commrl.envs.outside.options import OutsideOptions
from commrl.envs.task_env import TaskEnv
from commrl.envs.tasks import foraging, hallway, predator_prey, traffic_junction
from commrl.envs.tasks.base import Task
from commrl.envs.tasks.beacon import Beacon, BeaconOptions
from commrl.envs.tasks.blocker import Blocker, BlockerOptions
from commrl.envs.tasks.sensor import Sensor, SensorOptions
from commrl.envs.tasks.spread import Spread, SpreadOptions
from commrl.envs.tasks.switch import Switch, SwitchOptions

MAX_ENVS = 2**20


def _foraging(name: str) -> tuple[type[Task], Settings]:
    return foraging.Foraging, foraging.read_id(name)


TASKS: dict[str, tuple[type[Task], Settings]] = {
    "spread": (Spread, SpreadOptions()),
    "blocker": (Blocker, BlockerOptions()),
    "beacon": (Beacon, BeaconOptions()),
    "sensor": (Sensor, SensorOptions()),
    "switch": (Switch, SwitchOptions()),
    **{name: (hallway.Hallway, options) for name, options in hallway.PRESETS.items()},
    **{f"foraging/{name}": _foraging(name) for name in foraging.EXAMPLES},
    **{
        f"predator-prey/{name}": (predator_prey.PredatorPrey, options)
        for name, options in predator_prey.PRESETS.items()
    },
    **{
        f"traffic-junction/{name}": (traffic_junction.TrafficJunction, options)
        for name, options in traffic_junction.PRESETS.items()
    },
    **{f"combat/{name}": (Combat, options) for name, options in battle.PRESETS.items()},
}
"""The built-in tasks by name, each as its class and its default options.

`make` also takes any other `foraging/ID`, and outside tasks.
"""


def default_options(name: str) -> Settings:
    """Return the default options of the named task, or raise `InputError` if there is none.

    For an outside task these are only commrl's own options, such as `commrl_horizon`.
    """
    return OutsideOptions() if finding.is_outside(name) else _built_in(name)[1]


def _built_in(name: str) -> tuple[type[Task], Settings]:
    if name.startswith("foraging/"):
        return _foraging(name.removeprefix("foraging/"))
    if name not in TASKS:
        raise unknown_name("task", name, TASKS)
    return TASKS[name]


def make(
    name: Any,
    num_envs: int = 1,
    seed: int = 0,
    device: str | torch.device = "cpu",
    *,
    compact: bool = False,
    positions: bool = False,
    **options: Any,
) -> TaskEnv:
    """Build `num_envs` copies of a task as one batched TorchRL environment.

    Args:
        name: A built-in task such as "beacon", an outside one such as "vmas/navigation" or
            "my_module:make_env", or a class or function that makes an outside one.
        num_envs: The batch size.
        seed: The seed of the environment's own random generator.
        device: Where its tensors are.
        compact: Give sparse observations as index and value, if the task supports that. See
            `commrl.core.compact`.
        positions: Also give `agents/position`, which a channel with a range needs.
        **options: The task's options, such as `vision=2`. An outside task's go to its factory.

    Raises:
        InputError: The task, an option or the device is unknown, or a value is not allowed.
        TaskError: An outside task failed while it was being made or tried out.
    """
    chosen = override(default_options(name := finding.name_of(name)), options)
    if not isinstance(num_envs, int) or not 1 <= num_envs <= MAX_ENVS:
        raise InputError(f"num_envs must be a whole number in [1, {MAX_ENVS}], got {num_envs!r}")
    task = build_task(name, chosen, device)
    return TaskEnv(task, num_envs, seed, compact=compact, positions=positions)


def build_task(name: str, options: Settings, device: str | torch.device) -> Task:
    """Build the named task's rules, or the adapter for an outside task."""
    if isinstance(options, OutsideOptions):
        return building.build(name, options, find_device(device))
    return _built_in(name)[0](options, find_device(device))
