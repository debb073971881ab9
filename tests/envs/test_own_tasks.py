"""What real tasks have: other kinds of action, images, teams, slowness and faults."""

import shutil
from pathlib import Path

import psutil
import pytest
import torch
from support import PAIRS, assert_same_run, build, collected, small
from torch.distributions import Normal
from torch.testing import assert_close
from torchrl.envs.utils import check_env_specs

from commrl import envs
from commrl.core import keys
from commrl.core.errors import InputError, TaskError
from commrl.envs.outside import serial
from commrl.envs.outside.copies import Workers
from commrl.envs.outside.observations import Flattener
from commrl.pipelines.learning import EpisodeQLoss, ReinforceLoss, ScaledQMixer, critic_for
from commrl.pipelines.learning.playing import play
from commrl.pipelines.run import RunFolder
from commrl.recipes import api

pytest.importorskip("vmas"), pytest.importorskip("mpe2")
BRIEF = {"eval.points": 1, "eval.episodes": 128}


@pytest.fixture(autouse=True)
def beside_the_users_module(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("own_tasks.py"), tmp_path)
    monkeypatch.chdir(tmp_path)


def train(method, task, *settings):
    return api.train(method, f"own_tasks:{task}", BRIEF, *settings, out=method, quiet=True)


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize(
    ("task", "options", "action"),
    [
        ("Dials", {}, (2, 2)),
        ("Locks", {}, (2, 7)),
        ("Spot", {}, (2,)),
        ("batched_torchrl", {}, (2, 5)),
        ("single_torchrl", {}, (2,)),
        ("single_torchrl", {"categorical": False}, (2,)),
        ("beacon_scenario", {"discrete": True, "agents": 3}, (3,)),
    ],
)
def test_specs_hold(task, options, action):
    env = envs.make(f"own_tasks:{task}", 3, **options)
    check_env_specs(env, break_when_any_done=False)
    assert env.rand_action()[keys.ACTION].shape == (3, *action)


def test_a_torchrl_environment_steps_as_it_does_alone():
    from own_tasks import batched_torchrl

    ours, alone = envs.make("own_tasks:batched_torchrl", 3, seed=1), batched_torchrl(3)
    ours.reset()
    alone.set_seed(int(torch.randint(2**31, (1,), generator=torch.Generator().manual_seed(1))))
    theirs = alone.reset()
    for _ in range(4):
        action = ours.rand_action()[keys.ACTION]
        # Groups come in TorchRL's order. The speaker's last three values are from 0 to 1.
        listener, speaker = action.split(1, 1)
        theirs["speaker", "action"] = torch.cat([speaker[..., :2], (speaker[..., 2:] + 1) / 2], -1)
        theirs["listener", "action"] = listener[..., :2]
        now, theirs = ours.advance(action), alone.step(theirs)["next"]
        assert_close(now[keys.OBSERVATION][:, :1], theirs["listener", "observation"])
        assert_close(now[keys.OBSERVATION][:, 1:, :3], theirs["speaker", "observation"])
        assert_close(now[keys.REWARD][:, :1], theirs["listener", "reward"])
    assert now[keys.DONE].all()


def test_the_gaussian_head_scores_only_the_values_that_an_agent_has():
    _, _, policy, episodes = collected(
        "commnet", "vmas/simple_speaker_listener", {"env.horizon": 3}
    )
    wanted = [keys.ACTION_MEAN, keys.ACTION_SCALE, keys.LOG_PROB, keys.ENTROPY]
    mean, scale, log_prob, entropy = policy.unroll(episodes, wanted).values()
    normal, used = Normal(mean, scale), episodes[keys.ACTION_MASK]
    assert used[0, 0].sum(-1).tolist() == [5, 2]
    assert_close(log_prob, (normal.log_prob(episodes[keys.ACTION]) * used).sum(-1, True))
    assert_close(entropy, (normal.entropy() * used).sum(-1, True))
    assert_close(log_prob, episodes[keys.LOG_PROB])


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("Dials", {"frames": 4000}),
        ("Locks", {"frames": 4000}),
        ("Locks", {"frames": 2000, "learner": "vdn"}),
    ],
)
@pytest.mark.thorough
def test_other_kinds_of_action_are_learned(task, settings):
    assert train("silent", task, settings)["return"] > 0.85  # chance is at most 0.5


