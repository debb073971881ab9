"""The tensordict keys that tasks, parts and learners share.

| Symbol | Size |
|---|---|
| `*B` | any batch shape, such as environments, or environments and steps |
| `N` | agent slots |
| `R` | receivers: 1 if all receive the same, and otherwise `N` |
| `O`, `S` | values in an observation, and in the global state |
| `A` | discrete actions, or values in a continuous action |
| `D` | values in a message |
| `W` | a layer's width |
"""

Key = str | tuple[str, ...]
"""A tensordict key: a name, or a path of names."""

AGENTS = "agents"
"""The group of keys that have an axis of agents."""

# Written by tasks.
OBSERVATION = (AGENTS, "observation")
"""`[*B, N, O]`: each agent's observation. It may be compact; see `commrl.core.compact`."""
ACTION_MASK = (AGENTS, "action_mask")
"""`[*B, N, A]` bool: True where the action is legal."""
ALIVE = (AGENTS, "alive")
"""`[*B, N, 1]` bool: True where the slot holds a living agent."""
IS_INIT = (AGENTS, "is_init")
"""`[*B, N, 1]` bool: True at the first step of an episode, or of this agent's life."""
AGENT_TERMINATED = (AGENTS, "terminated")
"""`[*B, N, 1]` bool: True after the step that ends this agent's life."""
AGENT_TRUNCATED = (AGENTS, "truncated")
"""`[*B, N, 1]` bool, optional: True when a time limit stops this agent while others go on."""
TEAM = (AGENTS, "team")
"""`[*B, N]` int64: each agent's team, counted from 0."""
REWARD = (AGENTS, "reward")
"""`[*B, N, 1]`: each agent's reward. It is stored under `after(REWARD)`."""
POSITION = (AGENTS, "position")
"""`[*B, N, 2]`, on request: each agent's position, for a channel with a range."""
LINKED = (AGENTS, "linked")
"""`[*B, N, 1]` bool, optional: True for the agents that can use a task's own channel."""
STATE = "state"
"""`[*B, S]`: the global state. Only training may read it."""
SUCCESS = "success"
"""`[*B, 1]` bool: True if the episode succeeded. It is read at the episode's last step."""
STATS = "stats"
"""An optional group of `[*B, 1]` metrics of the task, read at an episode's last step."""
DROPPED = "dropped"
"""`[*B, 1]` bool, optional: True if the simulator lost this episode, which then does not count."""
DONE = "done"
"""`[*B, 1]` bool: True once the episode has terminated or been truncated."""
TERMINATED = "terminated"
"""`[*B, 1]` bool: True if the episode reached a terminal state, so no value follows."""
TRUNCATED = "truncated"
"""`[*B, 1]` bool: True if the episode was cut short, as by a time limit."""

# Written by the collector.
VALID = "valid"
"""`[*B, 1]` bool: True on a real step, and False on padding and on a final observation."""
FIGURES = "figures"
"""An optional group of `[*B, 1]` numbers from an outside task's infos; NaN where not reported."""
REWARD_SIZE = "reward_size"
"""`[*B, 1]`, optional: what reward normalisation has divided the rewards by."""

# Written by the collector in windows, whose episodes may have begun earlier and may go on.
START = "start"
"""A group that holds the policy's recurrent state as the window began, the same in every row."""
ENDED = "ended"
"""`[*B, 1]` bool: True in the row that holds an episode's final observation."""
EARNED = (AGENTS, "earned")
"""`[*B, N, 1]`: the sum of the episode's rewards before this row."""
LENGTH = "length"
"""`[*B, 1]`: the number of the episode's steps before this row."""

# Offered to a `Loss`, beside all the others.
ACTING = (AGENTS, "acting")
"""`[*B, N, 1]` bool, for losses: True where a living agent took a real step."""
TAKEN = (AGENTS, "taken")
"""`[*B, N, A]`, for losses: the action taken, one-hot, or its values if continuous."""
GREEDY = (AGENTS, "greedy")
"""`[*B, N, A]`, for losses: the policy's best legal action, in the same form as `TAKEN`."""
LAGGED = "lagged"
"""The group that `lagged` keys are in."""

