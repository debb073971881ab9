"""The parts that methods have in common, built from a run's settings."""

from tensordict.nn import TensorDictModuleBase as Module

from commrl import components
from commrl.components import Chain
from commrl.components.encoders import DRIVE, Memory
from commrl.core import keys
from commrl.core.keys import Key
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config

_MEMORIES: dict[str, type[Memory]] = {"gru": components.GRUMemory, "lstm": components.LSTMMemory}


def weight_sets(config: Config, env: TaskEnv) -> int | None:
    """The `agents` argument of a part: None when all agents share its weights."""
    return None if config.model.shared else env.n_agents


def senses(config: Config, env: TaskEnv) -> Module:
    """Observation → the memory's drive, by way of an embedding if `model.embedding` is set."""
    model, agents = config.model, weight_sets(config, env)
    drive = _MEMORIES[model.memory].gates * model.width
    first = components.ObservationEncoder(
        env.obs_size,
        model.embedding or drive,
        agents,
        gain=model.input_gain,
        identities=env.n_agents if model.agent_id else 0,
        relu=bool(model.embedding),
        writes=keys.EMBEDDING if model.embedding else DRIVE,
    )
    if not model.embedding:
        return first
    return Chain(
        first, components.Projection(keys.EMBEDDING, DRIVE, model.embedding, drive, agents)
    )


def memory(config: Config, env: TaskEnv, inbox: int = 0) -> Module:
    """Drive → hidden. It hears an inbox of this width unless `message.remember` is off."""
    hears = inbox if config.message.remember else 0
    return _MEMORIES[config.model.memory](config.model.width, hears, weight_sets(config, env))


def encoder(config: Config, env: TaskEnv, inbox: int = 0) -> Module:
    """Observation → hidden."""
    return Chain(senses(config, env), memory(config, env, inbox))


def speaker(config: Config, env: TaskEnv) -> Module:
    """Hidden → message: itself, or a projection if `message.width` is set."""
    if config.message.width is None:
        return components.Copy()
    widths = (config.model.width, config.message.width)
    return components.Projection(keys.HIDDEN, keys.MESSAGE, *widths, weight_sets(config, env))


def scorer(config: Config, env: TaskEnv) -> Module:
    """Observation → importance."""
    novelty = config.novelty
    return components.RNDScorer(
        env.obs_size, novelty.width, novelty.lr, novelty.weight_decay, novelty.input_gain
    )


def gate(config: Config, env: TaskEnv) -> Module:
    """The gate that `gate.kind` names. A learned one reads the message that it would send."""
    chosen = config.gate
    if chosen.kind == "open":
        return components.OpenGate()
    if chosen.kind == "learned":
        return components.LearnedGate(
            config.message_width,
            weight_sets(config, env),
            reads=keys.MESSAGE,
            straight_through=config.value_based,
        )
    if chosen.threshold is not None:
        return components.ThresholdGate(chosen.threshold)
    kind = components.RandomGate if chosen.kind == "random" else components.RateGate
    return kind(chosen.target_rate)


def head(config: Config, env: TaskEnv, inbox: int = 0) -> Module:
    """Hidden and an inbox of this width → action, with what the run's learner trains."""
    model, agents = config.model, weight_sets(config, env)
    own: dict[Key, int] = {keys.HIDDEN: model.width}
    features = own | ({keys.INBOX: inbox} if inbox else {})
    if config.value_based:
        q = config.q
        return Chain(
            components.ActionHead(features, keys.ACTION_VALUE, env.n_actions, model.head, agents),
            components.EpsilonGreedy(q.epsilon_start, q.epsilon_end, q.epsilon_share),
        )
    return Chain(
        components.ActionHead(features, keys.LOGITS, env.n_actions, model.head, agents),
        components.CategoricalActor(),
        components.ActionLikelihood(),
        components.Head(own, keys.VALUE, 1, model.head, agents),
    )
