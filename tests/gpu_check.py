"""Run everything that needs a real GPU, and write each result to gpu-check.txt."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).parent
sys.path.insert(0, str(TESTS / "support"))

from check_runner import CheckRunner  # noqa: E402
from readme_jobs import MODELS, copy_into_classes, generate_photos, list_readme_jobs  # noqa: E402

IMAGE_COUNT = 1000
DALIDEG = [sys.executable, "-m", "dalideg"]


def list_correctness_jobs(arguments, photos, scratch):
    """Return the jobs that may share the GPU, with the least exercised code first."""
    classes = copy_into_classes(photos, scratch / "classes", arguments.image_count)
    device_flag = ["--device", arguments.device]
    jobs = [
        {
            name: [*DALIDEG, *command, *([] if command[0] == "check" else device_flag)]
            for name, command in job.items()
        }
        for job in list_readme_jobs(photos, classes, scratch, arguments.model, arguments.image_count)
    ]
    sweep = [
        *DALIDEG,
        "eval",
        "--model",
        arguments.model.split(",")[0],
        "--data",
        photos,
        "--report",
        "false",
    ]
    sweep += [
        "--degradation",
        "blur=1+noise=10+jpeg",
        "--levels",
        "50,10",
        "--limit",
        arguments.image_count // 4,
    ]
    pytest = [sys.executable, "-m", "pytest", TESTS, "-q", "-m", "cuda", "--require-gpu", "--tb=short"]
    return [
        {"doctor": [*DALIDEG, "doctor", *device_flag]},
        *jobs,
        {
            "sweep on the GPU": [*sweep, *device_flag, "--out", scratch / "gpu"],
            "sweep on the CPU": [*sweep, "--device", "cpu", "--out", scratch / "cpu"],
            "compare the sweeps": [
                *[sys.executable, TESTS / "support" / "compare_curves.py"],
                *[scratch / "gpu" / "curve.csv", scratch / "cpu" / "curve.csv"],
            ],
        },
        {"GPU tests": [*pytest, "-n", max(os.cpu_count() // 3, 1), "--dist", "worksteal"]},
    ]


def list_benchmarks(arguments, photos):
    """Return one job, because a timing needs the machine to itself."""
    bench = [*DALIDEG, "bench", "--device", arguments.device, "--data", photos, "--timeout", 0.5]
    jobs = {
        "files": ["files", "--repeats", 3],
        "degradations": ["alone,whole,operators", "--sizes", "32,224"],
        "corruptions": ["corruptions"],
    }
    return [
        {
            f"time the {name}": [*bench, "--only", *flags, "--out", arguments.out / name]
            for name, flags in jobs.items()
        }
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of JPEG photos (default: generated crops)")
    parser.add_argument("--model", default=MODELS, help="pretrained classifiers, separated by commas")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--image_count", type=int, default=IMAGE_COUNT)
    parser.add_argument("--only", choices=["correctness", "speed"])
    parser.add_argument("--timeout", type=float, default=240, help="seconds for each command")
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S")))
    arguments = parser.parse_args()
    runner = CheckRunner(arguments.out / "gpu-check.txt", arguments.timeout)
    with tempfile.TemporaryDirectory() as scratch:
        photos = arguments.data or generate_photos(Path(scratch, "photos"), arguments.image_count)
        if arguments.only != "speed":
            jobs = list_correctness_jobs(arguments, photos, Path(scratch))
            runner.run_jobs(jobs, max(os.cpu_count() // 2, 1))
        if arguments.only != "correctness":
            runner.run_jobs(list_benchmarks(arguments, photos), 1)
    return runner.write_summary()


if __name__ == "__main__":
    sys.exit(main())
