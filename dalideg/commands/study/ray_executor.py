"""Run the cells of a study as Ray tasks. A task that loses its worker or node resumes from a shared disk."""

import logging
import os
import socket
import time
import traceback
import uuid
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dalideg import __version__
from dalideg.base.errors import InputError, import_extra
from dalideg.base.exit_status import run_with_exit_status
from dalideg.base.files import write_atomically
from dalideg.base.signals import Terminated, defer_termination
from dalideg.base.urls import has_credentials, redact_credentials
from dalideg.commands.study.cell import (
    LOG_DIRECTORY,
    CellResult,
    get_log_path,
    read_failure_message,
    redirect_output,
    run_cell,
)
from dalideg.commands.study.flags import StudySettings
from dalideg.commands.study.grid import StudyCell

MAX_RETRIES = 10  # of a cell whose worker or node dies
_CANCEL_TIMEOUT_SECONDS = 60.0  # for the cells to save their state
_TOKEN_FILE = f"{LOG_DIRECTORY}/.driver"
_SIGNAL_EXIT_STATUS = 128
# Nodes inherit these from the driver unless they set them. Credentials come only from each node.
_FORWARDED_VARIABLES = (
    *("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"),
    *("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE", "WANDB_PROJECT", "WANDB_RUN_GROUP"),
    *("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "DALIDEG_STORAGE_TIMEOUT"),
)


class _DriverContext(NamedTuple):
    version: str
    output_directory: Path
    token: str  # the content of _TOKEN_FILE, which a node sees only on a shared disk
    working_directory: str
    environment: dict[str, str]


class CellResources(NamedTuple):
    num_cpus: int
    num_gpus: float


def _check_node(driver: _DriverContext) -> str | None:
    """Return why this node cannot run the driver's cells, or None."""
    if __version__ != driver.version:
        return f"{socket.gethostname()} has dalideg {__version__}, and the driver has {driver.version}"
    with suppress(OSError):
        os.listdir(driver.output_directory / LOG_DIRECTORY)  # revalidates an NFS client's cache
        if (driver.output_directory / _TOKEN_FILE).read_text() == driver.token:
            return None
    return f"{socket.gethostname()} does not see {driver.output_directory}; --out must be on a shared disk"


def _run_task(cell: StudyCell, driver: _DriverContext, resources: CellResources) -> tuple[str | None, float]:
    """Run `cell` in a Ray worker. Return an error message or None, and the seconds taken."""
    start_time = time.monotonic()
    if message := _check_node(driver):
        return message, 0
    os.environ.update(driver.environment | dict(os.environ))
    with suppress(OSError):
        os.chdir(driver.working_directory)
    log_path = get_log_path(driver.output_directory, cell)
    redirect_output(log_path)
    node_id = import_extra("ray", "ray").get_runtime_context().get_node_id()
    print(f"Running on {socket.gethostname()}, node {node_id[:8]}, process {os.getpid()}")
    device = "cuda" if resources.num_gpus else "cpu"
    try:
        status = run_with_exit_status(
            lambda: run_cell(cell, driver.output_directory, device, resources.num_cpus)
        )
    except Exception:
        traceback.print_exc()
        status = 1
    if status > _SIGNAL_EXIT_STATUS:  # the state is saved, and Ray retries the task of a worker that exits
        os._exit(status)
    return read_failure_message(log_path, status) if status else None, time.monotonic() - start_time


def compute_resources(
    device: str, nodes: Sequence[Mapping[str, float]], settings: StudySettings
) -> CellResources:
    """Return a GPU or a fraction with its share of a node's CPUs, or without GPUs a share of the CPUs."""
    if ":" in device:
        raise InputError(f"Ray selects the GPU, so device cannot be {device}")
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    if device == "cuda" or (device == "auto" and (gpu_nodes or settings.gpus_per_run)):
        gpu_fraction = settings.gpus_per_run or 1
        cpus_per_gpu = min((node.get("CPU", 0) / node["GPU"] for node in gpu_nodes), default=1)
        return CellResources(max(int(cpus_per_gpu * gpu_fraction), 1), gpu_fraction)
    cpu_counts = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    jobs_per_node = -(-(settings.jobs or 1) // len(cpu_counts))
    return CellResources(max(int(min(cpu_counts) / jobs_per_node), 1), 0)


def _connect() -> Any:
    """Return the `ray` module, connected to RAY_ADDRESS or to a new cluster that listens on loopback."""
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # selects loopback, also on Linux
    ray = import_extra("ray", "ray")
    options = {} if address else {"include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError) as error:
        raise InputError(redact_credentials(f"cannot connect to Ray at {address}: {error}")) from error
    return ray


def run_cells_on_ray(
    cells: Sequence[StudyCell], output_directory: Path, settings: StudySettings
) -> Generator[CellResult, None, None]:
    """Yield each cell's result as it ends. Closing the generator stops the cells, which save their state."""
    driver = _DriverContext(
        __version__,
        output_directory.absolute(),
        uuid.uuid4().hex,
        os.getcwd(),
        {
            name: value
            for name in _FORWARDED_VARIABLES
            if (value := os.environ.get(name)) and not has_credentials(value)
        },
    )
    write_atomically(output_directory / _TOKEN_FILE, driver.token.encode())
    ray = _connect()
    task = ray.remote(max_calls=1, max_retries=MAX_RETRIES)(_run_task)  # each cell gets a new process
    running: dict[Any, StudyCell] = {}
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        pending = [(cell, compute_resources(cell.training.run.device, nodes, settings)) for cell in cells]
        gpu_count = sum(node.get("GPU", 0) for node in nodes)
        print(
            f"Ray has {len(nodes)} nodes and {gpu_count:g} GPUs; see {output_directory / LOG_DIRECTORY}",
            flush=True,
        )
        if not gpu_count and any(resources.num_gpus for _, resources in pending):
            print("Waiting for a node with a GPU", flush=True)
        with defer_termination() as received_signals:  # an exception cannot propagate through ray.wait
            while pending or running:
                if received_signals:
                    raise Terminated(received_signals[0], "stopped; to resume, repeat the command")
                while pending and len(running) < (settings.jobs or len(cells)):
                    cell, resources = pending.pop(0)
                    configured = task.options(name=cell.name, **resources._asdict())
                    running[configured.remote(cell, driver, resources)] = cell
                for reference in ray.wait(list(running), timeout=1)[0]:
                    try:
                        message, seconds = ray.get(reference)
                    except ray.exceptions.RayError as error:
                        message, seconds = str(error).strip().rpartition("\n")[2], 0
                    yield CellResult(running.pop(reference), message, seconds)
    finally:
        for reference in running:
            ray.cancel(reference)
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=_CANCEL_TIMEOUT_SECONDS)
        ray.shutdown()
