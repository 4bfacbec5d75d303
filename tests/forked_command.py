"""Run the command in a process forked from a server that has imported its libraries already.

Imports take most of a short command's time. Each run still has its own process, standard streams,
environment and exit code, and imports facecli's own modules in the order that the command does.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from facecli.cli.main import main

# As `main` does, but before the server imports NumPy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["__main__", "preloaded_libraries", __name__])


def run_forked(arguments, *, stdin, timeout):
    """Return the `CompletedProcess` of `facecli *arguments`, with its output as bytes."""
    (stdin_reader, stdin_writer), *output_pipes = (_CONTEXT.Pipe(duplex=False) for _ in range(3))
    child_ends = [stdin_reader, *(writer for _, writer in output_pipes)]
    process = _CONTEXT.Process(target=_run_main, args=(arguments, dict(os.environ), child_ends))
    process.start()
    for pipe_end in child_ends:
        pipe_end.close()
    with ThreadPoolExecutor(3) as executor:
        executor.submit(_write_all, stdin_writer, stdin)
        outputs = executor.map(_read_all, [reader for reader, _ in output_pipes])
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        return subprocess.CompletedProcess(arguments, process.exitcode, *outputs)


def _run_main(arguments, environment, pipe_ends):
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin.close()
    for descriptor, pipe_end in enumerate(pipe_ends):
        os.dup2(pipe_end.fileno(), descriptor)
        pipe_end.close()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.argv = ["facecli", *arguments]
    main()


def _write_all(pipe_end, data):
    with pipe_end, suppress(BrokenPipeError), open(pipe_end.fileno(), "wb", closefd=False) as file:
        file.write(data)


def _read_all(pipe_end):
    with pipe_end, open(pipe_end.fileno(), "rb", closefd=False) as file:
        return file.read()
