import multiprocessing
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import FAST_TRAINING_FLAGS, main
from hypothesis import HealthCheck, settings
from references import generate_color_classes

from dalideg.engines import create_engine

settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# The first test to start the fork server decides what every later worker process has imported already.
multiprocessing.set_forkserver_preload(["dalideg.commands.study.workers", "torch._dynamo"])

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a GPU")


class SkipWithoutDali:
    """An import hook, so that the GPU tests can be run on a machine that has no DALI."""

    def find_spec(self, name, *_):
        # The product asks find_spec whether DALI is there, and must get its answer.
        is_asked = sys._getframe(2).f_code.co_name == "find_spec"
        if name in ("nvidia.dali", "dalideg.engines.dali") and not is_asked:
            pytest.skip("no DALI", allow_module_level=True)


def pytest_configure(config):
    if config.getoption("--require-gpu") and not (find_spec("nvidia") and find_spec("nvidia.dali")):
        sys.meta_path.insert(0, SkipWithoutDali())
    config.addinivalue_line("markers", "cuda: runs on a real GPU, and is skipped without one")
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("torch sees no GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("running the CUDA kernels on a CPU needs g++")
    from cuda_on_cpu import Emulator

    return Emulator(tmp_path_factory.mktemp("cuda"))


class Backend:
    """The fused engine on one target, with NumPy in and out."""

    def __init__(self, name):
        self.name, self.engine = name, create_engine("fused")

    def place(self, images):
        """The engine takes any tensor for a GPU's, so a CPU tensor reaches the emulator."""
        return (
            images
            if self.name == "cpu"
            else torch.tensor(images, device="cuda" if self.name == "cuda" else "cpu")
        )

    def render(self, images, plan, normalization=None):
        out = torch.as_tensor(self.engine.render(self.place(images), plan, normalization)).cpu()
        return out.numpy() if normalization is None else out

    def degrade(self, images, name, levels, seed=0):
        from dalideg.degradations.levels import encode_levels
        from dalideg.degradations.mixtures import resolve_mixture
        from dalideg.degradations.plan import build_level_plan

        ids = np.arange(len(images))
        return self.render(
            images, build_level_plan(*encode_levels(resolve_mixture(name), levels, ids, seed), ids, seed)
        )


@pytest.fixture(params=["cpu", "emulated", CUDA])
def backend(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr("dalideg.kernels.gpu.launch", request.getfixturevalue("emulator").launch)
    return Backend(request.param)


@pytest.fixture(scope="session")
def npz(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "colours.npz"
    (train_x, train_y), (test_x, test_y) = generate_color_classes(129), generate_color_classes(30, seed=1)
    np.savez(
        path, train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y, classes=["red", "green", "=1+1"]
    )
    return path


@pytest.fixture(scope="session")
def trained(npz, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    assert (
        main(
            "train",
            "--data",
            npz,
            *FAST_TRAINING_FLAGS,
            "--device",
            "cpu",
            "--precision",
            32,
            "--out",
            folder,
        )
        == 0
    )
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "run"))
