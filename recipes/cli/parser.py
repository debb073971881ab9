"""The command line's grammar. It imports nothing heavy, so `commrl --help` is instant."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from commrl.core.errors import InputError, unknown_name
from commrl.core.settings import Flag
from commrl.recipes.papers import STUDIES

COMMANDS = {
    "list": "show the methods, learners and tasks",
    "train": "train a method on a task",
    "resume": "finish or extend a run",
    "eval": "score a run's last checkpoint",
    "analyse": "measure what a run's messages do and say, or those of each run in a study",
    "attack": "set liars on a frozen team and report the damage",
    "render": "draw an episode: who speaks, who listens and who is distrusted",
    "export": "write an agent as ONNX and torch.export models",
    "frontier": "find a run's best return at each of a range of bit budgets",
    "sweep": "train a study of methods × tasks × seeds × settings",
    "tune": "search for each method's settings in a study, and sweep the winners",
    "report": "turn a study, or any folder of runs, into tables, figures and a page",
    "reproduce": "sweep and report one of the papers' experiments",
}
TRAIN_OPTIONS = ("--help", "--quiet", "--out", "--config", "--recipe")
EXAMPLES = """examples:
  commrl train immac blocker
  commrl train gin predator-prey/easy-competitive --seed 1 --out runs/gin
  commrl train immac beacon --gate.rate 0.1
  commrl train immac beacon --help      every setting, with its value for that run
  commrl eval runs/gin --channel.loss 0.3 --json
  commrl analyse runs/gin
  commrl attack runs/gin --defence.reliability true --out runs/attack
  commrl sweep study.toml --out studies/first && commrl report studies/first
  commrl reproduce gin-adversary --out studies/adversary
