"""Three boats follow a tagged shark that none of them can see. The target moves.

The bay is 400 m square, and a step is 5 s. The shark wanders at 1.5 m/s, and turns back at the
shore. A boat sets its thrust east and north, and reaches 3 m/s along each. It sees its own place
and velocity, the seconds left, and its range to the tag with an error of 10 m, but no bearing. Each
boat is paid the kB that it downloads from the tag: 20 a step alongside, half of that at 25 m, and
little from afar. The tag switches off after 50 steps, which ends the episode.

commrl train commnet shark:Shark
"""

import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario

SHORE, STEP, DURATION = 200.0, 5.0, 250.0
SPEED, TURN = 1.5, 0.3  # the shark's m/s, and the spread of its turns in radians
ERROR, RATE, REACH = 10.0, 20.0, 25.0


class Shark(BaseScenario):
    def make_world(self, batch_dim, device, n_agents=3):
        world = World(batch_dim, device, dt=STEP, drag=0.5, x_semidim=SHORE, y_semidim=SHORE)
        for index in range(n_agents):
            world.add_agent(Agent(f"boat_{index}", Sphere(3), collide=False, u_multiplier=0.3))
        self.shark = Landmark("shark", Sphere(2), collide=False)
        world.add_landmark(self.shark)
        self.heading = torch.zeros(batch_dim, device=device)
        self.seconds_left = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        rows = slice(None) if env_index is None else env_index
        for entity in self.world.entities:
            place = SHORE * (2 * torch.rand_like(entity.state.pos[rows]) - 1)
            entity.set_pos(place, batch_index=env_index)
        self.heading[rows] = 2 * torch.pi * torch.rand_like(self.heading[rows])
        self.seconds_left[rows] = DURATION

    def post_step(self):
        heading = self.heading + TURN * torch.randn_like(self.heading)
        way = torch.stack([heading.cos(), heading.sin()], -1)
        ashore = (self.shark.state.pos + SPEED * STEP * way).abs() > SHORE
        way = way.where(~ashore, -way)
        self.shark.set_pos(self.shark.state.pos + SPEED * STEP * way, batch_index=None)
        self.heading = torch.atan2(way[:, 1], way[:, 0])
        self.seconds_left -= STEP

    def observation(self, agent):
        distance = self.distance(agent)
        reading = (distance + ERROR * torch.randn_like(distance)).clamp(min=0)
        own = agent.state
        return torch.cat([own.pos, own.vel, reading[:, None], self.seconds_left[:, None]], -1)

    def reward(self, agent):
        return RATE / (1 + (self.distance(agent) / REACH) ** 2)

    def done(self):
        return self.seconds_left <= 0

    def distance(self, agent):
        return (agent.state.pos - self.shark.state.pos).norm(dim=-1)
