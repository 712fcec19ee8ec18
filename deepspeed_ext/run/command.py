"""Starts the command, passes signals on to it, and ends as it does."""

import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import hjson

from ..config.orders import VARIABLE, Orders
from ..config.settings import BLOCK, read_settings
from ..errors import ArgumentError

_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as a shell's


def run(command: list[str], assignments: list[str], step_hooks: list[str]) -> int:
    for hook in step_hooks:
        if not all(hook.partition(":")):
            raise ArgumentError(f"--step-hook takes MODULE:FUNCTION, not {hook!r}.")
    with tempfile.TemporaryDirectory(prefix="deepspeed-ext-") as folder:
        orders = Orders(dict(map(_parsed, assignments)), step_hooks, os.getcwd(), f"{folder}/engine")
        read_settings({BLOCK: orders.applied_to({})})
        paths = filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")])
        try:
            status = _supervise(
                command, os.environ | {VARIABLE: orders.encoded(), "PYTHONPATH": os.pathsep.join(paths)}
            )
        except OSError as error:
            print(f"deepspeed-ext: cannot start {command[0]!r}: {error.strerror}.", file=sys.stderr)
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        if not os.path.exists(orders.receipt):
            print(
                "deepspeed-ext: no engine was built on this machine. The command must turn DeepSpeed on itself, and "
                "keep PYTHONPATH for the processes that it starts.",
                file=sys.stderr,
            )
    return status


def _parsed(assignment: str) -> tuple[str, Any]:
    key, sign, text = assignment.partition("=")
    if not sign or not key:
        raise ArgumentError(f"--set takes KEY=VALUE, as in monitor.every=10, not {assignment!r}.")
    try:
        return key.removeprefix(f"{BLOCK}."), hjson.loads(f"value: {text}\n", object_pairs_hook=dict)["value"]
    except (hjson.HjsonDecodeError, IndexError) as error:
        raise ArgumentError(f"--set {key} has no value that can be read: {text!r}.") from error


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        child = os.posix_spawnp(
            command[0], command, environment, setsigmask=mask, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ]
        )
        while True:
            arrived = signal.sigwaitinfo(awaited)
            if arrived.si_signo != signal.SIGCHLD:
                if arrived.si_pid:  # the terminal has sent its own to the command too
                    os.kill(child, arrived.si_signo)
            elif (ended := os.waitpid(child, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
