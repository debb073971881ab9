import os
from pathlib import Path

import pytest
import torch

# Nothing in the suite may contact W&B's or onnxruntime's servers.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
torch.set_num_threads(1)

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def reference():
    folder = ROOT.parent / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the recordings of the original tasks (../shared/reference) are absent")
    return folder
