"""The `deepspeed-ext` command."""

import argparse
import os
import sys

from . import __version__
from .errors import DeepSpeedExtError
from .plan.command import add_plan_arguments, plan


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="deepspeed-ext", description="Tools of deepspeed_ext.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="name the likely causes of trouble in a run")
    report.add_argument("file", help="a file that the monitor wrote, such as grads.jsonl")
    report.add_argument("--plot", metavar="OUT.png", help="also draw the gradients, the updates and the run's figures")
    report.add_argument(
        "--tokenizer", metavar="NAME", help="a Hugging Face tokenizer's name or folder, to quote samples"
    )
    compare = commands.add_parser("compare", help="say at which step and in which parameters two runs part")
    compare.add_argument("files", nargs=2, metavar="FILE", help="files that the monitor wrote")
    run = commands.add_parser("run", help="run a command with our engine in every Python process that it starts")
    run.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in monitor.every=10")
    run.add_argument(
        "--step-hook", action="append", default=[], metavar="MODULE:FUNCTION", help="called at each update"
    )
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    add_plan_arguments(commands.add_parser("plan", help="predict a rank's memory on GPUs, with no GPU and no weights"))
    commands.add_parser("doctor", help="check the versions and the kernels")
    verify = commands.add_parser("verify", help="check and time the engine on this machine's devices")
    verify.add_argument("--config", metavar="FILE", help="your DeepSpeed config; by default, all stages")
    verify.add_argument("--ranks", type=int, metavar="N", help="by default one for each GPU, or 2 on the CPU")
    verify.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # from the launcher
    options = parser.parse_args(arguments)
    if options.command == "verify":
        return _verify(options.config, options.ranks)
    try:
        if options.command == "run":
            return _run(
                options.program[options.program[:1] == ["--"] :] or run.error("give a command after --"), options
            )
        if options.command == "plan":
            _say(plan(options))
            return 0
        if options.command == "compare":
            return _compare(options.files)
        return _doctor() if options.command == "doctor" else _report(options.file, options.plot, options.tokenizer)
    except DeepSpeedExtError as error:
        print(f"deepspeed-ext: {error}", file=sys.stderr)
        return 1


def _run(command: list[str], options: argparse.Namespace) -> int:
    from .run.command import run

    return run(command, options.set, options.step_hook)


def _compare(files: list[str]) -> int:
    from .monitor.compare import write_comparison
    from .monitor.history import read_history

    histories = list(map(read_history, files))
    for file, history in zip(files, histories, strict=True):
        if len(history.runs) > 1:
            _say(f"{file} has {len(history.runs)} runs. The last one is compared.")
    _say(write_comparison(*(history.runs[-1] for history in histories)))
    return 0


def _report(file: str, plot: str | None, tokenizer: str | None) -> int:
    from .monitor.history import read_history
    from .monitor.plot import draw
    from .monitor.report import write_report
    from .monitor.text import decoder

    history = read_history(file)
    _say(write_report(history, None if tokenizer is None else decoder(tokenizer)))
    if plot is not None:
        files = draw(history, plot)
        _say(f"\nThe plot is in {' and '.join(map(str, files))}")
    return 0


def _doctor() -> int:
    from .doctor import checks

    all_is_well = True
    for subject, finding, is_well in checks():
        _say(f"{'ok' if is_well else 'FAIL':5}{subject:15}{finding}")
        all_is_well &= is_well
    return 0 if all_is_well else 1


def _verify(config: str | None, ranks: int | None) -> int:
    from .verify import CANNOT_RUN
    from .verify.command import verify

    try:
        return verify(config, ranks)
    except DeepSpeedExtError as error:
        print(f"deepspeed-ext: {error}", file=sys.stderr)
        return CANNOT_RUN


def _say(text: str) -> None:
    """A reader that has left, as `head` does, stops neither the plot nor the checks."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())
