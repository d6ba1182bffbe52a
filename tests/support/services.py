"""Start and stop real services on loopback, for the checks in tests/cluster."""

import os
import socket
import subprocess
import time
from contextlib import suppress

import psutil

TIMEOUT_SECONDS = 900


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, description):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.1)
    return result


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Service:
    """A command whose output is appended to `log_path`."""

    def __init__(self, command, log_path, environment=(), port=None):
        self.command, self.log_path, self.port = list(map(str, command)), log_path, port
        self.environment = os.environ | dict(environment)
        self.start()

    def start(self):
        with open(self.log_path, "a") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment,
                cwd=self.log_path.parent,
            )
        if self.port:
            wait_until(self._is_listening, f"{self.command[0]} to listen")

    def _is_listening(self):
        self.assert_running()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def assert_running(self):
        assert self.process.poll() is None, self.log_path.read_text()

    def kill(self):
        """Send SIGKILL to the command and its descendants."""
        if self.process.poll() is None:
            root = psutil.Process(self.process.pid)
            kill_processes([root, *root.children(recursive=True)])
        self.process.wait()

    def assert_exit_status(self, expected_status=0):
        assert self.process.wait(TIMEOUT_SECONDS) == expected_status, self.log_path.read_text()