"""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse(argv: list[str]) -> argparse.Namespace:
    """Read a command. Its `settings` are the flags that change a setting, by name."""
    command, *words = argv or ["--help"]
    if command not in COMMANDS and not command.startswith("-"):
        raise unknown_name("command", command, COMMANDS)
    rest, settings, remaining = [], {}, iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if not _is_setting(command, flag):
            rest.append(word)
            continue
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{flag} needs a value")
        settings[flag.removeprefix("--")] = Flag(value)
    return _grammar().parse_args([command, *rest], argparse.Namespace(settings=settings))


def _is_setting(command: str, flag: str) -> bool:
    if command == "train":
        return flag.startswith("--") and flag not in TRAIN_OPTIONS
    return (
        command in ("eval", "analyse", "attack", "render", "export", "frontier")
        and flag.startswith("--")
        and "." in flag
    )


def _grammar() -> Parser:
    description = "Train teams of agents that learn what to say, when, and whom to believe."
    parser = Parser(prog="commrl", description=description, epilog=EXAMPLES)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    (
        _,
        train,
        resume,
        evaluate,
        analyse,
        attack,
        render,
        export,
        frontier,
        sweep,
        tune,
        report,
        reproduce,
    ) = (
        commands.add_parser(name, help=text, description=text, add_help=name != "train")
        for name, text in COMMANDS.items()
    )

    train.usage = "commrl train METHOD TASK [options] [--SECTION.FIELD VALUE ...]"
    train.set_defaults(format_help=train.format_help)
    train.add_argument("method", nargs="?", metavar="METHOD", help="see `commrl list`; or FILE.py")
    train.add_argument("task", nargs="?", metavar="TASK", help="see `commrl list`")
    train.add_argument("-h", "--help", action="store_true", help="show this and every setting")
    train.add_argument("--learner", metavar="L", help="default: the best for the method and task")
    train.add_argument(
        "--preset", metavar="P", help="paper: its paper's settings; general: none for the task"
    )
    train.add_argument("--init", metavar="DIR", help="start from this run's trained team")
    train.add_argument(
        "--config", type=Path, metavar="FILE", help="TOML settings; flags win over it"
    )
    train.add_argument("--out", metavar="DIR", help="a new or empty folder; default: under runs/")

    evaluate.epilog = analyse.epilog = attack.epilog = render.epilog = export.epilog = (
        "--SECTION.FIELD VALUE changes the env, channel, liars, faults, defence or eval settings:\n"
        "--channel.loss 0.3. `commrl train --help` lists them."
    )
    for opener in (resume, evaluate, analyse, attack, render, export, frontier):
        opener.add_argument("folder", metavar="DIR", help="a run folder")
        opener.add_argument(
            "--task", metavar="M:F", help="your own task, which the run was made on"
        )
    resume.add_argument(
        "--frames", metavar="N", help="a larger budget; schedules are not stretched"
    )
    resume.add_argument("--device", metavar="D", help="default: the run's")
    resume.add_argument("--threads", metavar="N", help="default: the run's")
    evaluate.add_argument(
        "--episodes", metavar="N", help="default: as in the run's last evaluation"
    )
    evaluate.add_argument(
        "--beside",
        nargs="+",
        default=(),
        metavar="M",
        help="random-play, heuristic or a scripted FILE.py",
    )
    analyse.add_argument("--episodes", metavar="N", help="default: 512, or the run's if fewer")
    for scorer in (evaluate, analyse):
        scorer.add_argument(
            "--seed", metavar="S", help="picks the episodes; default: the run's seed"
        )
        scorer.add_argument("--device", metavar="D", default="cpu", help="default: cpu")
        scorer.add_argument("--json", action="store_true", help="print one JSON object")
    analyse.add_argument("--with", dest="partner", metavar="DIR2", help="a run to mix teams with")
    analyse.add_argument("--team", metavar="I", type=int, default=0, help="of rivals; default: 0")
    analyse.add_argument("--out", metavar="DIR3", help="default: analysis/ in the run's folder")
    attack.add_argument("--liars", metavar="F", default=1, help="how many lie; default: 1")
    attack.add_argument(
        "--out", metavar="DIR2", required=True, help="new, or that of a stopped attack"
    )
    attack.add_argument("--frames", metavar="N", help="a learned liar's budget; default: 200000")
    attack.add_argument("--seed", metavar="S", help="default: the run's")
    attack.add_argument("--device", metavar="D", default="cpu", help="default: cpu")
    render.add_argument("--out", metavar="FILE.gif", required=True)
    render.add_argument("--seed", metavar="S", help="picks the episode; default: the run's seed")
    export.add_argument("--c", action="store_true", help="also write a C library, and check it")
    for writer in (export, frontier):
        writer.add_argument("--out", metavar="DIR2", required=True, help="a new or empty folder")
    frontier.add_argument("--device", metavar="D", default="cpu", help="default: cpu")

    for reader in (sweep, tune):
        reader.add_argument("study", metavar="STUDY.toml", help="needs methods, tasks and seeds")
        reader.add_argument("--size", metavar="NAME", help="one of the study's; default: its first")
    tune.add_argument("--trials", metavar="N", help="for each method and task; default: 16")
    reproduce.add_argument("study", metavar="NAME", choices=STUDIES, help=", ".join(STUDIES))
    reproduce.add_argument("--size", choices=("quick", "paper"), help="default: quick")
    for sweeper in (sweep, tune, reproduce):
        option = sweeper.add_argument
        option("--out", metavar="DIR", required=True, help="new, or that of an earlier sweep")
        option("--workers", metavar="N", type=int, help="runs at once; default: all that fit")
        option("--device", metavar="D", help="cuda uses every GPU; default: the study's")
        option("--ray", metavar="ADDRESS", help="train on this Ray cluster")
    report.add_argument("folder", metavar="DIR", help="a study, or any folder of runs")
    option = report.add_argument
    option(
        "--config", type=Path, metavar="FILE", help="TOML with a [report] table; flags win over it"
    )
    option("--baseline", metavar="NAME", help="default: the study's, or silent")
    option("--methods", nargs="+", metavar="NAME", help="those to show, in order")
    option("--tasks", nargs="+", metavar="NAME", help="those to show, in order")
    option("--rename", nargs=2, action="append", metavar=("OLD", "NEW"), help="a method or a task")
    option("--metric", metavar="NAME", help="any column of metrics.csv; default: the return")
    option("--best", choices=("highest", "lowest"), help="default: as is usual for the metric")
    option(
        "--choose-on", nargs="+", type=int, metavar="SEED", help="these pick each method's setting"
    )
    option("--correction", choices=("holm", "none"), help="for many comparisons; default: holm")
    option("--width", metavar="INCHES", help="of figures; default: 3.25, a column of two")

    for command in (train, resume, evaluate, analyse, attack, render, export, frontier):
        command.add_argument(
            "--recipe", metavar="FILE", help="your own parts() or train(), in Python"
        )
    for command in (train, resume, attack, frontier, sweep, tune, reproduce):
        command.add_argument("--quiet", action="store_true", help="show no progress")
    return parser
