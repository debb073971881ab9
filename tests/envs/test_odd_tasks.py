"""Right answers on environments as people write them, or an error that names the cause."""

import json
import sys

import pytest
from support import build, collected, train_small
from torch.testing import assert_close

from commrl import envs
from commrl.core import keys
from commrl.core.errors import CommrlError, InputError
from commrl.pipelines.learning.advantage import advantages
from commrl.recipes import api
from commrl.recipes.cli.main import main

pytest.importorskip("vmas"), pytest.importorskip("pettingzoo")
import odd_tasks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
TINY = ["--frames", "1", "--train.envs", "2", "--eval.episodes", "4"]
GREEDY = {"eval.greedy": False}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(task, settings=None, out="run"):
    task = task if "/" in task else f"odd_tasks:{task}"
    return train_small("commnet", task, {"frames": 1}, settings or {}, out=out)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        *((name, {}) for name in ("AllKey", "OneFlag", "MisleadingLimit", "MaskBesideSpace")),
        *((name, {}) for name in ("Nested", "NestedBoxes", "WholeBox", "NarrowBox", "NoSeed")),
        *((name, {}) for name in ("SpaceAfterReset", "serial", "Pair", "Runner")),
        ("parallel", {}),
        ("torchrl", {"inner": "WholeBox"}),
        ("Pair", {"reward": 1.0}),
        ("Arms", {"masked": True, "commrl_horizon": 4}),
    ],
)
@pytest.mark.thorough
def test_every_step_is_paid_and_counted(task, options):
    sizes = {"train.envs": 2, "eval.episodes": 2, "eval.greedy": False}
    summary = train(task, {"env": options} | sizes)
    assert (summary["return"], summary["length"]) == (4, 4)


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("WrongKeys", {}, r"rewards have the keys \[0, 1\], but its agents are \['ann', 'bo'\]"),
        ("FourValues", {}, "gave 4 values.*old Gym"),
        ("OldReset", {}, r"must return \(observations, infos\)"),
        ("NoLastSight", {}, "ann was truncated, but got no last observation"),
        ("NoRoster", {}, "needs `possible_agents`"),
        ("RLlib", {}, "an RLlib MultiAgentEnv"),
        ("MixedAction", {}, "ann acts in .* mixes choices"),
        ("Pair", {"reward": [1, 2, 3]}, "3 rewards for 2 agents"),
        ("Arms", {"paid": [3, 5]}, r"the reward of right has shape \[3, 5\]"),
        ("Arms", {"jionts": 3}, "did you mean 'joints'"),
        ("Deaf", {"speed": 3}, "takes no options, but got env.speed"),
        ("Four", {"discrete": True}, "env.discrete was given"),
        ("Four", {"image_side": 20}, "env.image_side was given"),
        ("vmas/navigation", {"n_agnts": 3}, "n_agnts.*not used"),
        ("gymnasium/CartPole-v1", {}, "do not tell its agents apart"),
        ("gymnasium/Foraging-1x1-v3", {}, "gymnasium/PACKAGE:ID"),
    ],
)
def test_a_refusal_names_its_cause_and_no_line_of_ours(task, options, cause):
    with pytest.raises(CommrlError, match=cause) as caught:
        train(task, {"env": options})
    assert "outside/" not in str(caught.value)


@pytest.mark.parametrize(("task", "options"), [("Relay", {}), ("torchrl", {"use_mask": True})])
@pytest.mark.thorough
def test_a_turn_based_game_is_learned(task, options):
    options = options | ({"inner": "Relay"} if options else {})
    task = f"odd_tasks:{task}"
    settings = {"env": options, "frames": 1000, "eval.episodes": 8, "eval.points": 1}
    assert api.train("commnet", task, settings, out="run", quiet=True)["return"] == 1


def test_a_task_keeps_its_own_length_however_long():
    env = envs.make("odd_tasks:Long")
    assert env.task.usual_steps == 1100 and env.horizon > 1100
    assert envs.make("pettingzoo/mpe2.simple_spread_v4", max_cycles=1200).horizon == 1200


def test_a_factorys_own_options_reach_it_as_typed_and_survive_storage(tmp_path, capsys):
    (tmp_path / "a.toml").write_text('[env]\nlevel = "4.10"\n[env.config]\nlane-width = "7"')
    flags = "--env.horizon 9 --env.name 007 --env.seed 3 --env.teams 2 --env.device gpu"
    command = ["train", "silent", "odd_tasks:Inherited", "--config", "a.toml", *flags.split()]
    assert main([*command, "--env.config.cars", "[1]", *TINY, "--out", "run"]) == 0
    expected = {"name": "007", "seed": 3, "level": "4.10", "teams": 2, "device": "gpu"}
    expected["config"] = {"lane-width": "7", "cars": [1]}
    assert odd_tasks.Options.given == expected
    odd_tasks.Options.given.clear(), capsys.readouterr()
    evaluate = ["eval", "run", "--task", "odd_tasks:Inherited", "--json"]
    assert main([*evaluate, "--env.level", '"7"']) == 0
    assert json.loads(capsys.readouterr().out)["return"] == 9
    assert odd_tasks.Options.given == expected | {"level": "7"}
    assert api.evaluate("run", {"env.commrl_horizon": 5}, task=evaluate[3])["return"] == 5


