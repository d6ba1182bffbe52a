"""One study, locally and on a Ray cluster with faults, with data in S3 and metrics in MLflow."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from offline_environment import ACCESS_KEY, OFFLINE_ENVIRONMENT, SECRET_KEY, create_offline_home
from references import generate_color_classes, save_class_directories
from safetensors.numpy import load_file
from services import Service, find_free_port, kill_processes, wait_until
from shard_files import write_shard

EPOCH_COUNT = 20
CELL_NAMES = ["clean", "mixed", "cutblur"]
STUDY = f"""
title: Faults
train: {{model: "network.py:build", epochs: {EPOCH_COUNT}, batch_size: 32, cache_gb: 0, device: cpu}}
grid: {{method: {CELL_NAMES}}}
eval: {{levels: [10, 50]}}
"""
NETWORK = """
import os, time
from torch import nn

def build(num_classes):
    network = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes),
    )
    network.register_forward_hook(lambda *_: time.sleep(float(os.environ.get("STEP_SECONDS", 0))))
    return network
"""
PROGRAMS = Path(sys.executable).parent


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace")
    (directory / "study.yaml").write_text(STUDY)
    (directory / "network.py").write_text(NETWORK)
    shards = directory / "buckets" / "data" / "shards"
    shards.mkdir(parents=True)
    for seed, name in enumerate(("train-0", "train-1", "test-0")):
        files = save_class_directories(directory / name, *generate_color_classes(48, seed=seed))
        write_shard(shards / f"{name}.tar", files)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE_ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setenv("HOME", create_offline_home(directory / "home"))
        patch.setenv("OMP_NUM_THREADS", "1")  # the number of threads sets the order of sums
        patch.delenv("RAY_ADDRESS", raising=False)
        yield directory


@pytest.fixture
def start_service(workspace, tmp_path):
    services = []

    def start(name, command, environment=(), port=None):
        services.append(Service(command, workspace / f"{tmp_path.name}-{name}.log", environment, port))
        return services[-1]

    yield start
    for service in reversed(services):
        service.kill()


def build_study_command(data, output_directory, *flags):
    return [
        sys.executable,
        "-m",
        "dalideg",
        "study",
        "study.yaml",
        "--data",
        data,
        "--out",
        output_directory,
        *flags,
    ]


@pytest.fixture(scope="module")
def local_study(workspace):
    command = build_study_command("buckets/data/shards", "local")
    Service(command, workspace / "local.log").assert_exit_status()
    return workspace / "local"


def start_s3(start_service, workspace):
    assert shutil.which("rclone"), "the S3 server is `rclone serve s3`; install rclone 1.65 or later"
    port = find_free_port()
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", f"{ACCESS_KEY},{SECRET_KEY}"]
    return start_service("s3", ["rclone", "serve", "s3", workspace / "buckets", *options], port=port)


def start_mlflow(start_service, directory):
    port = find_free_port()
    command = [PROGRAMS / "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{directory}/mlflow.db"]
    command += ["--artifacts-destination", directory / "artifacts"]
    return start_service("mlflow", command, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, port)


@pytest.fixture
def ray_cluster(workspace):
    """Start a head without CPUs and two nodes, which read every sample from S3 and train slowly."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEP_SECONDS", "0.2")
        patch.setenv("DALIDEG_DISK_CACHE_GB", "0")
        for cpu_count in (0, 1, 1):
            cluster.add_node(num_cpus=cpu_count, node_ip_address="127.0.0.1", include_dashboard=False)
    yield cluster
    cluster.shutdown()


def find_node(cluster, process_id):
    """Return the node that runs the worker `process_id`, and the processes of that node."""
    for node in cluster.worker_nodes:
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        if process_id in [process.pid for process in raylet.children(recursive=True)]:
            return node, [raylet, *raylet.children(recursive=True)]
    raise AssertionError(f"no node runs process {process_id}")


def list_logged_epochs(text):
    return list(map(int, re.findall(r"^epoch (\d+)/", text, re.MULTILINE)))


def wait_for_training_worker(driver, output_directory, excluded_process_ids):
    """Return the log and process id of a worker that has trained an epoch, and has several left."""

    def find_worker():
        driver.assert_running()
        for path in output_directory.glob("logs/*.log"):
            attempt = path.read_text().rpartition("Running on")[2]
            if (epochs := list_logged_epochs(attempt)) and epochs[-1] < EPOCH_COUNT - 4:
                process_id = int(re.search(r"process (\d+)", attempt)[1])
                if process_id not in excluded_process_ids:
                    excluded_process_ids.add(process_id)
                    return path, process_id

    return wait_until(find_worker, "a worker that is training")


def read_without_timings(path):
    """Return a file's text without the measured latency of each model."""
    if path.name == "models.csv":
        return pd.read_csv(path).drop(columns="latency_ms").to_csv()
    return re.sub(r"<td>[\d.,]+ ms</td>", "", path.read_text())


