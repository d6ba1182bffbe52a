"""Detect the installed driver and CUDA libraries, and check that they are compatible."""

import ctypes
import platform
import re
from dataclasses import dataclass
from importlib import metadata

import torch

from dalideg import __version__


@dataclass(frozen=True)
class CudaSetup:
    driver_cuda: tuple[int, int] | None  # the newest CUDA that the driver runs
    torch_cuda: int | None  # the major version that torch was built for
    cupy: dict[str, str]  # each installed build, with its version
    dali: dict[str, str]
    gpus: tuple[str, ...] = ()
    capabilities: tuple[int, ...] = ()  # of each GPU, as 90 for 9.0
    min_capability: int = 0  # the lowest capability that torch has code for

    def format_lines(self) -> list[str]:
        def format_builds(versions: dict[str, str]) -> str:
            return ", ".join(f"{name} {version}" for name, version in versions.items()) or "not installed"

        return [
            f"dalideg  {__version__}, Python {platform.python_version()}, Numba {metadata.version('numba')}",
            "driver   " + ("for CUDA up to {}.{}".format(*self.driver_cuda) if self.driver_cuda else "none"),
            f"GPUs     {', '.join(self.gpus) or 'none that torch can use'}",
            f"torch    {torch.__version__}, "
            + (f"CUDA {torch.version.cuda}" if self.torch_cuda else "CPU build"),
            f"CuPy     {format_builds(self.cupy)}",
            f"DALI     {format_builds(self.dali)}",
        ]

    def find_mismatches(self) -> list[str]:
        """Return a message for each incompatibility, with the command that fixes it."""
        if self.driver_cuda is None:
            return []
        driver = self.driver_cuda[0]
        if driver < 12:
            return ["The driver is too old for CUDA 12. Install NVIDIA driver 525 or newer."]
        messages = []
        cuda = self.torch_cuda
        if cuda is None or not 12 <= cuda <= driver:
            cuda = min(driver, 13)
            messages.append(
                f"This torch is incompatible with the driver: "
                "pip install --force-reinstall torch torchvision "
                f"--index-url https://download.pytorch.org/whl/{'cu126' if cuda == 12 else 'cu130'}"
            )
        elif min(self.capabilities, default=self.min_capability) < self.min_capability:
            cuda = 12
            messages.append(
                f"This torch needs compute capability {self.min_capability / 10}, and a GPU has "
                f"{min(self.capabilities) / 10}: pip install --force-reinstall torch torchvision "
                "--index-url https://download.pytorch.org/whl/cu126"
            )
        expected_cupy = f"cupy-cuda{cuda}x"
        if {name: version.partition(".")[0] for name, version in self.cupy.items()} != {expected_cupy: "14"}:
            messages.append(
                f"CuPy must be one build, 14, for CUDA {cuda}: "
                + _format_reinstall_command(self.cupy, f"{expected_cupy}==14.2.*")
            )
        if len(self.dali) != 1 or (driver == 12 and "nvidia-dali-cuda120" not in self.dali):
            messages.append(
                "DALI must be one build that the driver supports: "
                + _format_reinstall_command(self.dali, "nvidia-dali-cuda120")
            )
        return messages


def _format_reinstall_command(installed: dict[str, str], requirement: str) -> str:
    removal = f"pip uninstall -y {' '.join(installed)} && " if installed else ""
    return f"{removal}pip install '{requirement}'"


def _get_driver_cuda_version() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if status else (version.value // 1000, version.value % 1000 // 10)


def detect_setup() -> CudaSetup:
    versions = {
        package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    supported_capabilities = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
    return CudaSetup(
        _get_driver_cuda_version(),
        int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None,
        {name: version for name, version in versions.items() if name.partition("-")[0] == "cupy"},
        {name: version for name, version in versions.items() if name.startswith("nvidia-dali-cuda")},
        tuple(f"{gpu.name} (compute capability {gpu.major}.{gpu.minor})" for gpu in gpus),
        tuple(10 * gpu.major + gpu.minor for gpu in gpus),
        min(supported_capabilities, default=0),
    )
