"""What each command does and prints."""

import json
import logging
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from commrl import envs
from commrl.core.errors import CommrlError, InputError
from commrl.core.settings import walk
from commrl.pipelines.config import methods, names, read_toml, resolve
from commrl.pipelines.report.options import report_table
from commrl.pipelines.run.folder import RunFolder
from commrl.pipelines.run.history import Clocks
from commrl.recipes import api, attack
from commrl.recipes.papers import STUDIES

DISTRUSTED = 0.5
_DIAGNOSTICS = ("importance", "true_reports", "synchrony/")


def run(args: Namespace, started: Clocks) -> None:
    # TorchRL logs its routine steps to standard output, which is for results.
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    match args.command:
        case "list":
            _list()
        case "train":
            _train(args, started)
        case "resume":
            changes = _given(args, "frames", "device", "threads")
            options = _given(args, "recipe", "task", "quiet")
            _show_scores(api.resume(args.folder, **changes, **options, started=started))
        case "eval":
            _evaluate(args)
        case "analyse":
            _analyse(args)
        case "attack":
            _attack(args)
        case "render" | "export":
            _write_output(args)
        case "frontier":
            _frontier(args)
        case "sweep":
            failures = _sweep(args.study, args)
            print(f"for the results, run: commrl report {shlex.quote(args.out)}")
            _require_none(failures)
        case "tune":
            _tune(args)
        case "report":
            _steered_report(args)
        case "reproduce":
            _require_none(_sweep(STUDIES[args.study], args))
            _report(args.out)


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _list() -> None:
    _table(["method", ""], ((x, methods.find_method(x).summary) for x in methods.shipped()))
    _table(["learner", ""], names.LEARNERS.items())
    rows = []
    for name, (rules, options) in envs.TASKS.items():
        task, config = rules(options, torch.device("cpu")), resolve("immac", name)
        rows.append([name, task.n_agents, task.horizon, config.learner, f"{config.frames:,}"])
    _table(["task", "agents", "steps", "learner", "frames"], rows)
    print("METHOD may also be a file of your own, as in: commrl train my_method.py beacon")
    print("foraging/ID takes any id of the lbforaging package")
    print(
        "outside tasks: vmas/NAME, pettingzoo/MODULE, gymnasium/ID, smac/MAP, smacv2/MAP, "
        "module:factory"
    )


def _train(args: Namespace, started: Clocks) -> None:
    settings = [read_toml(args.config) if args.config else {}, args.settings]
    if args.help:
        config = resolve(args.method or "immac", args.task or "blocker", *settings)
        print(args.format_help())
        print(f"settings, as for {config.method} on {config.task} with {config.learner}:")
        rows = [
            (f"--{name.replace('_', '-')}", str(value).lower(), text)
            for name, value, text in walk(config)
        ]
        _table(["flag", "value", ""], rows)
        return
    if args.task is None:
        raise InputError("name a METHOD and a TASK, as in: commrl train immac blocker")
    options = {"out": args.out, "recipe": args.recipe, "quiet": args.quiet, "started": started}
    _show_scores(api.train(args.method, args.task, *settings, **options))


def _evaluate(args: Namespace) -> None:
    options = _given(args, "episodes", "seed", "device", "recipe", "task", "beside")
    scores = api.evaluate(args.folder, args.settings, **options)
    senders = {k.removeprefix("trust/"): v for k, v in scores.items() if k.startswith("trust/")}
    if distrusted := [f"{i} (trust {x:.2f})" for i, x in senders.items() if x < DISTRUSTED]:
        print(f"the defence distrusts agent {', agent '.join(distrusted)}", file=sys.stderr)
    if args.json:
        print(json.dumps({k: v for k, v in scores.items() if not k.startswith(_DIAGNOSTICS)}))
    else:
        _show_scores(scores)


def _analyse(args: Namespace) -> None:
    from commrl.pipelines.messages import tables  # matplotlib and SciPy are slow to import
    from commrl.recipes import analyse

    options = _given(args, "episodes", "seed", "team", "device", "recipe", "task")
    if (one := RunFolder(args.folder)).config.exists():
        found = analyse.analyse(
            args.folder, args.settings, **options, **_given(args, "partner", "out")
        )
        if args.json:
            print(json.dumps(found))
            return
        _print_tables(tables.of_run(found))
        print(f"wrote {args.out or one.analysis.parent}")
        return
    if args.settings or args.partner or args.out:
        raise InputError(f"settings, --with and --out are for one run, and {args.folder} is none")
    each, missing = analyse.analyse_all(args.folder, **options)
    for line in missing:
        print(_printable(line), file=sys.stderr)
    if args.json:
        print(json.dumps(each))
        return
    _print_tables([tables.by_run(each)])
    print(f"for means over seeds, run: commrl report {shlex.quote(args.folder)}")


