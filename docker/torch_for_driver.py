"""Print the torch requirements for this machine's driver, or nothing if PyPI's newest is compatible."""

import re
import shutil
import subprocess

from requirements import TORCH

CUDA_13_MINIMUMS = {"driver_version": 580, "compute_cap": 7.5}


def needs_cuda_12() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    for name, minimum in CUDA_13_MINIMUMS.items():
        query = ["nvidia-smi", f"--query-gpu={name}", "--format=csv,noheader"]
        output = subprocess.run(query, capture_output=True, text=True).stdout
        if any(float(value) < minimum for value in re.findall(r"^\d+\.\d+", output, re.MULTILINE)):
            return True
    return False


if __name__ == "__main__" and needs_cuda_12():
    print(*TORCH["12"])
