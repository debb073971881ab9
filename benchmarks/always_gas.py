"""What cars that never brake achieve: the yardstick for Traffic Junction's `completed`."""

import torch

from commrl import envs
from commrl.core import keys
from commrl.envs.tasks.traffic_junction import GAS

for task in (name for name in envs.TASKS if name.startswith("traffic-junction/")):
    env = envs.make(task, num_envs=2000, compact=True)
    now, gas = env.reset(), torch.full((2000, env.n_agents), GAS)
    for _ in range(env.horizon):
        now = env.step(now.set(keys.ACTION, gas))["next"]
    success, completed = now[keys.SUCCESS].float().mean(), now[keys.STATS, "completed"].mean()
    print(f"{task}: success {success:.3f}, {completed:.1f} cars completed")
