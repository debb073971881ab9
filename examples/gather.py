"""A task of one's own: four robots must gather at a target that each senses only nearby.

commrl train commnet gather:Gather --channel.bytes 2
"""

import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario

SENSING = 0.3


class Gather(BaseScenario):
    def make_world(self, batch_dim, device, n_agents=4):
        world = World(batch_dim, device, x_semidim=1, y_semidim=1)
        for index in range(n_agents):
            world.add_agent(Agent(f"robot_{index}", collide=False, u_multiplier=2))
        self.target = Landmark("target", collide=False, shape=Sphere(0.05))
        world.add_landmark(self.target)
        return world

    def reset_world_at(self, env_index=None):
        shape = (self.world.batch_dim, 2) if env_index is None else (2,)
        for entity in self.world.entities:
            place = 1.8 * torch.rand(shape, device=self.world.device) - 0.9
            entity.set_pos(place, batch_index=env_index)

    def observation(self, agent):
        """Its place and velocity, whether it senses the target, and if so where that is."""
        sensed = (self.distance(agent) < SENSING).float()[:, None]
        own = agent.state
        return torch.cat([own.pos, own.vel, sensed, sensed * self.target.state.pos], -1)

    def reward(self, agent):
        return -self.distance(agent) / 10

    def distance(self, agent):
        return (agent.state.pos - self.target.state.pos).norm(dim=-1)
