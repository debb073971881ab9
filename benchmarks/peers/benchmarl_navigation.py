"""BenchMARL's MAPPO on VMAS navigation, with its default settings.

It needs an environment with `pip install benchmarl vmas`. Arguments: FRAMES SEED.
"""

import sys
import tempfile
import time

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

frames, seed = map(int, sys.argv[1:])
torch.set_num_threads(1)


class Score(Callback):
    def on_evaluation_end(self, rollouts):
        returns = [steps["next", "agents", "reward"].sum(0).mean() for steps in rollouts]
        score = torch.stack(returns).mean().item()
        done = self.experiment.total_frames
        print(f"\nframes {done} return {score:.3f} CPU s {time.process_time():.0f}", flush=True)


with tempfile.TemporaryDirectory() as folder:
    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames, config.evaluation_episodes = frames, 512
    config.evaluation_interval = 60_000
    config.loggers, config.render, config.save_folder = [], False, folder
    task, model = VmasTask.NAVIGATION.get_from_yaml(), MlpConfig.get_from_yaml()
    Experiment(task, MappoConfig.get_from_yaml(), model, seed, config, callbacks=[Score()]).run()
