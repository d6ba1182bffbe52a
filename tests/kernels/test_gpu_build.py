"""Checks of the GPU code that need no GPU: the kernels compile, and the DALI operators exist."""

import io
import re
import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from dali_graphs import assert_operators_have_backends
from PIL import Image
from references import BASIC_DEGRADATIONS, generate_images

import dalideg
from dalideg.base import devices
from dalideg.engines import create_engine
from dalideg.engines.pixels import Normalization
from dalideg.kernels import dispatch
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.jpeg_decoder.index import build_indexes, read_headers
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize


def record_launches(monkeypatch):
    """Return every kernel, with each signature that the engine launches it with."""
    from cuda_on_cpu import get_argument_types

    seen = {}
    monkeypatch.setattr(
        "dalideg.kernels.gpu.launch",
        lambda kernel, blocks, tensors, scalars: seen.setdefault(
            (kernel, get_argument_types(tensors, scalars))
        ),
    )
    for name, width in product(BASIC_DEGRADATIONS, (7, 8)):
        images = torch.from_numpy(generate_images(2, 8, width))
        plan = dalideg.Augment(name).plan(np.arange(2), 0, np.array([[8, width]]))
        for normalization in (None, Normalization(0.5, 0.2), Normalization(0.5, 0.2, torch.bfloat16)):
            create_engine("fused").render(images, plan, normalization)
    resize(RaggedBatch.from_images(images), (5, 5), 1)
    images = torch.from_numpy(generate_images(1, 40, 48))
    for name in ("defocus", "low-light"):
        create_engine("fused").render(
            images, dalideg.Augment(name, "degraded").plan(np.arange(1), 0, np.array([[40, 48]]))
        )
    from dalideg.kernels.jpeg_decoder.gpu import decode_files

    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG")
    _, indexes = build_indexes(ByteBatch.from_items([file.getvalue()]))
    items = ByteBatch.from_items([file.getvalue(), *indexes])
    decode_files(torch.from_numpy(items.flat), items.starts[None], read_headers(indexes))
    return list(seen)


def test_kernels_compile_with_nvrtc_without_register_spills(monkeypatch):
    import cupy
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory
    from cuda_on_cpu import transpile

    include = Path(cupy.__file__).parent / "_core" / "include"
    include_directories = [
        include,
        *(include / "cupy" / "_cccl" / name for name in ("libcudacxx", "thrust", "cub")),
    ]
    include_directories.append(find_nvidia_header_directory("cudart"))
    kernels = record_launches(monkeypatch)
    assert {kernel.__name__ for kernel, _ in kernels} == {
        "requantize_tiles",
        "filter_columns",
        "compose",
        "compute_weights",
        "resize_pixels",
        "decode_segments",
        "convert_to_rgb",
        "stage_kernel",
    }
    for kernel, types in kernels:
        result = transpile(kernel, types)
        source = f"#include <cupy/complex.cuh>\n#include <cupy/carray.cuh>\n{result.code}"
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        options = [
            *result.options,
            "-arch=sm_90",
            "-default-device",
            "--ptxas-options=-v",
            *(f"-I{f}" for f in include_directories),
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
        assert b" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, log.decode()
        ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
        nvrtc.nvrtcGetPTX(program, ptx)
        if kernel.__name__ == "compute_weights":  # these would round differently from the CPU
            assert not re.findall(rb"(?:fma|\w+\.f32).*", ptx) and b"mul.rn.f64" in ptx


def test_dali_graph_operators_have_gpu_backends():
    from dalideg.engines.dali.decoding import build_decode_graph
    from dalideg.engines.dali.engine import build_graph
    from dalideg.engines.dali.runner import build_pipeline

    graphs = [
        partial(build_graph, step_operators, has_geometry, normalization)
        for step_operators in (((0,),), ((1,), (3,)), ((0, 1, 2, 3),))
        for has_geometry in (False, True)
        for normalization in (None, Normalization(0.5, 0.2))
    ]
    for build in (*graphs, build_decode_graph, partial(build_decode_graph, regions=True, hardware=True)):
        assert_operators_have_backends(build_pipeline(build, "gpu", None))


def test_missing_cupy_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    for name in ("dalideg.kernels.cuda", "dalideg.kernels.gpu"):
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.delattr(name, raising=False)
    with pytest.raises(dalideg.InputError, match=r"pip install 'cupy-cuda1\dx"):
        dispatch.import_cuda_kernels.__wrapped__()


def test_auto_device_raises_if_torch_cannot_use_exposed_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_is_gpu_exposed", lambda: True)
    with pytest.raises(dalideg.InputError, match="install a CUDA build of torch"):
        devices.resolve_device("auto")
    assert devices.resolve_device("cpu").type == "cpu"


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_loader_batches_are_complete_on_custom_cuda_stream(engine):
    data = generate_images(2000, 32, 32), np.zeros(2000, int)
    augment = dalideg.Augment("noise", engine=engine)
    expected = torch.cat([x for x, _ in dalideg.Loader(data, augment, device="cpu")])
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.cat([x.clone() for x, _ in dalideg.Loader(data, augment, device="cuda")]).cpu()
    torch.testing.assert_close(out, expected)
