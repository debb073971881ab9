import numpy as np
import pytest
from PIL import Image, ImageColor
from support import build, train_small

from commrl.pipelines.render import drawing
from commrl.pipelines.render.recording import record
from commrl.pipelines.run import evaluate
from commrl.recipes.cli.main import main


@pytest.mark.parametrize(
    ("method", "task"),
    [
        ("silent", "spread"),
        ("immac", "blocker"),
        ("ic3net", "beacon"),
        ("gin", "predator-prey/medium"),
        ("tarmac", "traffic-junction/hard"),
    ],
)
def test_every_task_is_drawn_with_no_display(tmp_path, monkeypatch, method, task):
    monkeypatch.delenv("DISPLAY", raising=False)
    settings = {"frames": 1, "env.horizon": 3}
    settings |= {"env.add_rate": 1} if "traffic" in task else {}
    train_small(method, task, settings, out=tmp_path / "run")
    assert main(["render", str(tmp_path / "run"), "--out", str(tmp_path / "a.gif")]) == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 4
        gif.seek(3)
        world = np.asarray(gif.convert("RGB"), int)[60:350, :380]
    assert (np.abs(world - ImageColor.getrgb(drawing.AGENT)).max(-1) < 20).sum() > 30


def test_the_recording_is_the_evaluated_episode():
    settings = {"liars.count": 1, "liars.kind": "inflating", "gate.rate": 0}
    config, _, policy = build("immac", "beacon", settings)
    moments, scores = record(policy, config, 3), evaluate(policy, config, 1, 3)
    assert (moments[-1].earned, moments[-1].bits) == (scores["return"], 8 * scores["bits_per_step"])
    assert moments[0].speaks.tolist() == moments[0].liar.tolist() == [False, False, False, True]
    assert moments[0].attention[:3].tolist() == [[0, 0, 0, 1]] * 3


def test_distrust_shows_and_the_distrusted_are_not_heard():
    settings = {"liars.count": 1, "liars.kind": "random", "gate.kind": "open"}
    defence = {"defence.reliability": True, "defence.warmup": 2, "defence.rate": 0.05}
    config, _, policy = build("gin", "beacon", settings, defence)
    first = record(policy, config, 0)[0]
    assert (first.distrust[:3, 3] == 1).all() and not first.attention[:3, 3].any()
