"""lmms-eval's command in a forked process, which is spared the many seconds of its imports."""

import importlib
import multiprocessing
import os
import sys
from subprocess import CompletedProcess

PRELOADED = ["lmms_eval.__main__", "lown.evaluation.harness.plugin", "tests.evaluation.warmed_up"]


def run(command, env, stdout, **_):
    """Stands in for `subprocess.run`. The server is started once, in the first caller's setting."""
    assert command[:3] == [sys.executable, "-m", "lmms_eval"]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=run_module, args=(command[2:], env, stdout.name))
    process.start()
    process.join()
    return CompletedProcess(command, process.exitcode)


def run_module(arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv = arguments
    importlib.import_module("lmms_eval.__main__").cli_evaluate()
