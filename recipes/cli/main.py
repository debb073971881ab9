"""Entry points: the `commrl` command, and a recipe run as a script."""

import atexit
import gc
import io
import sys
import time
from pathlib import Path
from typing import NoReturn

from commrl.core.errors import CommrlError, InputError
from commrl.pipelines.study.forking import worker_context
from commrl.recipes.cli.parser import parse


def main(argv: list[str] | None = None) -> int:
    """Run a command. Exit status: 2 for bad input, 1 for another failure, 130 if interrupted."""
    started = (time.perf_counter(), 0.0)  # the CPU clock counts from the process's start
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack δ, or a user's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        if args.command in ("sweep", "tune", "reproduce") and not args.ray:
            # On another core, while this process imports the same.
            worker_context("commrl.recipes.sweep")
        # Collecting garbage while TorchRL loads would add a third to start-up.
        gc.disable()
        from commrl.recipes.cli import commands

        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton, which torch loads, reports its objects as leaks
        commands.run(args, started)
    except (CommrlError, OSError) as error:
        print(f"commrl: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError | FileNotFoundError) else 1
    except KeyboardInterrupt as interrupt:
        print(f"commrl: stopped; {interrupt}".removesuffix("; "), file=sys.stderr)
        return 130
    return 0


def run_script(file: str, *, method: str, task: str, learner: str | None = None) -> NoReturn:
    """`commrl train` with this recipe file. Leading arguments may name a TASK, or METHOD TASK."""
    argv = sys.argv[1:]
    named = next((i for i, word in enumerate(argv) if word.startswith("-")), len(argv))
    names = [*[method, task][: max(0, 2 - named)], *argv[:named]]
    options = ["--learner", learner] if learner else []
    shipped = Path(__file__).parents[1] / Path(file).name
    # An unchanged built-in recipe need not be named again when its run is opened.
    if not (shipped.is_file() and shipped.read_bytes() == Path(file).read_bytes()):
        options += ["--recipe", file]
    sys.exit(main(["train", *names, *options, *argv[named:]]))
