"""The parts that methods have in common, built from a run's settings."""

from tensordict.nn import TensorDictModuleBase as Module

from commrl import components
from commrl.components import Chain
from commrl.components.encoders import INPUT_PROJECTION, Cell
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.keys import Key
from commrl.core.reading import builds_part
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config
from commrl.pipelines.policy.parts import Parts

_CELLS: dict[str, type[Cell]] = {"gru": components.GRUCell, "lstm": components.LSTMCell}
MOST_KEEPING = 16  # agents. Each keeps a message of every other, which a larger team cannot afford


def weight_sets(config: Config, env: TaskEnv) -> int | None:
    """The `agents` argument of a part: None when all agents share its weights."""
    return None if config.model.shared else env.n_agents


@builds_part
def encoder(config: Config, env: TaskEnv) -> Module:
    """The layers between the observation and the memory. Put `memory` after them.

    They write `embedding` `[*B, N, model.embedding]`, if that size is above 0, and the input of the
    recurrent cell's gates.
    """
    model, agents = config.model, weight_sets(config, env)
    gate_inputs = _CELLS[model.memory].gates * model.width
    kind = components.StandardisingEncoder if model.standardise else components.ObservationEncoder
    first = kind(
        env.obs_size,
        model.embedding or gate_inputs,
        agents,
        gain=model.input_gain,
        identities=env.n_agents if model.agent_id else 0,
        relu=bool(model.embedding),
        writes=keys.EMBEDDING if model.embedding else INPUT_PROJECTION,
        image=env.task.image,
    )
    last: Module = first
    if model.embedding:
        last = components.Projection(
            keys.EMBEDDING, INPUT_PROJECTION, model.embedding, gate_inputs, agents
        )
    # Both cells' second gate decides how much of the old state is kept.
    last.layer.bias.data[..., model.width : 2 * model.width] += model.keep_bias
    return Chain(first, last) if model.embedding else first


@builds_part
def memory(config: Config, env: TaskEnv, inbox: int = 0) -> Module:
    """The recurrent cell that follows `encoder`. It writes `hidden` `[*B, N, model.width]`.

    With `message.remember` on, it also reads an `inbox` of this width: the last step's if it stands
    before the receiver, and this step's if it stands after it.
    """
    hears = inbox if inbox and config.message.remember else 0
    return components.Memory(
        _CELLS[config.model.memory], config.model.width, hears, weight_sets(config, env)
    )


@builds_part
def novelty(config: Config, obs_size: int) -> Module:
    """An `RNDScorer` with the run's `novelty` settings."""
    chosen = config.novelty
    return components.RNDScorer(obs_size, chosen.width, chosen.lr, chosen.weight_decay)


@builds_part
def scorer(config: Config, env: TaskEnv) -> Module:
    """The scorer that `novelty.kind` names, which writes `importance` `[*B, N, 1]`.

    News is measured on the output of `encoder`'s first layer. The scorer also writes `salience` if
    the receiver weighs by importance, and a `bonus` for RND's novelty if `novelty.bonus` is set.
    """
    model, bonus = config.model, config.novelty.bonus
    curiosity = [components.Curiosity(bonus)] if bonus else []
    salience = []
    if config.receiver.weighs_importance and config.receiver.standardise:
        salience.append(components.Salience(config.receiver.temperature))
    if config.novelty.kind == "rnd":
        return Chain(novelty(config, env.obs_size), *salience, *curiosity)
    if model.embedding:
        news = components.NewsScorer(model.embedding)
    else:
        news = components.NewsScorer(_CELLS[model.memory].gates * model.width, INPUT_PROJECTION)
    if bonus:
        curiosity.insert(0, novelty(config, env.obs_size))
    return Chain(*curiosity, news, *salience)


def scorer_if_needed(config: Config, env: TaskEnv) -> Module | None:
    """`scorer`, if the gate, the receiver or a curiosity bonus reads importance."""
    uses = config.gate.kind == "importance" or config.receiver.weighs_importance
    return scorer(config, env) if uses or config.novelty.bonus else None


@builds_part
def gate(config: Config, env: TaskEnv) -> Module:
    """The gate that `gate.kind` names, which writes `sent` `[*B, N, 1]`.

    A learned one reads the message that it would send, and one by importance needs a `scorer`.
    """
    chosen = config.gate
    if chosen.kind == "open":
        return components.OpenGate()
    if chosen.kind == "learned":
        held = chosen.rate is not None or chosen.bits is not None
        return components.LearnedGate(
            config.message_width,
            weight_sets(config, env),
            reads=keys.MESSAGE,
            straight_through=config.value_based,
            target=components.RateShift(chosen.rate) if held else None,
            entropy=0 if config.value_based else config.pg.gate_entropy,
        )
    if chosen.threshold is not None:
        return components.ThresholdGate(chosen.threshold)
    kind = components.RandomGate if chosen.kind == "random" else components.RateGate
    return kind(chosen.target_rate)


