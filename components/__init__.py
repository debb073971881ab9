"""The parts of a communicating policy, as TensorDictModules. They know no task and no learner."""

from commrl.components.actors import ActionLikelihood, CategoricalActor, EpsilonGreedy
from commrl.components.aggregators import ImportanceAttention, MeanInbox
from commrl.components.channel import BroadcastChannel
from commrl.components.encoders import Copy, GRUMemory, LSTMMemory, ObservationEncoder, Projection
from commrl.components.gates import LearnedGate, OpenGate, RandomGate, RateGate, ThresholdGate
from commrl.components.heads import ActionHead, Head
from commrl.components.novelty import RNDScorer, Salience
from commrl.components.part import Chain, Part
from commrl.components.reports import ReportGenerator
from commrl.components.validator import Consensus, Synchrony

__all__ = [
    "ActionHead",
    "ActionLikelihood",
    "BroadcastChannel",
    "CategoricalActor",
    "Chain",
    "Consensus",
    "Copy",
    "EpsilonGreedy",
    "GRUMemory",
    "Head",
    "ImportanceAttention",
    "LSTMMemory",
    "LearnedGate",
    "MeanInbox",
    "ObservationEncoder",
    "OpenGate",
    "Part",
    "Projection",
    "RNDScorer",
    "RandomGate",
    "RateGate",
    "ReportGenerator",
    "Salience",
    "Synchrony",
    "ThresholdGate",
]
