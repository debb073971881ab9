"""What a recipe puts together: a collector, a buffer, a loss and an updater."""

from commrl.pipelines.learning.buffer import EpisodeBuffer
from commrl.pipelines.learning.collector import EpisodeCollector
from commrl.pipelines.learning.mixers import ScaledQMixer
from commrl.pipelines.learning.q_loss import EpisodeQLoss
from commrl.pipelines.learning.reinforce_loss import ReinforceLoss
from commrl.pipelines.learning.updater import Updater

__all__ = [
    "EpisodeBuffer",
    "EpisodeCollector",
    "EpisodeQLoss",
    "ReinforceLoss",
    "ScaledQMixer",
    "Updater",
]
