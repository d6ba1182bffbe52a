"""Print the image's requirements, with torch, CuPy, DALI and onnxruntime built for one CUDA major version."""

import sys
import tomllib
from pathlib import Path

# PyPI's torch is built for CUDA 12 up to 2.10, and its onnxruntime-gpu up to 1.26.
TORCH = {"12": ["torch==2.10.0", "torchvision==0.25.0"], "13": ["torch==2.16.0", "torchvision==0.29.2"]}
ONNX_RUNTIME = {"12": "onnxruntime-gpu[cuda]==1.26.0", "13": "onnxruntime-gpu[cuda]>=1.32"}
OMITTED_EXTRAS = ("cuda12", "cuda13", "dev", "test-cluster")

if __name__ == "__main__":
    (cuda,) = sys.argv[1:]
    if cuda not in TORCH:
        sys.exit(f"CUDA must be {' or '.join(TORCH)}, not {cuda!r}")
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    names = [f"cuda{cuda}", *(name for name in optional if name not in OMITTED_EXTRAS)]
    extras = [line for name in names for line in optional[name]]
    for line in [*project["dependencies"], *extras, *TORCH[cuda]]:
        if line.startswith("onnxruntime"):
            line = ONNX_RUNTIME[cuda]
        print(line.replace("nvidia-dali-cuda120", f"nvidia-dali-cuda{cuda}0"))