def assert_same_results(directory, reference):
    names = [f"{cell}/curve.csv" for cell in CELL_NAMES]
    names += [path.relative_to(reference) for path in reference.glob("tables/*.csv")]
    assert len(names) > len(CELL_NAMES)
    for name in [*names, "report.html"]:
        assert read_without_timings(directory / name) == read_without_timings(reference / name), name
    for cell in CELL_NAMES:
        logs = (
            pd.read_csv(root / cell / "log.csv").filter(regex="^(?!.*second)")
            for root in (directory, reference)
        )
        pd.testing.assert_frame_equal(*logs, check_exact=True)
        weights = (load_file(root / cell / "model.safetensors") for root in (directory, reference))
        np.testing.assert_equal(*weights)


def test_study_survives_killed_worker_node_and_driver_and_a_storage_outage(
    workspace, local_study, ray_cluster, start_service, tmp_path
):
    s3 = start_s3(start_service, workspace)
    tracking_uri = f"http://127.0.0.1:{start_mlflow(start_service, tmp_path).port}"
    output_directory = tmp_path / "ray"
    command = build_study_command(
        "s3://data/shards", output_directory, "--executor", "ray", "--logger", "mlflow"
    )
    environment = {"RAY_ADDRESS": ray_cluster.address, "MLFLOW_TRACKING_URI": tracking_uri}
    environment["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{s3.port}"  # the nodes inherit both
    driver = start_service("driver", command, environment)
    seen = set()

    worker_log, process_id = wait_for_training_worker(driver, output_directory, seen)
    assert find_node(ray_cluster, process_id)
    os.kill(process_id, signal.SIGKILL)

    node_log, process_id = wait_for_training_worker(driver, output_directory, seen)
    node, processes = find_node(ray_cluster, process_id)
    kill_processes(processes)
    ray_cluster.remove_node(node, allow_graceful=False)

    outage_log, _ = wait_for_training_worker(driver, output_directory, seen)
    s3.kill()
    wait_until(lambda: "Retrying s3://data/shards" in outage_log.read_text(), "a retried read")
    s3.start()

    wait_for_training_worker(driver, output_directory, seen)
    driver.kill()
    driver.start()

    interrupted_log, _ = wait_for_training_worker(driver, output_directory, seen)
    driver.process.send_signal(signal.SIGINT)
    driver.assert_exit_status(130)
    wait_until(lambda: "stopped and saved" in interrupted_log.read_text(), "the worker to save")
    driver.start()
    driver.assert_exit_status()

    assert_same_results(output_directory, local_study)
    assert worker_log.read_text().count("Running on") > 1
    assert len(set(re.findall(r"node (\w+), process", node_log.read_text()))) == 2
    for path in output_directory.glob("logs/*.log"):
        epochs = list_logged_epochs(path.read_text())
        assert epochs == sorted(set(epochs)) and path.read_text().count("Saved curve.csv") == 1
    for path in [*output_directory.rglob("*.*"), driver.log_path]:
        assert SECRET_KEY.encode() not in path.read_bytes()

    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri)
    runs = client.search_runs([client.get_experiment_by_name("dalideg").experiment_id])
    assert sorted(run.info.run_name for run in runs) == sorted([*CELL_NAMES, "ray"])
    for run in runs:
        assert run.info.status == "FINISHED"
        artifacts = [artifact.path for artifact in client.list_artifacts(run.info.run_id)]
        assert ("report.html" if run.info.run_name == "ray" else "curve.csv") in artifacts
        if run.info.run_name in CELL_NAMES:
            history = client.get_metric_history(run.info.run_id, "train_loss")
            losses = pd.read_csv(local_study / run.info.run_name / "log.csv")["train_loss"]
            assert sorted((metric.step, metric.value) for metric in history) == list(enumerate(losses, 1))


def test_study_starts_a_local_ray_cluster_without_ray_address(local_study, start_service, tmp_path):
    command = build_study_command(
        "buckets/data/shards", tmp_path, "--executor", "ray", "--jobs", os.cpu_count()
    )
    start_service("driver", command).assert_exit_status()
    assert_same_results(tmp_path, local_study)


def test_job_array_resumes_after_sigusr1_and_runs_a_duplicated_cell_once(
    local_study, start_service, tmp_path
):
    def start_task(name, index, environment=()):
        command = build_study_command("buckets/data/shards", tmp_path, "--cell", index)
        return start_service(name, command, environment)

    stopped = start_task("stopped", 0, {"STEP_SECONDS": "0.2"})
    wait_until(
        lambda: stopped.assert_running() or list_logged_epochs(stopped.log_path.read_text()), "an epoch"
    )
    stopped.process.send_signal(signal.SIGUSR1)
    stopped.assert_exit_status(128 + signal.SIGUSR1)
    tasks = [start_task(f"task{number}", index) for number, index in enumerate((0, 1, 2, 2))]
    for task in tasks:
        task.assert_exit_status()
    assert_same_results(tmp_path, local_study)
    epochs = list_logged_epochs("".join(task.log_path.read_text() for task in (stopped, *tasks)))
    assert sorted(epochs) == sorted([*range(1, EPOCH_COUNT + 1)] * len(CELL_NAMES))