# Written by parts.
DRAWS = "draws"
"""A group of `[*B, K]` random numbers that parts drew while acting, replayed in learning."""
EMBEDDING = (AGENTS, "embedding")
"""`[*B, N, W]`: the encoded observation, before any memory."""
HIDDEN = (AGENTS, "hidden")
"""`[*B, N, W]`: the recurrent cell's hidden state."""
CELL = (AGENTS, "cell")
"""`[*B, N, W]`: an LSTM's cell state."""
MESSAGE = (AGENTS, "message")
"""`[*B, N, D]`: what each agent would broadcast.

If addressed, `[*B, N, N, D]`, sender by receiver.
"""
SIGNATURE = (AGENTS, "signature")
"""`[*B, N, K]`: the attention key that TarMAC sends with a message."""
IMPORTANCE = (AGENTS, "importance")
"""`[*B, N, 1]`: a scorer's estimate of how much an agent's message is worth sending."""
SALIENCE = (AGENTS, "salience")
"""`[*B, N, 1]`: importance, on the scale that attention uses."""
SENT = (AGENTS, "sent")
"""`[*B, N, 1]`, or `[*B, N, N, 1]` if addressed: True or 1 where the gate is open."""
SPOKE = (AGENTS, "spoke")
"""`[*B, N, 1]`, 1 where the agent sent to anyone. Carry it to learn that of the last step."""
DELIVERED = ("channel", "delivered")
"""`[*B, R, N]` bool: True where receiver `r` got the message of sender `n`."""
AGE = ("channel", "age")
"""`[*B, R, N]`: the exchanges since each message that `KeepLast` holds arrived."""
TRUST = ("channel", "trust")
"""`[*B, R, N]`: how far each receiver trusts each sender, from 0 to 1."""
LIAR = (AGENTS, "liar")
"""`[*B, N, 1]` bool: True for an agent that lies. It is for metrics only."""
CONSENSUS = (AGENTS, "consensus")
"""`[*B, N, D]`: the consensus of GIN's reports."""
INBOX = (AGENTS, "inbox")
"""`[*B, N, D]`: the messages that an agent received, aggregated into one vector."""
ACTION_VALUE = (AGENTS, "action_value")
"""`[*B, N, A]`: Q-values."""
LOGITS = (AGENTS, "logits")
"""`[*B, N, A]`: the logits of a categorical policy."""
ACTION_MEAN = (AGENTS, "action_mean")
"""`[*B, N, A]`: the mean of a Gaussian policy."""
ACTION_SCALE = (AGENTS, "action_scale")
"""`[*B, N, A]`: the standard deviation of a Gaussian policy."""
VALUE = (AGENTS, "value")
"""`[*B, N, 1]`: each agent's value estimate."""
STATE_GUESS = (AGENTS, "state_guess")
"""`[*B, N, S]`: each agent's prediction of the standardised global state."""
OBSERVATION_GUESS = (AGENTS, "observation_guess")
"""`[*B, N, O]`: each agent's prediction of the other living agents' mean observation."""
ACTION = (AGENTS, "action")
"""`[*B, N]` int64; `[*B, N, parts]` if multi-discrete; `[*B, N, A]` float if continuous."""

# Any number of parts and rounds may write these keys, and a policy pools them.
BITS = (AGENTS, "bits")
"""`[*B, N, 1]`: the bits that each agent sent. What a part writes here adds to the channel's."""
LOG_PROB = (AGENTS, "log_prob")
"""`[*B, N, 1]`: the log-probability of a sample that a policy gradient should train."""
ENTROPY = (AGENTS, "entropy")
"""`[*B, N, 1]`: the entropy of such a sample's distribution, for the entropy bonus."""
BONUS = (AGENTS, "bonus")
"""`[*B, N, 1]`: an intrinsic reward."""
AUX_LOSS = (AGENTS, "aux_loss")
"""`[*B, N, 1]`: an auxiliary loss, minimised along with the learner's."""
SEND_RATE = (AGENTS, "send_rate")
"""`[*B, N, 1]`: the share of its chances to send that each agent used."""
SYNCHRONY = (AGENTS, "synchrony")
"""`[*B, N, 1]`: GIN's score for agreeing with the consensus, less the agents' mean score."""
SUMMED = (BITS, LOG_PROB, ENTROPY, BONUS, AUX_LOSS)
"""The keys that a policy sums over all the parts and rounds that write them."""
AVERAGED = (SEND_RATE, SYNCHRONY)
"""The keys that a policy averages over all the parts and rounds that write them."""


def path(key: Key) -> tuple[str, ...]:
    """`key` as a tuple of names."""
    return (key,) if isinstance(key, str) else key


def name(key: Key) -> str:
    """`key` as text, such as "agents/action"."""
    return "/".join(path(key))


def after(key: Key) -> tuple[str, ...]:
    """The key for the value of `key` after the step, under "next"."""
    return ("next", *path(key))


def at_start(key: Key) -> tuple[str, ...]:
    """The key for the value of the recurrent state `key` as a window began."""
    return (START, *path(key))


def lagged(key: Key) -> tuple[str, ...]:
    """The key for `key` as the target network, an older copy of the policy, computes it.

    That value carries no gradient.
    """
    return (LAGGED, *path(key))


def received(key: Key) -> tuple[str, ...]:
    """The key at which a channel delivers `key`: `[*B, R, N, D]`, zero where nothing arrived."""
    return ("channel", path(key)[-1])
