"""Repeat one training command, killing it at seeded random times, until it finishes.

    python kill_and_resume.py SEED FLAGS...

Each attempt is a fork of this process, which has done the slow imports but started no threads.
"""

import os
import random
import signal
import sys
import threading

import torch._dynamo  # noqa: F401

import dalideg.commands.train.command
import dalideg.engines.dali.decoding
from dalideg.cli import main
from dalideg.training.trainer import Trainer


def run_attempt(step_count, delay, signal_number):
    """Train, and send the signal `delay` seconds after `step_count` steps, whatever is then running."""
    step, completed_steps = Trainer.step, []

    def step_and_schedule_signal(*arguments):
        if len(completed_steps) == step_count:
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal_number))
            timer.daemon = True
            timer.start()
        if len(completed_steps) == step_count + 4:  # on a machine so fast that the delay would span the run
            os.kill(os.getpid(), signal.SIGKILL)
        completed_steps.append(None)
        step(*arguments)

    Trainer.step = step_and_schedule_signal
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os._exit(main(["train", *sys.argv[2:], "--resume"]))


if __name__ == "__main__":
    dalideg.kernels.rng.random_permutation(1, 0, 0, 0)  # starts Numba
    rng, exit_codes = random.Random(int(sys.argv[1])), []
    while 0 not in exit_codes:
        signal_number = rng.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT])
        schedule = rng.randrange(4), rng.uniform(0, 0.03), signal_number
        if (child_pid := os.fork()) == 0:
            run_attempt(*schedule)
        exit_codes.append(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
        assert (
            exit_codes[-1] in (0, -signal.SIGKILL, -signal_number, 128 + signal_number)
            and len(exit_codes) < 200
        ), exit_codes
    print(len(exit_codes) - 1)
