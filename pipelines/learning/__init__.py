"""What a recipe puts together: a collector, a buffer, a loss and an updater."""

from commrl.pipelines.learning.buffer import EpisodeBuffer
from commrl.pipelines.learning.central import CentralCritic, ScaledQMixer, critic_for
from commrl.pipelines.learning.collector import EpisodeCollector
from commrl.pipelines.learning.episodes import minibatches
from commrl.pipelines.learning.ppo_loss import MAPPOLoss
from commrl.pipelines.learning.q_loss import EpisodeQLoss, IndependentQLoss
from commrl.pipelines.learning.reinforce_loss import ReinforceLoss
from commrl.pipelines.learning.updater import Updater

__all__ = [
    "CentralCritic",
    "EpisodeBuffer",
    "EpisodeCollector",
    "EpisodeQLoss",
    "IndependentQLoss",
    "MAPPOLoss",
    "ReinforceLoss",
    "ScaledQMixer",
    "Updater",
    "critic_for",
    "minibatches",
]
