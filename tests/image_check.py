"""Build the image with Docker or buildah, and run the README's jobs in it as a user with no account."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

from check_runner import CheckRunner  # noqa: E402
from readme_jobs import MODELS, copy_into_classes, generate_photos, list_readme_jobs  # noqa: E402

USER = "54321:54321"
WRITE_PARQUET = """
import pathlib, pandas
paths = sorted(pathlib.Path("/data/classes").glob("*/*.jpg"))
rows = [{"image": {"bytes": path.read_bytes()}, "label": path.parent.name} for path in paths]
pandas.DataFrame(rows).to_parquet("photos.parquet")
"""
# NVRTC needs no GPU, so this finds a missing compiler library or header on any machine.
COMPILE_FOR_GPU = """
import pathlib, torch, cupy, dalideg.kernels.cuda
from cuda.pathfinder import find_nvidia_header_directory
source = '#include <cupy/carray.cuh>\\n#include <cuda_fp16.h>\\nextern "C" __global__ void kernel() {}'
headers = pathlib.Path(cupy.__file__).parent / "_core" / "include"
directories = [headers, *headers.glob("cupy/_cccl/*"), find_nvidia_header_directory("cudart")]
options = (*(f"-I{path}" for path in directories), "--std=c++17", "-arch=compute_90", "-default-device")
assert cupy.cuda.compiler._NVRTCProgram(source).compile(options)
"""


def find_builder():
    if shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0:
        return ["docker", "build"]
    if shutil.which("buildah"):
        return ["buildah", "bud", "--layers", "--isolation", "chroot"]
    raise SystemExit("image-check needs a running Docker daemon, or buildah")


@contextmanager
def open_container(builder, image, volumes):
    """Yield the command prefix that runs a program in `image`."""
    options = ["--user", USER, *(f"--volume={volume}" for volume in volumes)]
    options += [f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("HF_HUB_")]
    if builder == "docker":
        gpu_options = ["--gpus", "all"] if shutil.which("nvidia-smi") else []
        yield ["docker", "run", "--rm", *gpu_options, *options, "--entrypoint=", image]
        return
    container = subprocess.check_output(["buildah", "from", image], text=True).strip()
    try:
        yield ["buildah", "run", "--isolation", "chroot", *options, container, "--"]
    finally:
        subprocess.run(["buildah", "rm", container], capture_output=True)


def list_commands(arguments):
    """Return the README's jobs, with relative output paths, and a job for each extra."""
    commands = {"doctor": ["doctor"]}
    for job in list_readme_jobs("/photos", "/data/classes", "", arguments.model, arguments.image_count):
        commands |= job
    sweep = ["eval", "--limit", 8, "--report", "false", "--data"]
    commands |= {
        "export to ONNX": ["export", "model", "run", "--out", "exported"],
        "ONNX model": [
            *sweep,
            "/data/classes",
            "--model",
            "exported/model.onnx",
            "--split",
            "test",
            "--levels",
            10,
        ],
        "Hugging Face model": [*sweep, "/photos", "--model", "hf/microsoft/resnet-50", "--levels", 10],
        "frost": [*sweep, "/data/classes", "run", "--degradation", "imagenet-c/frost", "--out", "frost"],
        "h264": [*sweep, "/data/classes", "run", "--degradation", "h264", "--levels", 40, "--out", "h264"],
        "bench": ["bench", "--only", "alone", "--sizes", 32, "--degradation", "jpeg", "--timeout", 0],
    }
    return {
        **{name: ["dalideg", *command] for name, command in commands.items()},
        "write Parquet": ["python", "-c", WRITE_PARQUET],
        "Parquet data": ["dalideg", "doctor", "--data", "photos.parquet"],
        "import the other extras": ["python", "-c", "import mlflow, ray, s3fs, spandrel, wandb"],
        "compile for a GPU": ["python", "-c", COMPILE_FOR_GPU],
        "outputs are in the volume": ["ls", "/runs/audit/report.html", "/runs/bench/bench.csv"],
    }


def check_image(runner, arguments, cuda, scratch):
    builder, image = find_builder(), f"dalideg:cuda{cuda}"
    build = [*builder, "-f", ROOT / "docker" / "Dockerfile", "-t", image, f"--build-arg=CUDA={cuda}"]
    build += [f"--build-arg=BASE={arguments.base}"] if arguments.base else []
    if not runner.run_command(f"CUDA {cuda}: build", [*build, ROOT]):
        return
    photos = arguments.data or generate_photos(scratch / "photos", arguments.image_count)
    copy_into_classes(photos, scratch / "data" / "classes", arguments.image_count)
    (scratch / "runs").mkdir()
    (scratch / "runs").chmod(0o777)
    volumes = [f"{photos.resolve()}:/photos:ro", f"{scratch / 'data'}:/data:ro", f"{scratch / 'runs'}:/runs"]
    with open_container(builder[0], image, volumes) as prefix:
        for name, command in list_commands(arguments).items():
            runner.run_command(f"CUDA {cuda}: {name}", [*prefix, *command])
        # Only the container's user may delete what it wrote.
        subprocess.run([*prefix, "find", "/runs", "-mindepth", "1", "-delete"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", nargs="+", choices=["12", "13"], default=["12", "13"])
    parser.add_argument("--base", help="a Debian image with Python, in place of the Dockerfile's")
    parser.add_argument("--data", type=Path, help="a directory of JPEG photos (default: generated crops)")
    parser.add_argument("--model", default=MODELS, help="pretrained classifiers, separated by commas")
    parser.add_argument("--image_count", type=int, default=40)
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each command")
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("image-check-%Y%m%d-%H%M%S")))
    arguments = parser.parse_args()
    runner = CheckRunner(arguments.out / "image-check.txt", arguments.timeout)
    for cuda in arguments.cuda:
        with tempfile.TemporaryDirectory() as scratch:
            check_image(runner, arguments, cuda, Path(scratch))
    return runner.write_summary()


if __name__ == "__main__":
    sys.exit(main())
