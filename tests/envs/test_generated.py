"""Generated environments through every adapter that can carry them, against their bare rules."""

import numpy as np
import pytest
import torch

from commrl import envs
from commrl.core import keys

pytest.importorskip("pettingzoo"), pytest.importorskip("vmas")
from generated import Rules, counts  # noqa: E402

SIMPLE = {"plain": True, "together": True}
ADAPTERS = [
    ("Parallel", {}, {}),
    ("Parallel", {}, {"workers": 1}),
    ("Turns", {"turns": True, "together": True}, {}),
    ("Listed", {}, {}),
    ("Listed", {"together": True}, {}),
    ("keyed", {}, {}),
    ("PyMARL", SIMPLE, {}),
    ("wrapped", {"plain": True}, {}),
    ("wrapped", SIMPLE | {"turns": True}, {}),
    ("serial", SIMPLE, {}),
    ("scenario", SIMPLE, {"discrete": True}),
]
COPIES = 3


def check_step(env, now, row, rules, factory):
    living, over = rules.living(), not rules.living()
    just_now = [slot for slot in range(rules.count) if rules.time == rules.last[slot]]
    stopped = [slot for slot in just_now if rules.cut[slot] and factory != "scenario"]

    def slots(key):
        return now[key][row].flatten().nonzero().flatten().tolist()

    assert now[keys.DONE][row].item() == over
    assert now[keys.TRUNCATED][row].item() == (over and bool(stopped))
    assert slots(keys.AGENT_TERMINATED) == [slot for slot in just_now if slot not in stopped]
    assert slots(keys.AGENT_TRUNCATED) == ([] if over else stopped)
    if stopped or not over:
        assert slots(keys.ALIVE) == (living or stopped)
    for slot in {*living, *stopped}:
        assert now[keys.OBSERVATION][row, slot, :3].tolist() == rules.seen(slot).tolist()
    for slot in living:
        masks = now[keys.ACTION_MASK][row, slot].view(env.task.action_parts or 1, -1)
        for mask, legal in zip(masks, rules.legal(slot), strict=False):
            allowed = np.flatnonzero(legal).tolist() if slot in rules.acting() else [0]
            assert mask.nonzero().flatten().tolist() == allowed


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize(("factory", "kind", "options"), ADAPTERS)
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_returns_lengths_masks_and_ends_are_the_raw_environments(factory, kind, options, whole):
    slower = {"serial": 6, "wrapped": 3}  # TorchRL's own steps take most of these cases' time
    for design in range(12 if whole else 2 if options.get("workers") else slower.get(factory, 12)):
        env = envs.make(f"generated:{factory}", COPIES, design, design=design, **kind, **options)
        games = [Rules(design, **kind) for _ in range(COPIES)]
        assert env.teams == [0] * games[0].count
        for _ in range(2):
            now = env.reset()
            for row, rules in enumerate(games):
                rules.start(int(now[keys.OBSERVATION][row, 0, 0]))
                check_step(env, now, row, rules, factory)
            while (running := torch.tensor([bool(rules.living()) for rules in games])).any():
                action = env.rand_action()[keys.ACTION]
                now = env.advance(action, running)
                for row in running.nonzero().flatten().tolist():
                    rules, chosen = games[row], action[row].view(games[row].count, -1).tolist()
                    own = [
                        [x + first for x, (_, first) in zip(each, counts(space), strict=False)]
                        for each, space in zip(chosen, rules.acts, strict=True)
                    ]
                    before, paid = rules.living(), rules.play(own)
                    if factory == "wrapped":  # which pays nobody who has left
                        paid = [x * (slot in before) for slot, x in enumerate(paid)]
                    assert now[keys.REWARD][row].flatten().tolist() == paid
                    check_step(env, now, row, rules, factory)
        env.close()
