"""The services of a run: evaluation, metrics, checkpoints and its folder."""

from commrl.pipelines.run.evaluation import evaluate
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.run.run import Run

__all__ = ["Run", "RunFolder", "evaluate"]
