"""The methods, learners and presets."""

METHODS = {
    "immac": "novelty decides who speaks and who is heard",
    "gin": "a zero-sum reward for reports that agree with the consensus",
    "curious-gin": "GIN with that reward negated, paying for surprise",
    "tarmac": "receivers weigh messages by matching a query to their keys",
    "immac-tarmac": "TarMAC's weights mixed with IMMAC's, behind IMMAC's gate",
    "commnet": "everyone hears the mean of the others",
    "ic3net": "CommNet with a learned gate",
    "silent": "the same recurrent agent with no channel",
}
LEARNERS = {
    "qmix": "Q-learning on the team's reward, with a monotonic mixer",
    "vdn": "Q-learning on the team's reward, summing the agents' values",
    "reinforce": "policy gradient with a baseline, on each agent's own return or the team's",
    "mappo": "recurrent PPO, on either return, with a critic that reads the global state",
    "ippo": "the same with a local critic, which reads only the agent's memory",
}
PRESETS = {
    "tuned": "the best settings known for the task",
    "paper": "the settings of the method's paper",
}

IDENTITY = ("method", "task", "learner", "preset")  # what picks a run's defaults
VALUE_LEARNERS = ("qmix", "vdn")
PPO_LEARNERS = {"central": "mappo", "local": "ippo"}  # by their critic
SYNCHRONY_METHODS = ("gin", "curious-gin")
# Every method and learner that go together. Value learners have only a team reward.
PAIRS = [
    (method, learner)
    for method in METHODS
    for learner in LEARNERS
    if not (method in SYNCHRONY_METHODS and learner in VALUE_LEARNERS)
]
