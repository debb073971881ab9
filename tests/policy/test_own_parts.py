"""A researcher's own parts and recipes, with the mistakes that they make."""

import sys
from dataclasses import replace

import pytest
import torch
from support import build, train_small

from commrl.components import Chain, Part, to_agents
from commrl.core import keys
from commrl.core.errors import InputError, say_once
from commrl.pipelines.policy.link import connect
from commrl.recipes import api, immac

HEARD = [keys.received(keys.MESSAGE), keys.DELIVERED]
RECIPE = """
from dataclasses import replace
from commrl.components import RandomGate
from commrl.recipes import immac
from chosen import RATE

def parts(config, env):
    return replace(immac.parts(config, env), gate=RandomGate(getattr(config.own, "rate", RATE)))
"""


class Mine(Part):
    def __init__(self, reads, writes, function):
        super().__init__(reads, [writes])
        self.compute = function


def gate(function):
    return {"gate": Mine([keys.IMPORTANCE], keys.SENT, function)}


def receiver(function):
    return {"receiver": Mine(HEARD, keys.INBOX, function)}


def connected(swapped, settings=None, task="beacon"):
    config, env, _ = build("immac", task, settings or {})
    return connect(replace(immac.parts(config, env), **swapped), config, env)


@pytest.mark.parametrize(
    ("swapped", "cause"),
    [
        (gate(lambda x: x[..., 0] > 0), r"Mine wrote agents/sent as \[3, 4\]"),
        (gate(lambda x: (x > 0, x)), "one tensor for each key"),
        (gate(torch.sigmoid), "as 0 or 1"),
        (gate(lambda x: x > x.mean()), "mixes episodes"),
        (gate(lambda x: x >= x.amax(-2, keepdim=True)), "without the channel"),
        (receiver(lambda m, _: m.sum(-2)), "to_agents"),
        (receiver(lambda m, _: to_agents(m.sum(-2), 4).tile(2)), r"Mine wrote .* \[3, 4, 24\]"),
    ],
)
def test_a_faulty_part_is_named_as_the_policy_is_built(swapped, cause):
    with pytest.raises(InputError, match=cause):
        connected(swapped)


def test_an_aggregator_that_pools_receivers_is_refused_on_separate_links():
    with pytest.raises(InputError, match="without the channel"):
        connected(receiver(lambda m, _: m.mean(-3)), {"channel.loss": 0.1})


@pytest.mark.parametrize("settings", [{}, {"channel.loss": 0.1, "liars.count": 1}])
@pytest.mark.parametrize("task", ["beacon", "predator-prey/easy"])
def test_sound_parts_pass_and_a_reward_may_be_central(task, settings):
    sound = gate(lambda x: torch.rand_like(x) < x)
    sound |= receiver(lambda m, _: to_agents(m.amax(-2), m.shape[-2]))
    sound["listener"] = Mine([keys.IMPORTANCE], keys.BONUS, lambda x: x - x.mean(-2, keepdim=True))
    assert connected(sound, settings, task).writes(keys.BONUS)


@pytest.mark.parametrize(
    "draw",
    [torch.bernoulli, lambda x: (torch.distributions.Beta(1 + 9 * x, 2).sample() > 0.5).float()],
)
def test_a_drawn_straight_through_gate_passes(draw):
    chance, drawn = ("agents", "chance"), ("agents", "drawn")
    parts = Chain(
        Mine([keys.IMPORTANCE], chance, torch.sigmoid),
        Mine([chance], drawn, draw),
        Mine([drawn, chance], keys.SENT, lambda drawn, chance: drawn + (chance - chance.detach())),
    )
    assert connected({"gate": parts}).writes(drawn)


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """Two copies of one recipe, each beside its own helper."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    for rate in (0, 1):
        (tmp_path / str(rate)).mkdir()
        (tmp_path / str(rate) / "mine.py").write_text(RECIPE)
        (tmp_path / str(rate) / "chosen.py").write_text(f"RATE = {rate}")
    return tmp_path / "0/mine.py", tmp_path / "1/mine.py"


def train(out, recipe, settings=None):
    return train_small(
        "immac", "beacon", {"frames": 1}, settings or {}, out=out, recipe=recipe, quiet=True
    )


def test_a_recipe_gets_its_own_helpers_and_settings(tmp_path, recipes):
    rates = [train(tmp_path / f"run{i}", file)["send_rate"] for i, file in enumerate(recipes)]
    assert rates == [0, 1]
    assert train(tmp_path / "set", recipes[0], {"own.rate": 1})["send_rate"] == 1
    assert api.evaluate(tmp_path / "set", recipe=recipes[0])["send_rate"] == 1


def test_a_run_refuses_other_code_and_keeps_its_own(tmp_path, recipes):
    run, file = tmp_path / "run", recipes[1]
    train(run, file)
    file.write_text(f"# A comment is no change.{RECIPE}", newline="\r\n")
    assert api.evaluate(run, recipe=file)["send_rate"] == 1
    file.write_text(RECIPE.replace("RATE))", "0))"))
    with pytest.raises(InputError, match="not the code that"):
        api.resume(run, frames=200, recipe=file)
    assert api.resume(run, frames=200, recipe=run / "recipe.py", quiet=True)["send_rate"] == 1


def test_weights_that_get_no_gradient_are_pointed_out(tmp_path, caplog):
    (tmp_path / "hard.py").write_text(
        RECIPE.replace("from chosen import RATE", "").replace(
            'RandomGate(getattr(config.own, "rate", RATE))', "Hard()"
        )
        + """
from commrl.components import Projection
from commrl.core import keys

class Hard(Projection):
    def __init__(self):
        super().__init__(keys.IMPORTANCE, keys.SENT, 1, 1)

    def compute(self, x):
        return self.layer(x) > 0
"""
    )
    say_once.cache_clear()
    train(tmp_path / "run", tmp_path / "hard.py")
    assert "Hard's weights got no gradient" in caplog.text
