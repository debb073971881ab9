import os
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

# Nothing in the suite may contact W&B's or onnxruntime's servers.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
torch.set_num_threads(1)

ROOT = Path(__file__).parents[1]
DEADLINE = os.environ.get("THOROUGH_UNTIL")  # a Unix time, after which no thorough test starts


def pytest_collection_modifyitems(items):
    """Under a deadline: each thorough test's first case, then each one's second, and so on."""
    if DEADLINE:
        cases = Counter()

        def turn(item):
            cases[item.path, item.originalname] += bool(item.get_closest_marker("thorough"))
            return cases[item.path, item.originalname]

        items.sort(key=turn)


def pytest_runtest_setup(item):
    if DEADLINE and item.get_closest_marker("thorough") and time.time() > float(DEADLINE):
        pytest.skip("this machine had no time left for it")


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
