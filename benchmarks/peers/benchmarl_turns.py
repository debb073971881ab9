"""BenchMARL on VMAS navigation, taking turns. Arguments: mappo or qmix, and a device.

It needs an environment with `pip install benchmarl vmas`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from benchmarl.algorithms import MappoConfig, QmixConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig

sys.path.append(str(Path(__file__).parents[1]))
from turns import Turns

learner, device = sys.argv[1:]
ENVS, STEPS = 120, 100
torch.set_num_threads(1)
turns = Turns()


class TakingTurns(Callback):
    def on_train_end(self, training_td, group):
        turns(ENVS * STEPS)


with tempfile.TemporaryDirectory() as folder:
    config = ExperimentConfig.get_from_yaml()
    config.sampling_device = config.train_device = config.buffer_device = device
    config.max_n_frames, config.evaluation, config.create_json = 2 * 10**9, False, False
    config.loggers, config.render, config.save_folder = [], False, folder
    config.on_policy_n_envs_per_worker = config.off_policy_n_envs_per_worker = ENVS
    config.on_policy_collected_frames_per_batch = ENVS * STEPS
    config.off_policy_collected_frames_per_batch = ENVS * STEPS
    config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = 4, 3000
    config.off_policy_n_optimizer_steps, config.off_policy_train_batch_size = 4, 3200
    config.off_policy_memory_size = 1024 * STEPS
    actor, critic = GruConfig.get_from_yaml(), MlpConfig.get_from_yaml()
    actor.hidden_size, actor.mlp_num_cells, critic.num_cells = 64, [64], [64, 64]
    algorithm = (MappoConfig if learner == "mappo" else QmixConfig).get_from_yaml()
    task = VmasTask.NAVIGATION.get_from_yaml()
    experiment = Experiment(task, algorithm, actor, 0, config, critic, callbacks=[TakingTurns()])
    experiment.run()