@builds_part
def receiver(config: Config, env: TaskEnv) -> Module:
    """The aggregator that `receiver.kind` names, which writes `inbox` `[*B, N, message width]`."""
    chosen = config.receiver
    if chosen.kind in ("mean", "mean-of-others"):
        return components.MeanInbox(include_own=chosen.kind == "mean")
    if chosen.kind == "ic3net":
        return components.IC3NetInbox()
    if chosen.kind == "importance":
        attention = components.ImportanceAttention(_score(config), chosen.count_silent)
        if env.n_agents > MOST_KEEPING or not chosen.keep:
            return attention
        return Chain(
            components.KeepLast(env.n_agents, config.message_width, chosen.keep), attention
        )
    key, width = source(config)
    tarmac = components.TarMACAttention(width, chosen.signature, weight_sets(config, env), key)
    if chosen.kind == "tarmac":
        return tarmac
    importance = components.ImportanceWeights(_score(config), chosen.count_silent)
    return components.MixedAttention(tarmac, importance, chosen.importance_share, chosen.mix)


def _score(config: Config) -> Key:
    return keys.SALIENCE if config.receiver.standardise else keys.IMPORTANCE


def team(
    config: Config, env: TaskEnv, *, scorer: Module | None, gate: Module, receiver: Module
) -> Parts:
    """Recurrent agents around this exchange. `message.source` says what they speak from.

    Speaking from the observation or the last step's memory, they update their memory after the
    exchange, so it takes in this step's inbox rather than the last one's.
    """
    agents, inbox, (key, width) = weight_sets(config, env), config.message_width, source(config)
    speaker = _speaker(config, env, keys.received(keys.SIGNATURE) in receiver.in_keys)
    before, after = [encoder(config, env)], [head(config, env, inbox)]
    if config.message.source == "memory":
        before.append(memory(config, env, inbox))
    else:
        after.insert(0, memory(config, env, inbox))
    return Parts(
        encoder=Chain(*before),
        scorer=scorer,
        speaker=speaker,
        gate=gate,
        receiver=receiver,
        between_rounds=components.Reflection(width, inbox, agents, key),
        rounds=config.message.rounds,
        head=Chain(*after),
    )


@builds_part
def _speaker(config: Config, env: TaskEnv, with_signature: bool) -> Module:
    agents, (key, width) = weight_sets(config, env), source(config)
    parts: list[Module] = [components.Copy(key)]
    if config.message.width is not None:
        parts = [components.Projection(key, keys.MESSAGE, width, config.message.width, agents)]
    if with_signature:
        signature = config.receiver.signature
        parts.append(components.Projection(key, keys.SIGNATURE, width, signature, agents))
    return Chain(*parts)


def source(config: Config) -> tuple[Key, int]:
    """The key that an agent speaks from, as `message.source` says, and its width."""
    if not config.source_width:
        raise InputError("message.source observation needs a model.embedding above 0")
    key = keys.EMBEDDING if config.message.source == "observation" else keys.HIDDEN
    return key, config.source_width


def scores(config: Config, env: TaskEnv) -> Key:
    """The key from which `head` chooses the action."""
    if config.value_based:
        return keys.ACTION_VALUE
    return keys.ACTION_MEAN if env.task.continuous else keys.LOGITS


@builds_part
def head(config: Config, env: TaskEnv, inbox: int = 0, adds: Key | None = None) -> Module:
    """The parts that choose `action`, and write all else that the run's learner trains.

    Args:
        config: The run's settings. Its learner decides between action values, logits and means.
        env: The task.
        inbox: The width of the `inbox` `[*B, N, inbox]` that is read beside `hidden`; 0 for none.
        adds: A key `[*B, N, actions]` to add to the values, logits or means before the choice.
    """
    model, agents = config.model, weight_sets(config, env)
    own: dict[Key, int] = {keys.HIDDEN: model.width}
    features = own | ({keys.INBOX: inbox} if inbox and config.message.to_head else {})
    parts: list[Module]
    choices = env.task.action_parts
    if env.task.continuous and config.value_based:
        raise InputError(
            f"{config.learner} needs discrete actions, and those of {config.task} are continuous; "
            "use --learner mappo or ippo"
        )
    if config.value_based:
        q = config.q
        parts = [
            components.ActionHead(features, keys.ACTION_VALUE, env.n_actions, model.head, agents),
            components.EpsilonGreedy(q.epsilon_start, q.epsilon_end, q.epsilon_share, choices),
        ]
    elif env.task.continuous:
        parts = [
            components.MeanHead(features, env.n_actions, model.head, agents),
            *([components.StayInBounds()] if env.task.bounded_actions else []),
            components.ActionScale(env.n_actions, config.pg.action_scale, agents),
            components.GaussianActor(),
            components.GaussianActionLikelihood(),
        ]
    else:
        parts = [
            components.ActionHead(features, keys.LOGITS, env.n_actions, model.head, agents),
            components.CategoricalActor(choices),
            components.ActionLikelihood(config.pg.barrier),
        ]
    if adds is not None:
        parts.insert(1, components.Add(scores(config, env), adds))
    if not config.value_based:
        parts.append(components.Head(own, keys.VALUE, 1, model.head, agents))
    guesses_state = config.train.guess_state
    if guesses_state:
        size = env.observation_spec[keys.STATE].shape[-1]
        parts.append(components.Head(features, keys.STATE_GUESS, size, agents=agents))
    if config.train.guess_observations:
        parts.append(components.Head(features, keys.OBSERVATION_GUESS, env.obs_size, agents=agents))
        parts.append(components.ObservationGuess(config.train.guess_observations))
    if guesses_state:  # last, since stored weights are named by their place in the chain
        parts.append(components.StateGuess(guesses_state))
    return Chain(*parts)