def test_a_scenarios_own_options_reach_make_world():
    summary = train("Arms", {"env": {"horizon": 2, "seed": 3, "max_steps": 2}} | GREEDY)
    assert (summary["return"], summary["success"], summary["info/heat"]) == (2 * 5, 1, 2)


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [("Arms", {}, 100), ("TimedArms", {}, 130), ("TimedArms", {"max_steps": 7}, 7)],
)
def test_a_scenario_may_declare_its_limit(name, options, steps):
    assert envs.make(f"odd_tasks:{name}", 1, **options).horizon == steps


def test_vmass_own_options_and_many_action_dimensions():
    forms = dict.fromkeys(["dict_spaces", "terminated_truncated", "clamp_actions"], True)
    env = envs.make("vmas/navigation", 2, multidiscrete_actions=True, **forms)
    assert env.task.action_parts == 2 and env.rollout(2)[keys.after(keys.REWARD)].isfinite().all()
    options = {"env": {"joints": 13, "max_steps": 4}, "learner": "qmix"}
    assert build("silent", "odd_tasks:Arms", options)[1].n_actions == 13 * 3
    assert train("Arms", options)["return"] == 4


@pytest.mark.parametrize("task", ["OwnLimit", "torchrl"])
@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.thorough
def test_an_agents_own_time_limit_is_bootstrapped_from_its_last_observation(task, bootstrap):
    options = {"inner": "OwnLimit", "use_mask": True} if task == "torchrl" else {}
    settings = {"train": {"bootstrap": bootstrap, "gamma": 0.5}, "model.agent_id": False}
    config, _, policy, episodes = collected(
        "silent", f"odd_tasks:{task}", settings, {"env": options}
    )
    assert not episodes[keys.after(keys.AGENT_TERMINATED)].any()
    value = policy.unroll(episodes, [keys.VALUE])[keys.VALUE]
    # The two have seen the same so far, so bo's value at step 2 is ann's.
    _, target = advantages(episodes, value, config.train, config.pg)
    assert_close(target[:, 1, 0], 1 + 0.5 * bootstrap * value[:, 2, 1])
    policy._plans.clear()
    sparse = policy._plan([keys.VALUE], replay=True, sparse=True)
    packing = policy.packing(episodes)
    assert_close(packing.pad(sparse(packing)[keys.VALUE])[:, 2], value[:, 2])


