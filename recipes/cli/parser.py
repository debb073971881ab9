"""The command line's grammar. It imports nothing heavy, so `commrl --help` is instant."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from commrl.core.errors import InputError, unknown_name

COMMANDS = {
    "list": "show the methods, learners and tasks",
    "train": "train a method on a task",
    "resume": "finish or extend a run",
    "eval": "score a run's last checkpoint",
}
EXAMPLES = """examples:
  commrl train immac blocker
  commrl train gin predator-prey/easy-competitive --seed 1 --out runs/gin
  commrl train immac beacon --gate.rate 0.1
  commrl train immac beacon --help      every setting, with its value for that run
  commrl eval runs/gin --json
"""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse(argv: list[str]) -> argparse.Namespace:
    """Read a command. For `train`, `settings` holds the flags that change a setting."""
    parser = _grammar()
    if not argv:
        argv = ["--help"]
    if argv[0] not in COMMANDS and not argv[0].startswith("-"):
        raise unknown_name("command", argv[0], COMMANDS)
    if argv[0] != "train":
        return parser.parse_args(argv)
    rest, settings = split_settings(argv[1:])
    return parser.parse_args(["train", *rest], argparse.Namespace(settings=settings))


def split_settings(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take out each `--NAME VALUE` that is not one of `train`'s own options."""
    rest, settings, words = [], {}, iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if not word.startswith("--") or flag in (
            "--help",
            "--quiet",
            "--out",
            "--config",
            "--recipe",
        ):
            rest.append(word)
            continue
        if not equals and (value := next(words, "--")).startswith("--"):
            raise InputError(f"{flag} needs a value")
        settings[flag.removeprefix("--")] = value
    return rest, settings


def _grammar() -> Parser:
    description = "Train teams of agents that learn what to say, when, and whom to believe."
    parser = Parser(prog="commrl", description=description, epilog=EXAMPLES)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _, train, resume, evaluate = (
        commands.add_parser(name, help=text, description=text, add_help=name != "train")
        for name, text in COMMANDS.items()
    )

    train.usage = "commrl train METHOD TASK [options] [--SECTION.FIELD VALUE ...]"
    train.set_defaults(format_help=train.format_help)
    train.add_argument("method", nargs="?", metavar="METHOD", help="see `commrl list`")
    train.add_argument("task", nargs="?", metavar="TASK", help="see `commrl list`")
    train.add_argument("-h", "--help", action="store_true", help="show this and every setting")
    train.add_argument("--learner", metavar="L", help="default: the best for the method and task")
    train.add_argument("--preset", metavar="paper", help="use the settings of the method's paper")
    train.add_argument(
        "--config", type=Path, metavar="FILE", help="TOML settings; flags win over it"
    )
    train.add_argument("--out", metavar="DIR", help="a new or empty folder; default: under runs/")

    for opener in (resume, evaluate):
        opener.add_argument("folder", metavar="DIR", help="a run folder")
    resume.add_argument(
        "--frames", metavar="N", help="a larger budget; schedules are not stretched"
    )
    resume.add_argument("--device", metavar="D", help="default: the run's")
    resume.add_argument("--threads", metavar="N", help="default: the run's")
    evaluate.add_argument(
        "--episodes", metavar="N", help="default: as in the run's last evaluation"
    )
    evaluate.add_argument("--seed", metavar="S", help="picks the episodes; default: the run's seed")
    evaluate.add_argument("--device", metavar="D", default="cpu", help="default: cpu")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    for command in (train, resume, evaluate):
        command.add_argument(
            "--recipe", metavar="FILE", help="your own parts() or train(), in Python"
        )
    for command in (train, resume):
        command.add_argument("--quiet", action="store_true", help="show no progress")
    return parser
