"""`dalideg bench`: run the benchmarks, print the results, and save them with a machine description."""

import multiprocessing
import platform
import re
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

from dalideg import __version__
from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError, check_name
from dalideg.base.files import encode_json
from dalideg.base.outputs import find_unused_run_directory
from dalideg.base.threads import get_thread_count
from dalideg.commands.bench import (
    augmentation,
    end_to_end,
    files,
    formats,
    operators,
    pairs,
    ranks,
    real_world,
    whole_jobs,
)
from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow
from dalideg.commands.bench.baselines import BASELINE_DEGRADATIONS, list_missing_baselines
from dalideg.commands.bench.flags import BenchSettings
from dalideg.commands.bench.inputs import BenchmarkInputs
from dalideg.commands.bench.plot import plot_benchmarks
from dalideg.commands.bench.timing import Timer
from dalideg.data.readers import list_data_directories
from dalideg.degradations.mixtures import resolve_mixture
from dalideg.models.create import create_model
from dalideg.runs.output_directory import OutputDirectory

BENCHMARKS = {
    "alone": augmentation.benchmark_degradations,
    "whole": augmentation.benchmark_augmentation,
    "interfaces": augmentation.benchmark_interfaces,
    "operators": operators.benchmark_operators,
    "camera": real_world.benchmark_camera,
    "real-esrgan": real_world.benchmark_real_esrgan,
    "corruptions": real_world.benchmark_corruptions,
    "threads": augmentation.benchmark_threads,
    "files": files.benchmark_files,
    "formats": formats.benchmark_formats,
    "ranks": ranks.benchmark_ranks,
    "pairs": pairs.benchmark_pairs,
    "training": end_to_end.benchmark_training,
    "sweep": end_to_end.benchmark_sweep,
    "recipe": whole_jobs.benchmark_recipe,
    "file-training": whole_jobs.benchmark_file_training,
    "full-sweep": whole_jobs.benchmark_full_sweep,
    "startup": end_to_end.benchmark_startup,
}
COLUMNS = (
    "job,degradation,size,batch,contender,device,threads,unit,median,low,high,ratio,ratio_low,ratio_high,"
    "bandwidth,max_error,note"
)
_PACKAGES = re.compile(
    r"(torch(vision)?|numba|numpy|pillow|scipy|albumentations|kornia|timm|(opencv|cupy|nvidia-dali)-.*)"
)


def run(settings: BenchSettings) -> pd.DataFrame:
    benchmark_names = settings.only or list(BENCHMARKS)
    degradations = settings.degradation or list(BASELINE_DEGRADATIONS)
    for benchmark_name in benchmark_names:
        check_name("job", benchmark_name, BENCHMARKS)
    for name in degradations:
        resolve_mixture(name)
        if name not in BASELINE_DEGRADATIONS and set(benchmark_names) & {"whole", "files", "sweep"}:
            raise InputError(
                f"the benchmarks whole, files and sweep support only {', '.join(BASELINE_DEGRADATIONS)}; "
                f"for {name}, add --only alone"
            )
    if settings.model:
        create_model(settings.model, 2)
    output_directory = OutputDirectory(
        settings.out or find_unused_run_directory("bench"),
        list_data_directories(settings.data, settings.data_root),
    )
    if (output_directory / "bench.csv").exists():
        raise InputError(f"{output_directory.path} already holds a benchmark; choose another --out")
    output_directory.check_replaceable("bench.json", "bench.png")
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])  # so that workers start quickly
    device = resolve_device(settings.device)
    machine = describe_machine(device)
    rows = []
    with TemporaryDirectory() as temporary_directory:
        inputs = BenchmarkInputs(settings.data, settings.data_root, Path(temporary_directory), device)
        print(
            f"{machine['hardware']}; "
            + ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        )
        print(
            "Rates are medians, with their range. A ratio is a group's first rate over the row's, in paired"
            " timings, with its 95% interval."
        )
        if missing := list_missing_baselines():
            print(f"Not installed, so not measured: {', '.join(missing)}. The bench extra installs them.")
        bench = BenchmarkContext(
            settings,
            inputs,
            Timer(device, settings.repeats, settings.timeout),
            degradations,
            settings.sizes or [32, 64, 224],
        )
        for benchmark_name in benchmark_names:
            print(
                f"\n{benchmark_name}: {(BENCHMARKS[benchmark_name].__doc__ or '').replace('`', '')}",
                flush=True,
            )
            for group in BENCHMARKS[benchmark_name](bench):
                print(*map(_format_row, group), "", sep="\n", flush=True)
                rows += [{"job": benchmark_name, **row} for row in group]
    table = pd.DataFrame(rows, columns=COLUMNS.split(","))
    metadata = {**machine, "data": settings.data, "model": settings.model, "repeats": settings.repeats}
    output_directory.write("bench.json", encode_json(metadata))
    output_directory.write("bench.csv", table.to_csv(index=False, float_format="%.6g").encode())
    if rows:
        output_directory.write("bench.png", plot_benchmarks(table, machine["hardware"]))
    print(f"Saved bench.csv, bench.json and bench.png in {output_directory.path}")
    return table


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the hardware description and the versions of the relevant packages."""
    cpu_info = Path("/proc/cpuinfo")
    model_match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    instruction_set = torch.backends.cpu.get_cpu_capability()
    cpu_name = model_match[1] if model_match else platform.machine()
    hardware = f"{cpu_name} ({instruction_set}, {get_thread_count()} threads)"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, {hardware}"
    installed_versions = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = {
        name: installed_versions[name] for name in sorted(installed_versions) if _PACKAGES.fullmatch(name)
    }
    return {
        "hardware": hardware,
        "versions": {"dalideg": __version__, "python": platform.python_version(), **versions},
    }


def _format_row(row: ResultRow) -> str:
    number_format = "{:,.0f}" if row["unit"] == "img/s" else "{:.2f}"
    median, low, high = (number_format.format(row[key]) for key in ("median", "low", "high"))
    cells = [
        f"{row.get('degradation', ''):16}",
        f"{row['size']:4} px" if "size" in row else " " * 7,
        f"{row['contender']:30} {row['device']:4} {median:>11} {row['unit']:5} {f'({low} to {high})':26}",
        "{ratio:7.2f}x ({ratio_low:.2f} to {ratio_high:.2f})".format(**row) if "ratio" in row else "",
        f"{row['bandwidth']:6.1%} of bandwidth" if "bandwidth" in row else "",
        f"error {row['max_error']:<3}" if "max_error" in row else "",
        row.get("note", ""),
    ]
    return "  ".join(filter(None, cells)).rstrip()
