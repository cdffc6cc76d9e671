"""Runs the tests' programs in forks of a process that has imported torch, which is most of a short run.

The process that a test or a sweep launches becomes a stand-in, through sitecustomize.py. It hands its command
line, folder, environment and output streams to a fork, passes signals on, and ends as the fork ends.
A test of what happens as torch loads, or as Python exits, sets WARM_START="" to get an ordinary process.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import recv_handle, send_handle

PROGRAMS = {"td3.py", "be_td3.py", "expd3.py", "expddpg.py", "td3_ablation.py"}
PROGRAMS |= {"figure1.py", "plot.py", "record.py", "replay.py"}
STREAMS = (1, 2)
FORK = multiprocessing.get_context("fork")


@contextmanager
def server(address):
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        variables = os.environ | {"PYTHONUNBUFFERED": ""}
        process = subprocess.Popen(
            [sys.executable, __file__], stdin=listener, stdout=subprocess.PIPE, env=variables
        )
    with process:
        yield
        process.kill()


def stand_in():
    if not (address := os.environ.get("WARM_START")) or os.path.basename(sys.argv[0]) not in PROGRAMS:
        return
    connection = Client(address)
    for stream in STREAMS:
        send_handle(connection, stream, None)
    connection.send((sys.orig_argv, sys.path, os.getcwd(), dict(os.environ)))
    program = connection.recv()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: os.kill(program, number))
    if (status := connection.recv()) < 0:  # a signal killed it
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def run_program(connection):
    for stream in STREAMS:
        os.dup2(recv_handle(connection), stream)
    sys.orig_argv, path, folder, variables = connection.recv()
    connection.send(os.getpid())
    sys.argv = sys.orig_argv[1:]
    sys.path[:] = [os.path.dirname(sys.argv[0]), *path]
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_and_report(connection):
    program = FORK.Process(target=run_program, args=[connection])
    program.start()
    program.join()
    connection.send(program.exitcode)


def serve():
    listener = socket.socket(fileno=os.dup(0))
    select.select([listener], [], [])  # tests that start no program pay for no import
    for name in ("gymnasium", "torch._dynamo", "tyro", "pandas", "scipy.stats", "matplotlib.figure"):
        importlib.import_module(name)
    gc.freeze()  # or each fork would walk, and so copy, all of it
    while True:
        with Connection(listener.accept()[0].detach()) as connection:
            FORK.Process(target=run_and_report, args=[connection]).start()


if __name__ == "__main__":
    serve()
