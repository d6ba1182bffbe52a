"""Run the commands of `make gpu-check` and `make image-check`, and log each result as it arrives."""

import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Lock


class CheckRunner:
    def __init__(self, log_path, timeout):
        log_path.parent.mkdir(parents=True, exist_ok=True)
        if log_path.exists():
            raise SystemExit(f"{log_path} already exists; choose another --out")
        log_path.touch()
        self.log_path = log_path
        self.timeout = timeout
        self.results = []
        self._lock = Lock()

    def run_command(self, name, command):
        """Run `command`, log its output, and return whether it succeeded within the timeout."""
        command = list(map(str, command))
        start_time = time.monotonic()
        try:
            process = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=self.timeout
            )
            status, output = "FAILED" if process.returncode else "ok", process.stdout
        except subprocess.TimeoutExpired as error:
            status, output = "TIMEOUT", error.stdout or b""
        result = f"{status:7} {time.monotonic() - start_time:4.0f} s  {name}"
        with self._lock, open(self.log_path, "ab") as log:
            log.write(f"$ {shlex.join(command)}\n".encode() + output + f"{result}\n\n".encode())
            self.results.append(result)
            print(result, flush=True)
        return status == "ok"

    def run_jobs(self, jobs, worker_count):
        """Run each job's commands in order, `worker_count` jobs at a time. A failure stops nothing."""

        def run_job(commands):
            for name, command in commands.items():
                self.run_command(name, command)

        with ThreadPoolExecutor(worker_count) as pool:
            list(pool.map(run_job, jobs))

    def write_summary(self):
        """Append every result to the log, and return the exit status."""
        with open(self.log_path, "a") as log:
            print(*self.results, sep="\n", file=log)
        failure_count = sum(not result.startswith("ok") for result in self.results)
        print(f"{len(self.results) - failure_count} passed, {failure_count} failed\nSaved {self.log_path}")
        return int(failure_count > 0)