@pytest.mark.parametrize(
    ("task", "success"),
    [("EarlySuccess", 1), ("IsSuccess", 1), ("PassingSuccess", 0), ("Four", None)],
)
def test_success_is_each_agents_last_word_or_no_figure(task, success, tmp_path, capsys):
    assert train(task)["success"] == success
    assert main(["eval", "run", "--task", f"odd_tasks:{task}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["success"] == success
    if success is None:
        assert main(["report", "run"]) == 0 and "nan" not in capsys.readouterr().out
        assert ",,," in (tmp_path / "run" / "report-scores.csv").read_text("utf-8-sig")


@pytest.mark.parametrize("learner", ["ippo", "qmix"])
def test_other_numbers_in_an_info_are_reported(learner):
    summary = train("Collisions", {"learner": learner})
    figures = {name: x for name, x in summary.items() if name.startswith("info/")}
    # Means over the two agents: bo reports 1, 2, 3 and 4.
    assert figures == {
        "info/collisions": 2,
        "info/collisions/sum": 5,
        "info/on/fuel": 0.5,
        "info/on/fuel/sum": 2,
    }


@pytest.mark.parametrize(
    ("task", "options"),
    [("WithState", {}), ("torchrl", {"inner": "WithState", "return_state": True})],
)
def test_a_nested_state_is_read(task, options):
    env = envs.make(f"odd_tasks:{task}", **options)
    assert env.rollout(2)["next", keys.STATE][0].tolist() == [[1, 5, 6], [2, 5, 6]]


@pytest.mark.parametrize(
    ("names", "pay", "teams"),
    [
        ("player_0 player_1", "zero-sum", [0, 1]),
        ("a b c", [1, 1, -1], [0, 0, 1]),
        ("red green blue", "own", [0, 0, 0]),
        ("red blue", "own", [0, 0]),
        ("alice bob eve", "own", [0, 0, 0]),
        ("red_0 red_1 blue_0 blue_1", "same", [0, 0, 0, 0]),
        ("redmelee_0 redranged_0 bluemele_0", "own", [0, 0, 1]),
        ("agent_0 adversary_0 adversary_1", "own", [0, 1, 1]),
    ],
)
def test_teams_follow_rewards_before_names(names, pay, teams):
    assert envs.make("odd_tasks:Sides", names=names.split(), pay=pay).teams == teams


@pytest.mark.parametrize("after", [0, 250])
def test_rewards_that_cancel_among_three_ask_for_teams(after, tmp_path, monkeypatch):
    options = {"names": ["a", "b", "c"], "pay": "zero-sum", "after": after}
    settings = {"env": options, "learner": "vdn", "frames": 900, "eval.points": 1}
    with pytest.raises(InputError, match=r"rewards of a, b, c cancel.*--env.teams '\[0, 1, 2\]'"):
        train("Sides", settings)
    assert envs.make("odd_tasks:Sides", teams=[0, 0, 0], **options).teams == [0, 0, 0]


def test_a_run_starts_by_saying_what_it_understood(capsys):
    assert main(["train", "silent", "odd_tasks:MaskBesideSpace", *TINY, "--out", "run"]) == 0
    assert capsys.readouterr().err.splitlines()[:7] == [
        "odd_tasks:MaskBesideSpace is a parallel PettingZoo environment with 2 agents",
        "  teams    1, since nothing sets them apart: ann, bo",
        "  spaces   ann, bo: observations of 7; actions: one of 3",
        "  horizon  none; episodes end by themselves, in random play within 4 steps",
        "  masks    `action_mask` in the observations",
        "  state    all agents' observations",
        "  success  none seen; reported only if an info has it",
    ]


@pytest.mark.parametrize(("task", "figure"), [("Runner", "info/luck"), ("GlobalDraws", "return")])
@pytest.mark.thorough
def test_an_evaluation_repeats_however_the_task_takes_its_seed(task, figure):
    summary, name = train(task, GREEDY), f"odd_tasks:{task}"
    assert summary["repeatable"] == (task == "GlobalDraws")
    for changes in ({}, {"env.workers": 1}):
        assert api.evaluate("run", changes, task=name)[figure] == summary[figure]
    assert api.evaluate("run", task=name, seed=1)[figure] != summary[figure]


def test_a_task_that_ignores_its_seed_is_not_called_paired(tmp_path, capsys):
    for method in ("silent", "commnet"):
        for seed in (1, 2):
            settings = {"frames": 1, "seed": seed} | GREEDY
            summary = train_small(method, "odd_tasks:Unseeded", settings, out=f"all/{method}{seed}")
            assert summary["repeatable"] is False
    assert main(["report", "all"]) == 0
    assert "its differences are not paired" in capsys.readouterr().out


def test_an_exported_agent_gives_nested_actions_and_stays_within_narrow_bounds():
    pytest.importorskip("onnxruntime")
    from commrl.pipelines.export.runtime import Spaces

    for task in ("Nested", "NestedBoxes", "NarrowBox"):
        env = envs.make(f"odd_tasks:{task}")
        manifest = {"spaces": env.task.spaces(), "actions": env.n_actions}
        manifest["stages"] = [{"inputs": {"observation": {"shape": [2]}}}]
        spaces = Spaces(json.loads(json.dumps(manifest)), 0, None)
        for action in (env.rand_action()[keys.ACTION][0, 0] for _ in range(9)):
            action = action.sign() if env.task.continuous else action
            assert getattr(odd_tasks, task).acts.contains(spaces.action(action.numpy()))


@pytest.mark.parametrize(
    ("task", "agents", "steps"),
    [("lbforaging:Foraging-2s-10x10-3p-3f-v3", 3, 50), ("rware:rware-tiny-2ag-v2", 2, 500)],
)
def test_the_fields_gymnasium_packages_run_by_id(task, agents, steps):
    pytest.importorskip(task.partition(":")[0])
    env = envs.make(f"gymnasium/{task}")
    assert (env.n_agents, env.horizon) == (agents, steps)
    summary = train(f"gymnasium/{task}", {"env.horizon": 20} | GREEDY)
    assert api.evaluate("run")["return"] == summary["return"] and summary["length"] == 20


SHARED_CASES = {
    "MaskedScenario --env.horizon 6 --env.discrete true --eval.greedy false": (0, 1),
    'OwnOptions --env.horizon 9 --env.name x --env.seed 3 --env.level "7"': (9, None),
    "EarlySuccess": (3, 1),
    "PyMARLActions": (4, None),
}
SIXES = "AllKey Plain Colours dict_state NarrowBox MaskOutsideSpace SpaceAfterReset NestedActions"
SHARED_CASES |= dict.fromkeys(f"{SIXES} NoSeed serial Tuples".split(), (6, None))


@pytest.mark.parametrize("case", SHARED_CASES)
@pytest.mark.thorough
def test_the_reported_cases(case, root, tmp_path, monkeypatch):
    if not (folder := root.parent / "shared" / "cases").is_dir():
        pytest.skip("the reported cases (../shared/cases) are absent")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert main(["train", "commnet", *f"tasks:{case}".split(), *TINY, "--out", "run"]) == 0
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["return"], summary["success"]) == SHARED_CASES[case]
