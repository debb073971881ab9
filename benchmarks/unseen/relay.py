"""Three drones relay video from a search party to its camp. Actions are continuous.

The valley is 2 km square, and a step is 5 s. The camp, the party and the drones start anywhere, and
only the drones move. A drone sets its thrust east and north, and reaches 15 m/s along each. It sees
its own place and velocity, and no other drone. The first also sees where the camp is, and the last
where the party is. The video hops along the drones in order, so the longest of the four hops sets
its rate: 2 Mbit/s at 300 m, and more if shorter. The team is paid the MB that arrive in 50 steps.

commrl train commnet relay:Relay
"""

import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario

EDGE, STEP, DURATION = 1000.0, 5.0, 250.0
BANDWIDTH, REACH = 2.0, 300.0  # in MHz, and the metres at which the signal equals the noise
NEAR = 50.0  # metres; a shorter hop is no faster


class Relay(BaseScenario):
    def make_world(self, batch_dim, device, n_agents=3):
        world = World(batch_dim, device, dt=STEP, drag=0.5, x_semidim=EDGE, y_semidim=EDGE)
        for index in range(n_agents):
            world.add_agent(Agent(f"drone_{index}", Sphere(10), collide=False, u_multiplier=1.5))
        self.camp = Landmark("camp", Sphere(20), collide=False)
        self.party = Landmark("party", Sphere(20), collide=False)
        world.add_landmark(self.camp)
        world.add_landmark(self.party)
        self.seconds_left = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        rows = slice(None) if env_index is None else env_index
        for entity in self.world.entities:
            place = EDGE * (2 * torch.rand_like(entity.state.pos[rows]) - 1)
            entity.set_pos(place, batch_index=env_index)
        self.seconds_left[rows] = DURATION

    def post_step(self):
        self.seconds_left -= STEP

    def observation(self, agent):
        """Its place and velocity, the camp's place, the party's place, and the seconds left."""
        camp = self.camp.state.pos * (agent is self.world.agents[0])
        party = self.party.state.pos * (agent is self.world.agents[-1])
        own = agent.state
        return torch.cat([own.pos, own.vel, camp, party, self.seconds_left[:, None]], -1)

    def reward(self, agent):
        chain = [entity.state.pos for entity in (self.camp, *self.world.agents, self.party)]
        longest = torch.stack(chain).diff(dim=0).norm(dim=-1).amax(0).clamp(min=NEAR)
        return BANDWIDTH * torch.log2(1 + (REACH / longest) ** 2) * STEP / 8

    def done(self):
        return self.seconds_left <= 0
