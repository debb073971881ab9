"""The parts of a communicating policy, as TensorDictModules. They know no task and no learner."""

from commrl.components.actors import (
    ActionLikelihood,
    ActionScale,
    CategoricalActor,
    EpsilonGreedy,
    GaussianActionLikelihood,
    GaussianActor,
    RandomActor,
    Scripted,
)
from commrl.components.addressed import PruneGate, other_living
from commrl.components.aggregators import (
    IC3NetInbox,
    ImportanceAttention,
    ImportanceWeights,
    KeepLast,
    MeanInbox,
)
from commrl.components.channel import BroadcastChannel, to_agents
from commrl.components.encoders import (
    Copy,
    GRUCell,
    LSTMCell,
    Memory,
    ObservationEncoder,
    Projection,
    Reflection,
    StandardisingEncoder,
)
from commrl.components.gates import (
    LearnedGate,
    OpenGate,
    RandomGate,
    RateGate,
    RateShift,
    ThresholdGate,
)
from commrl.components.heads import ActionHead, Add, Head, MeanHead, StayInBounds
from commrl.components.layers import AgentLinear, ObservationLinear, mlp
from commrl.components.losses import Loss, ObservationGuess, StateGuess, masked_mean
from commrl.components.news import NewsScorer
from commrl.components.novelty import Curiosity, RNDScorer, Salience
from commrl.components.part import Chain, Part
from commrl.components.payment import PeerPayment, Synchrony
from commrl.components.reports import ReportGenerator
from commrl.components.tarmac import MixedAttention, TarMACAttention
from commrl.components.validator import Consensus, GaussianConsensus

__all__ = [
    "ActionHead",
    "ActionLikelihood",
    "ActionScale",
    "Add",
    "AgentLinear",
    "BroadcastChannel",
    "CategoricalActor",
    "Chain",
    "Consensus",
    "Copy",
    "Curiosity",
    "EpsilonGreedy",
    "GRUCell",
    "GaussianActionLikelihood",
    "GaussianActor",
    "GaussianConsensus",
    "Head",
    "IC3NetInbox",
    "ImportanceAttention",
    "ImportanceWeights",
    "KeepLast",
    "LSTMCell",
    "LearnedGate",
    "Loss",
    "MeanHead",
    "MeanInbox",
    "Memory",
    "MixedAttention",
    "NewsScorer",
    "ObservationEncoder",
    "ObservationGuess",
    "ObservationLinear",
    "OpenGate",
    "Part",
    "PeerPayment",
    "Projection",
    "PruneGate",
    "RNDScorer",
    "RandomActor",
    "RandomGate",
    "RateGate",
    "RateShift",
    "Reflection",
    "ReportGenerator",
    "Salience",
    "Scripted",
    "StandardisingEncoder",
    "StateGuess",
    "StayInBounds",
    "Synchrony",
    "TarMACAttention",
    "ThresholdGate",
    "masked_mean",
    "mlp",
    "other_living",
    "to_agents",
]
