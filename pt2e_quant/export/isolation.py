"""Runs a runtime in a process of its own, because some abort on what they cannot run."""

import faulthandler
import gc
import os
import pickle
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import IO, Any, NoReturn

import torch

_LOG_LINES = 3
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class RuntimeFailure(Exception):
    """A runtime raised or crashed. The message is what it had to say."""


def run_apart(function: Callable[[], Any], *, on_cpu: bool) -> Any:
    """Return a function's result from a fork, which need not import torch again.

    A GPU does not survive a fork, nor do the system libraries outside Linux, so there it runs in this process.
    """
    if sys.platform != "linux" or not on_cpu:
        try:
            return function()
        except Exception as error:
            raise RuntimeFailure(str(error)) from error
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which the child does not use
            child = os.fork()
        if not child:
            _serve(function, result, log)
        if not (status := _wait_for(child)):
            result.seek(0)
            return pickle.load(result)
        log.seek(0)
        logged = _COLOURS.sub("", log.read().decode(errors="replace"))
        lines = [line for line in logged.splitlines() if line and "cpuinfo" not in line]
    ending = [f"It crashed: {signal.strsignal(-status)}."] if status < 0 else []
    raise RuntimeFailure("\n".join([*lines[-_LOG_LINES - 1 :], *ending]))


def _serve(function: Callable[[], Any], result: IO[bytes], log: IO[bytes]) -> NoReturn:
    status = 1
    try:
        os.dup2(log.fileno(), 2)
        sys.stderr = os.fdopen(2, "w", buffering=1)  # where ExecuTorch logs, and a notebook has its own
        faulthandler.disable()
        gc.disable()  # the parent's garbage may own files, threads or a GPU's memory
        torch.set_num_threads(1)  # OpenMP would wait for the parent's threads
        pickle.dump(function(), result)
        result.flush()
        status = 0
    except Exception as error:
        os.write(2, f"\n{' '.join(str(error).split())}".encode())
    finally:
        os._exit(status)


def _wait_for(child: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except KeyboardInterrupt:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