def _attack(args: Namespace) -> None:
    options = _given(args, "out", "liars", "seed", "device", "recipe", "task")
    frames = args.frames or attack.FRAMES
    report = attack.attack(args.folder, args.settings, **options, frames=frames, quiet=args.quiet)
    muted, sides = report["liars"]["muted"]["undefended"]["honest_return"], list(report["worst"])
    rows = []
    for name, row in report["liars"].items():
        returns = [row[side]["honest_return"] for side in sides]
        rows.append([name, *(f"{x:.3f}" for score in returns for x in (score, muted - score))])
    _table(["liar", *(word for side in sides for word in (side, "damage"))], rows)
    print("Cells are the honest agents' return. Damage is its fall from muting the liars.")
    for side in sides:
        print(f"worst, {side}: {report['worst'][side]}, damage {report['damage'][side]:.3f}")
    for kind, score in report["faults"].items():
        print(f"with the fault `{kind}` in place of lies, the team earns {score:.3f}")
    if "recovered" in report:
        print(f"the defence recovers {report['recovered']:.0%}")


def _write_output(args: Namespace) -> None:
    from commrl.recipes import outputs  # matplotlib is slow to import

    if args.command == "render":
        options = _given(args, "out", "seed", "recipe", "task")
        print(f"{args.out}: {outputs.render(args.folder, args.settings, **options)} steps")
        return
    manifest = outputs.export(
        args.folder, args.settings, **_given(args, "out", "recipe", "task", "c")
    )
    size = (
        "{bits} bits in {bytes} B".format_map(manifest["message"])
        if manifest["message"]
        else "none"
    )
    print(
        f"{args.out}: {', '.join(stage['name'] for stage in manifest['stages'])}; message: {size}"
    )
    if costs := manifest.get("c"):
        print(
            "the C agent matches its test vectors; here a step takes {microseconds} µs, and an "
            "agent {agent_bytes:,} B".format_map(costs)
        )


def _frontier(args: Namespace) -> None:
    from commrl.recipes import frontier  # matplotlib is slow to import

    options = _given(args, "out", "device", "recipe", "task", "quiet")
    points = frontier.frontier(args.folder, args.settings, **options)
    columns = ["bits_per_step", "return", "settings", "tuned_frames", "folder"]
    _print_tables([[columns, *([_shown(point[name]) for name in columns] for point in points)]])
    print(f"wrote {Path(args.out, 'frontier.csv')}")


def _sweep(study: str | Path, args: Namespace) -> dict[str, str]:
    from commrl.recipes import sweep  # no other command needs the pools

    return sweep.sweep(study, **_given(args, "out", "size", "workers", "device", "ray", "quiet"))


def _tune(args: Namespace) -> None:
    from commrl.recipes import tune

    options = _given(args, "out", "size", "trials", "workers", "device", "ray", "quiet")
    failures, out = tune.tune(args.study, **options), Path(args.out)
    print(f"the winners are in {out / 'tuned.toml'}, and each alone in {out / 'settings'}")
    print(f"for their results, run: commrl report {shlex.quote(str(out / 'study'))}")
    _require_none(failures)


def _require_none(failures: Mapping[str, str]) -> None:
    if failures:
        lines = (f"  {run}: {error.splitlines()[-1]}" for run, error in failures.items())
        raise CommrlError("\n".join([f"{len(failures)} of the runs failed:", *lines]))


def _steered_report(args: Namespace) -> None:
    flags = _given(
        args, "baseline", "methods", "tasks", "metric", "best", "choose_on", "correction", "width"
    )
    table = report_table(read_toml(args.config)) if args.config else {}
    flags["rename"] = args.rename and dict(args.rename)
    _report(
        args.folder, table | {name: value for name, value in flags.items() if value is not None}
    )


def _report(folder: str, options: Mapping[str, Any] = {}) -> None:
    from commrl.pipelines.report import tables, writing  # matplotlib and SciPy are slow to import

    analysis = writing.report(folder, **options)
    shown = [tables.final_scores(analysis)]
    if len(analysis.by_arena()) > 1 and analysis.overall:
        shown.append(tables.overall_scores(analysis))
    _print_tables(shown)
    for line in [*analysis.notes, *analysis.missing, f"wrote {Path(folder, writing.PAGE)}"]:
        print(_printable(line))


def _print_tables(tables: Iterable[list[list[str]]]) -> None:
    for table in tables:
        # Not fitted to the terminal, which would cut numbers short.
        cells = [[_printable(cell) for cell in row] for row in table]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
        print(*lines, "", sep="\n")


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _show_scores(scores: Mapping[str, Any]) -> None:
    width = max(map(len, scores))
    for name, value in scores.items():
        if name == "agent_returns":
            print(f"{name:<{width}}  {'  '.join(map(_shown, value))}")
        elif name != "findings":
            print(_printable(f"{name:<{width}}  {_shown(value)}".rstrip()))
    for finding in scores.get("findings", ()):
        print(finding, file=sys.stderr)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " to ".join(map(_shown, value))
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _table(headings: list[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, highlight=False).print(table, "")
