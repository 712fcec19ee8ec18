"""Starts the command, passes signals on to it, and ends as it does."""

import os
import signal
import sys
import tempfile
from typing import Any

import hjson

from ..config.orders import VARIABLE, Orders
from ..config.settings import BLOCK, read_settings
from ..errors import ArgumentError
from .exports import forget_orders, with_our_site

_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as a shell's


def run(command: list[str], assignments: list[str], step_hooks: list[str]) -> int:
    for hook in step_hooks:
        if not all(hook.partition(":")):
            raise ArgumentError(f"--step-hook takes MODULE:FUNCTION, not {hook!r}.")
    with tempfile.TemporaryDirectory(prefix="deepspeed-ext-") as folder:
        orders = Orders(dict(map(_parsed, assignments)), step_hooks, os.getcwd(), f"{folder}/engine")
        read_settings({BLOCK: orders.applied_to({})})
        ours = {VARIABLE: orders.encoded(), "PYTHONPATH": with_our_site(os.environ.get("PYTHONPATH", ""))}
        try:
            status = _supervise(command, os.environ | ours)
        except OSError as error:
            print(f"deepspeed-ext: cannot start {command[0]!r}: {error.strerror}.", file=sys.stderr)
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        forget_orders()
        if not os.path.exists(orders.receipt):
            advice = "The command must turn DeepSpeed on itself, and keep PYTHONPATH for the processes that it starts."
            why = f"The command failed with status {status}." if status else advice
            print(f"deepspeed-ext: no engine was built on this machine. {why}", file=sys.stderr)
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
            arrived = signal.sigtimedwait(awaited, 0.5)  # a thread that a library has started may take the SIGCHLD
            if arrived is None or arrived.si_signo == signal.SIGCHLD:
                # A container's first process inherits every orphan, and must bury it.
                while (ended := os.waitpid(-1 if os.getpid() == 1 else child, os.WNOHANG))[0]:
                    if ended[0] == child:
                        status = os.waitstatus_to_exitcode(ended[1])
                        return status if status >= 0 else 128 - status
            elif not _has_reached_the_command(arrived):
                os.kill(child, arrived.si_signo)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _has_reached_the_command(arrived: signal.struct_siginfo) -> bool:
    """A terminal signals the whole process group, except that it tells only the session's leader of a hang-up."""
    return arrived.si_code == _SI_KERNEL and not (arrived.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid())
