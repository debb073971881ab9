"""The shared key names. `*B` is any batch shape, `N` agents, `R` receivers (1 or `N`)."""

Key = str | tuple[str, ...]

AGENTS = "agents"

# Written by tasks.
OBSERVATION = (AGENTS, "observation")  # [*B, N, O], or compact: see `core.compact`
ACTION_MASK = (AGENTS, "action_mask")  # [*B, N, A], True where legal
ALIVE = (AGENTS, "alive")  # [*B, N, 1]
IS_INIT = (AGENTS, "is_init")  # [*B, N, 1], True as an episode or this agent's life starts
AGENT_TERMINATED = (AGENTS, "terminated")  # [*B, N, 1], True as this agent's life ends
AGENT_TRUNCATED = (AGENTS, "truncated")  # optional: its own time limit stops it, as others go on
TEAM = (AGENTS, "team")  # [*B, N]
REWARD = (AGENTS, "reward")  # [*B, N, 1], under "next"
POSITION = (AGENTS, "position")  # [*B, N, 2], on request, for a channel with a range
LINKED = (AGENTS, "linked")  # optional [*B, N, 1]: who can use a channel that is part of the task
STATE = "state"  # [*B, S], for training only
SUCCESS = "success"  # [*B, 1], read at an episode's last step
STATS = "stats"  # optional group of [*B, 1] task figures, read at an episode's last step
DROPPED = "dropped"  # optional [*B, 1]: the simulator lost this episode, so it must not count
DONE = "done"
TERMINATED = "terminated"
TRUNCATED = "truncated"

# Written by the collector.
VALID = "valid"  # [*B, 1], True on a real step of a running episode
FIGURES = "figures"  # optional group of [*B, 1]: what an outside task reported, or NaN
REWARD_SIZE = "reward_size"  # optional [*B, 1]: what the rewards have been divided by

# Written by the collector in windows, whose episodes may have begun earlier and may go on.
START = "start"  # group: the policy's state as the window began, the same in every row
ENDED = "ended"  # [*B, 1], True in the row that holds an episode's final observation
EARNED = (AGENTS, "earned")  # [*B, N, 1], the episode's rewards before this row
LENGTH = "length"  # [*B, 1], and its steps

# Offered to a `Loss`, beside all the others.
ACTING = (AGENTS, "acting")  # [*B, N, 1], True where a living agent took a real step
TAKEN = (AGENTS, "taken")  # [*B, N, A], the action: one-hot, or its values if continuous
GREEDY = (AGENTS, "greedy")  # [*B, N, A], in that form, the legal action that it likes best
LAGGED = "lagged"  # group: see `lagged`

# Written by parts.
DRAWS = "draws"  # group of [*B, K]: the random numbers that a part drew as it acted
EMBEDDING = (AGENTS, "embedding")  # [*B, N, W]
HIDDEN = (AGENTS, "hidden")  # [*B, N, W]
CELL = (AGENTS, "cell")  # [*B, N, W], an LSTM's second state
MESSAGE = (AGENTS, "message")  # [*B, N, D]; if addressed, [*B, N, N, D], sender by receiver
SIGNATURE = (AGENTS, "signature")  # [*B, N, K], the key that TarMAC sends with a message
IMPORTANCE = (AGENTS, "importance")  # [*B, N, 1]
SALIENCE = (AGENTS, "salience")  # [*B, N, 1], importance on the scale that attention uses
SENT = (AGENTS, "sent")  # [*B, N, 1] or [*B, N, N, 1], True or 1 where the gate is open
DELIVERED = ("channel", "delivered")  # [*B, R, N], True where receiver r got sender n
AGE = ("channel", "age")  # [*B, R, N], of the messages that `KeepLast` holds
TRUST = ("channel", "trust")  # [*B, R, N], from 0 to 1
LIAR = (AGENTS, "liar")  # [*B, N, 1], for metrics only
CONSENSUS = (AGENTS, "consensus")  # [*B, N, D]
INBOX = (AGENTS, "inbox")  # [*B, N, D]
ACTION_VALUE = (AGENTS, "action_value")  # [*B, N, A]
LOGITS = (AGENTS, "logits")  # [*B, N, A]
ACTION_MEAN = (AGENTS, "action_mean")  # [*B, N, A], of continuous actions
ACTION_SCALE = (AGENTS, "action_scale")  # [*B, N, A], their standard deviation
VALUE = (AGENTS, "value")  # [*B, N, 1]
STATE_GUESS = (AGENTS, "state_guess")  # [*B, N, S], of the standardised global state
OBSERVATION_GUESS = (AGENTS, "observation_guess")  # [*B, N, O], of the others' mean
ACTION = (AGENTS, "action")  # [*B, N]; [*B, N, parts] if multi-discrete, [*B, N, A] if continuous

# Any number of parts and rounds may write these [*B, N, 1] keys; a policy pools them.
BITS = (AGENTS, "bits")
LOG_PROB = (AGENTS, "log_prob")  # of a draw that a policy gradient should train
ENTROPY = (AGENTS, "entropy")
BONUS = (AGENTS, "bonus")  # intrinsic reward
AUX_LOSS = (AGENTS, "aux_loss")  # trained beside the learner's loss
SEND_RATE = (AGENTS, "send_rate")
SYNCHRONY = (AGENTS, "synchrony")
SUMMED = (BITS, LOG_PROB, ENTROPY, BONUS, AUX_LOSS)
AVERAGED = (SEND_RATE, SYNCHRONY)


def path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def name(key: Key) -> str:
    return "/".join(path(key))


def after(key: Key) -> tuple[str, ...]:
    """Where `key` lies after the step."""
    return ("next", *path(key))


def at_start(key: Key) -> tuple[str, ...]:
    return (START, *path(key))


def lagged(key: Key) -> tuple[str, ...]:
    """`key` as an older copy of the policy computes it, with no gradient."""
    return (LAGGED, *path(key))


def received(key: Key) -> tuple[str, ...]:
    """Where a channel delivers `key`: [*B, R, N, D], zero where nothing arrived."""
    return ("channel", path(key)[-1])