@pytest.mark.thorough
def test_a_picture_is_shrunk_read_and_told_to_another_agent():
    env = envs.make("own_tasks:Spot", image_side=16)
    seen = env.reset()[keys.OBSERVATION][0]
    assert env.task.image == (16, 12, 3) and seen[:, -2:].tolist() == [[0, 1], [1, 0]]
    assert seen[0, :-2].view(16, 12, 3).sum((0, 1)).tolist() == [0, 4, 0] and not seen[1, :-2].any()
    assert train("commnet", "Spot", {"frames": 3000, "env.image_side": 16})["return"] > 0.85


def test_a_table_is_never_shrunk_as_an_image():
    flat, row = Flattener([[(100, 20)]], side=48), torch.empty(2000)
    flat.write(0, [torch.arange(2000.0).view(100, 20)], row)
    assert flat.image is None and row.tolist() == list(range(2000))


def test_a_torchrl_environment_draws_apart_from_the_policy(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples")
    Path("sums.py").write_text(
        "import plain_torchrl\ndef make(num_envs):\n"
        "    plain_torchrl.ENVS = num_envs\n    return plain_torchrl.Sums()"
    )
    seen = []
    for seed in (0, 1):
        env, before = envs.make("sums:make", 3, seed=4), torch.manual_seed(seed).get_state()
        seen.append(env.reset()[keys.OBSERVATION])
        assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(*seen) and seen[0].std() > 0


def test_a_torchrl_class_is_given_its_batch_size(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples")
    Path("sized.py").write_text(
        "import plain_torchrl\nclass Sized(plain_torchrl.Sums):\n"
        "    def __init__(self, num_envs):\n"
        "        plain_torchrl.ENVS = num_envs\n        super().__init__()"
    )
    assert len(envs.make("sized:Sized", 3).reset()[keys.OBSERVATION]) == 3


@pytest.mark.parametrize(("learner", "channel"), [("mappo", "own"), ("qmix", "shared")])
@pytest.mark.thorough
def test_each_team_learns_its_own_policy(learner, channel):
    summary = train(
        "commnet", "Spies", {"learner": learner, "channel.teams": channel, "frames": 1200}
    )
    assert summary["team_return/0"] > 0.95 and summary["team_return/1"] > 0.95


@pytest.mark.parametrize("channel", ["own", "shared"])
@pytest.mark.parametrize(("method", "learner"), [p for p in PAIRS if p[1] in ("qmix", "reinforce")])
def test_a_rival_is_heard_only_on_a_shared_channel_and_never_trained(method, learner, channel):
    settings = {
        "learner": learner,
        "channel.teams": channel,
        "gate.kind": "open",
        "pg.critic": "central",
    }
    task = {"env.prey_is_agent": True, "env.horizon": 4, "train.guess_state": 0}
    config, env, policy, episodes = collected(method, "predator-prey/easy", settings, task)
    assert env.teams == [0, 0, 0, 1]

    changed = episodes.clone()
    changed[keys.OBSERVATION]["value"][:, :, 3] += 1
    before, after = (
        policy.unroll(e, [policy.head])[policy.head][:, :, :3] for e in (episodes, changed)
    )
    assert torch.equal(before, after) == (channel == "own" or method == "silent")

    if config.value_based:
        loss = EpisodeQLoss(policy, ScaledQMixer(env, 4), config.train, config.q)
    else:
        loss = ReinforceLoss(policy, config.train, config.pg, critic_for(config, env))
    changed = episodes.clone()
    changed[keys.after(keys.REWARD)][:, :, 3] = torch.randn(len(episodes), episodes.shape[1], 1)
    weights = {name: w for name, w in loss.named_parameters() if w.requires_grad}
    gradients = []
    for batch in (episodes, changed):
        total = sum(value for name, value in loss(batch).items() if name.startswith("loss"))
        gradients.append(torch.autograd.grad(total, list(weights.values()), materialize_grads=True))
    moved = {name for name, a, b in zip(weights, *gradients, strict=True) if not torch.equal(a, b)}
    assert moved and all(".copies.1." in n or n.startswith(("mixer.1", "critic.1")) for n in moved)


def test_each_teams_gate_keeps_the_rate_and_its_synchrony_sums_to_zero():
    settings = {"env.horizon": 5, "env.num_good": 2, "train.envs": 64}
    task = "pettingzoo/mpe2.simple_tag_v4"
    _, env, policy, episodes = collected("immac", task, settings, {"gate.rate": 0.2})
    for _ in range(3):  # who speaks changes what is news, so the threshold settles in a few rounds
        policy.adapt(episodes)
        episodes = play(env, policy, explore=True)
    assert env.teams == [0, 0, 0, 1, 1]
    for team in episodes[keys.SEND_RATE].split(3, -2):
        assert team.mean() == pytest.approx(0.2, abs=0.07)
    for team in collected("gin", task, settings, {"train.envs": 4})[3][keys.SYNCHRONY].split(3, -2):
        assert team.any() and team.sum(-2).abs().max() < 1e-5


def test_teams_can_be_given():
    assert envs.make("own_tasks:Spies").teams == [0, 0, 1, 1]
    assert build("gin", "own_tasks:Spies", {"env.teams": "[0, 1, 2, 0]"})[2].teams == 3
    with pytest.raises(InputError, match=r"env.teams must .* blue_0, blue_1"):
        envs.make("own_tasks:Spies", teams=[0, 2, 2, 0])


@pytest.mark.thorough
def test_a_slow_task_moves_to_workers_and_gives_the_same_run(monkeypatch, capfd):
    monkeypatch.setattr(serial, "usable_cores", lambda: 2)
    settings = small("immac", "own_tasks:Broken"), {"frames": 60, "env.pause": 0.002}
    _, env, _ = build("silent", "own_tasks:Broken", *settings)
    env.rollout(3), env.rollout(3)
    assert not isinstance(env.task._copies, Workers)  # starting them would cost more than that did
    monkeypatch.setattr(serial, "STARTING", 0)
    capfd.readouterr(), env.rollout(3)
    assert isinstance(env.task._copies, Workers) and len(psutil.Process().children()) >= 2
    assert "chatter" not in capfd.readouterr().out  # standard output is for results
    env.close()
    for workers in (0, 2):
        api.train(
            "immac",
            "own_tasks:Broken",
            *settings,
            {"env.workers": workers},
            out=str(workers),
            quiet=True,
        )
    assert_same_run(Path("0"), Path("2"))


FAULTS = {
    "raises": r"in step\(\): KeyError\('wheel'\) at .*own_tasks.py, line \d+",
    "hangs": "no answer within 2 s.*--env.timeout",
    "not-a-number": "the observation of right holds nan",
    "shape": r"the observation of right has shape \(5,\), but its space has \(2,\)",
    "absent": "right is in `agents` but got no observation",
    "infinite": "the reward of left holds inf",
    "text": "the reward of left is 'much'",
    "mask": "the action_mask of left has 3 entries, not 2",
    "stranger": "ghost is in `agents` but not `possible_agents`",
    "exits": "its process ended with status 3",
}


@pytest.mark.parametrize(
    ("fault", "workers"),
    [(fault, 0) for fault in FAULTS if fault != "exits"]
    + [(f, 2) for f in ("raises", "hangs", "exits")],
)
@pytest.mark.thorough
def test_a_fault_is_named_and_leaves_the_checkpoint_and_no_worker(fault, workers):
    before = set(psutil.Process().children())
    settings = {
        "env.fault": fault,
        "env.after": 60,  # steps of one copy, past those of trying it out
        "env.workers": workers,
        "log.checkpoint_seconds": 0,
    }
    settings |= {"frames": 9999, "eval.points": 1} | (
        {"env.timeout": 2} if fault == "hangs" else {}
    )
    with pytest.raises(TaskError, match=f"own_tasks:Broken.*{FAULTS[fault]}.*checkpoint is kept"):
        train("silent", "Broken", small("silent", "own_tasks:Broken"), settings)
    assert RunFolder("silent").read_checkpoint()["history"]["frames"] == 60 * 6
    assert set(psutil.Process().children()) <= before


def test_an_episode_that_never_ends_gets_a_stated_horizon_or_the_given_one():
    settings = {"env.fault": "endless"}, {"train.envs": 1, "frames": 5, "eval.episodes": 4}
    assert envs.make("own_tasks:Broken", fault="endless").horizon == 1000
    assert train("commnet", "Broken", *settings, {"env.horizon": 5})["length"] == 5


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize("task", ["batched_torchrl", "masked_torchrl", "counted_torchrl"])
def test_a_time_limit_behind_torchrls_wrappers_ends_no_life(task):
    env = envs.make(f"own_tasks:{task}", 2)
    last = env.rollout(9)["next"][:, -1]
    assert last[keys.TRUNCATED].all() and not last[keys.TERMINATED].any()
    assert last[keys.ALIVE].all() and env.horizon == 4


def test_a_binary_actions_mask_forces_or_frees_each_value():
    legal = envs.make("own_tasks:Switches", 1).reset()[keys.ACTION_MASK]
    assert legal[0, 0].int().tolist() == [1, 1, 0, 1, 1, 0]


def test_footballs_sides_are_two_teams():
    sides = {"ai_red_agents": False, "n_blue_agents": 2, "n_red_agents": 2}
    assert envs.make("vmas/football", 1, **sides).teams == [0, 0, 1, 1]
