"""How a study divides GPUs and CPUs among its cells. tests/cluster has the checks with real services."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from command_line import run_expecting_error

from dalideg import __version__
from dalideg.base.exit_status import OUT_OF_MEMORY_MESSAGE
from dalideg.commands.study import gpu_sharing, ray_executor, workers
from dalideg.commands.study.flags import StudySettings


@pytest.mark.parametrize(
    ("status", "cpu_count", "is_starting", "is_underused"),
    [
        ("Default, 30, 2000, 80000", 8, False, True),
        ("Default, 95, 2000, 80000", 8, False, False),
        ("Default, 30, 40000, 80000", 8, False, False),
        ("Default, 30, 2000, 80000", 1, False, False),
        ("Default, 0, 2000, 80000", 8, True, False),
        ("Exclusive_Process, 30, 2000, 80000", 8, False, False),
        ("Default, [N/A], [N/A], [N/A]", 8, False, False),
    ],
)
def test_gpu_gets_another_job_only_with_idle_time_memory_and_cpus(
    monkeypatch, status, cpu_count, is_starting, is_underused
):
    output = f"GPU-hidden, Default, 0, 0, 80000\nGPU-visible, {status}\n"
    monkeypatch.setattr("subprocess.check_output", lambda *_, **__: output)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="visible"))
    monkeypatch.setattr(gpu_sharing, "get_cpu_count", lambda: cpu_count)
    monkeypatch.setattr("psutil.Process.cpu_percent", lambda _: 100)
    monitor = gpu_sharing.GpuMonitor()
    *early_results, result = (
        monitor.find_underused_devices({"cuda:0": [os.getpid()]}, ["cuda:0"] * is_starting)
        for _ in range(gpu_sharing.WINDOW_SAMPLES)
    )
    assert not any(early_results) and result == ["cuda:0"] * is_underused


def test_cell_that_runs_out_of_memory_on_a_shared_gpu_resumes_alone(tmp_path, monkeypatch):
    """Simulate three cells. The cell `large` always runs out of memory, and `medium` only when sharing."""
    running, starts = [], []

    def start_job(cell, output_directory, device, slot_count):
        has_failed = cell.name == "large" or (cell.name == "medium" and bool(running))
        starts.append((cell.name, len(running)))
        running.append(cell.name)
        process = SimpleNamespace(sentinel=cell.name, pid=0, exitcode=2 * has_failed, join=lambda: None)
        return workers._Job(process, cell, device, 0)

    monkeypatch.setattr(workers, "_start_job", start_job)
    monkeypatch.setattr(workers, "assign_slots", lambda *_: Counter(["cuda:0"]))
    monkeypatch.setattr(workers, "read_failure_message", lambda *_: OUT_OF_MEMORY_MESSAGE)
    monkeypatch.setattr(workers, "wait", lambda _, timeout: [] if len(starts) == 1 else [running.pop()])
    monkeypatch.setattr(gpu_sharing.GpuMonitor, "find_underused_devices", lambda *_: ["cuda:0"])
    cells = [SimpleNamespace(name=name) for name in ("small", "medium", "large")]
    results = workers.run_cells_locally(cells, tmp_path, StudySettings(file=""))
    messages = {result.cell.name: result.error_message for result in results}
    assert messages == {"small": None, "medium": None, "large": OUT_OF_MEMORY_MESSAGE}
    assert starts == [("small", 0), ("medium", 1), ("medium", 0), ("large", 0)]


@pytest.mark.parametrize(
    ("device", "nodes", "options", "expected"),
    [
        ("auto", [{"CPU": 2}, {"CPU": 32, "GPU": 4}, {"CPU": 16, "GPU": 1}], {}, (8, 1)),
        ("auto", [{"CPU": 32, "GPU": 4}], {"gpus_per_run": 0.25}, (2, 0.25)),
        ("cuda", [{}], {}, (1, 1)),
        ("cpu", [{"CPU": 8, "GPU": 1}, {"CPU": 16}], {}, (8, 0)),
        ("auto", [{}, {"CPU": 8}, {"CPU": 8}], {"jobs": 4}, (4, 0)),
    ],
)
def test_ray_cells_request_a_gpu_fraction_and_a_matching_cpu_share(device, nodes, options, expected):
    assert ray_executor.compute_resources(device, nodes, StudySettings(file="", **options)) == expected


def test_ray_node_without_the_shared_disk_or_version_refuses_cells(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / ".driver").write_text("an earlier driver")
    for version, expected_message in ((__version__, "must be on a shared disk"), ("0", "the driver has 0")):
        driver = ray_executor._DriverContext(version, tmp_path, "token", "", {})
        assert expected_message in ray_executor._run_task(None, driver, None)[0]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--cell 6", "cell must be from 0 to 5, not 6"),
        ("--cell 0 --executor ray", "excludes"),
        ("--executor slurm", "choose from local, ray"),
        ("--gpus_per_run 2", "gpus_per_run must be from 0.01 to 1"),
    ],
)
def test_invalid_executor_flags_are_refused(capsys, flags, expected_message):
    assert expected_message in run_expecting_error(capsys, "study", "endo-table7", *flags.split())
