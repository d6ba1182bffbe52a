"""The wheel, the Docker image's requirements, and `dalideg doctor`."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from check_runner import CheckRunner
from readme_jobs import MODELS, list_readme_jobs

from dalideg.cli import main, parse_command
from dalideg.commands.doctor.setup import CudaSetup

ROOT = Path(__file__).parents[2]


def test_wheel_contains_only_the_package_and_runs_without_a_cache(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in ("dalideg", "models", "pipelines", "studies"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"dalideg"}
    modules = {
        path.relative_to(ROOT) for path in (ROOT / "dalideg").rglob("*.py") if "recipes" not in path.parts
    }
    assert {path.relative_to(site) for path in site.rglob("*.py")} == modules

    # A file at each cache directory's path makes it unwritable, even for root.
    for blocked in (site / "dalideg" / "kernels" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    program = """
import dalideg.cli, dalideg.kernels.rng as keyed
import dalideg.engines.fused
dalideg.engines.fused.import_cuda_kernels()
config = dalideg.cli.parse_command("train", ["--config", "cifar10-jpeg", "--config=small-cnn-sgd"])
order = sorted(keyed.random_permutation(3, 0, 0, 0).tolist())
print(dalideg.__file__, config.data.name, config.optimizer.name, order)
"""
    home = {name: str(tmp_path / "home") for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")}
    process = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=os.environ | home | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert process.stdout == f"{site}/dalideg/__init__.py cifar10 sgd [0, 1, 2]\n", process.stderr


@pytest.mark.parametrize(("cuda", "other"), [("12", "13"), ("13", "12")])
def test_image_requirements_use_one_cuda_major_version(cuda, other):
    requirements = subprocess.run(
        [sys.executable, ROOT / "docker" / "requirements.py", cuda],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert (
        f"cupy-cuda{cuda}x" in requirements
        and f"nvidia-dali-cuda{cuda}0" in requirements
        and f"cuda{other}" not in requirements
    )
    for package in ("transformers", "onnxruntime-gpu", "onnxscript", "pyarrow", "imagecorruptions"):
        assert package in requirements
    assert requirements.count("onnxruntime") == 1  # the CPU and GPU builds overwrite each other


def test_doctor_passes_both_engines_and_catches_wrong_pixels(device, capsys, monkeypatch):
    pytest.importorskip("nvidia.dali")
    assert main(["doctor", "--device", device]) == 0
    assert capsys.readouterr().out.count(": ok ") == 14
    monkeypatch.setattr("dalideg.degradations.references.degrade", lambda name, image, level: image)
    assert main(["doctor", "--device", device]) == 2 and "fused jpeg, fused blur" in capsys.readouterr().err


DALI = {"nvidia-dali-cuda120": "2.4.0"}


@pytest.mark.parametrize(
    ("setup", "commands"),
    [
        (CudaSetup(None, 13, {}, DALI), []),
        (CudaSetup((13, 0), 12, {"cupy-cuda12x": "14.3.0"}, DALI), []),
        (CudaSetup((13, 0), 13, {}, DALI), [": pip install 'cupy-cuda13x==14.2.*'"]),
        (
            CudaSetup((13, 0), 13, {"cupy-cuda13x": "13.6.0"}, {}),
            ["uninstall -y cupy-cuda13x &&", "'nvidia-dali-cuda120'"],
        ),
        (
            CudaSetup((12, 4), 13, {"cupy-cuda13x": "14.3.0"}, {"nvidia-dali-cuda130": "2.4.0"}),
            ["whl/cu126", "'cupy-cuda12x", "-y nvidia-dali-cuda130"],
        ),
        (CudaSetup((13, 1), None, {"cupy-cuda13x": "14.3.0"}, DALI), ["whl/cu130"]),
        (
            CudaSetup((13, 0), 13, {"cupy-cuda12x": "14.3.0"}, DALI, ("V100",), (70,), 75),
            ["capability 7.5, and a GPU has 7.0"],
        ),
        (CudaSetup((11, 8), 12, {}, DALI), ["driver 525"]),
    ],
)
def test_each_mismatch_message_includes_its_fix(setup, commands):
    assert all(command in message for command, message in zip(commands, setup.find_mismatches(), strict=True))


@pytest.mark.parametrize(
    ("driver", "capability", "pinned"),
    [("550.54.15", "9.0", True), ("580.65.06", "9.0", False), ("580.65.06", "7.0", True)],
)
def test_torch_is_pinned_for_old_drivers_and_gpus(tmp_path, driver, capability, pinned):
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\ncase $1 in *driver*) echo {driver};; *) echo {capability};; esac"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    command = [sys.executable, ROOT / "docker" / "torch_for_driver.py"]
    printed = subprocess.check_output(command, env=os.environ | {"PATH": str(tmp_path)}, text=True)
    assert ("torch==2.10" in printed) == pinned


def test_check_runner_logs_each_result_and_continues_after_failures(tmp_path):
    runner = CheckRunner(tmp_path / "log.txt", timeout=1)
    job = {"fails": ["false"], "hangs": ["sleep", 60], "reads the log": ["cat", tmp_path / "log.txt"]}
    runner.run_jobs([job], worker_count=1)
    assert runner.write_summary() == 1
    lines = (tmp_path / "log.txt").read_text().splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["FAILED", "TIMEOUT", "ok"]
    assert lines.count("$ false") == 2  # it was in the log before the last command ran


def test_check_scripts_use_only_flags_that_exist():
    for job in list_readme_jobs("photos", "classes", "out", MODELS, 8):
        for name, *arguments in job.values():
            assert parse_command(name, list(map(str, arguments)))
