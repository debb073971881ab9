"""The learners and presets."""

LEARNERS = {
    "qmix": "Q-learning on the team's reward, with a monotonic mixer",
    "vdn": "Q-learning on the team's reward, summing the agents' values",
    "iql": "Q-learning by each agent alone, on its own reward",
    "reinforce": "policy gradient with a baseline, on each agent's own return or the team's",
    "mappo": "recurrent PPO, on either return, with a critic that reads the global state",
    "ippo": "the same with a local critic, which reads only the agent's memory",
}
PRESETS = {
    "tuned": "the best settings known for the task",
    "general": "those that a task of your own gets, with no rule for this one",
    "paper": "the settings of the method's paper",
}

IDENTITY = ("method", "task", "learner", "preset")  # what picks a run's defaults
MIXING_LEARNERS = ("qmix", "vdn")  # which have only a team reward
VALUE_LEARNERS = (*MIXING_LEARNERS, "iql")
PPO_LEARNERS = {"central": "mappo", "local": "ippo"}  # by their critic
