"""`FILE.onnx` or `FILE.onnx:OUTPUT`, through onnxruntime."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError, check_name, import_extra
from dalideg.base.files import read_json
from dalideg.base.threads import get_thread_count
from dalideg.models.output_kinds import OutputKind
from dalideg.models.sources.request import ModelRequest

logger = logging.getLogger("dalideg")

_NAME_PATTERN = re.compile(r"(.*\.onnx)(?::(.+))?", re.IGNORECASE)
_CUDA_PROVIDER = "CUDAExecutionProvider"
_DTYPES = {
    "tensor(uint8)": np.uint8,
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
}


class OnnxModel(nn.Module):
    """Runs on the device of its input if onnxruntime has a provider for it, and else on the CPU."""

    def __init__(self, path: Path, output_name: str | None) -> None:
        super().__init__()
        self._path = path
        self._sessions: dict[torch.device, Any] = {}
        self.execution_device = "cpu"  # of the last forward pass
        session = self._get_session(torch.device("cpu"))
        graph = import_extra("onnx", "onnx").load(path, format="protobuf", load_external_data=False)
        self.weights_digest = _hash_model_files(path, graph)
        self.output_name = _select_output(path, session.get_outputs(), output_name)

        model_input, *other_inputs = session.get_inputs()
        shape = [side if isinstance(side, int) and side > 0 else None for side in model_input.shape]
        if (
            other_inputs
            or len(shape) != 4
            or model_input.type not in _DTYPES
            or (shape[1] == 3) == (shape[3] == 3)
        ):
            raise InputError(
                f"{path} must take one batch of (N, 3, H, W) or (N, H, W, 3); "
                f"got {model_input.type} {model_input.shape}"
            )
        self._input_name = model_input.name
        self._dtype = _DTYPES[model_input.type]
        self._batch_size = shape[0]
        self._is_channels_last = shape[3] == 3
        size = shape[1:3] if self._is_channels_last else shape[2:]
        self.pretrained_cfg: dict[str, Any] = (
            {"input_size": [3, *size], "fixed_size": True} if all(size) else {}
        )
        if self._dtype == np.uint8:
            self.pretrained_cfg |= {"mean": [0.0], "std": [1.0], "input": "uint8"}
        self.pretrained_cfg |= _read_output_metadata(path, graph, self.output_name)
        sidecar = path.with_suffix(".json")  # as `dalideg export` writes it
        if sidecar.is_file() and sidecar.read_bytes().startswith(b'{\n  "format_version"'):
            self.pretrained_cfg |= read_json(sidecar)

    def _get_session(self, device: torch.device) -> Any:
        if device in self._sessions:
            return self._sessions[device]
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = get_thread_count()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the loader needs the cores
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and _CUDA_PROVIDER in runtime.get_available_providers():
            runtime.preload_dlls()
            providers.insert(0, (_CUDA_PROVIDER, {"device_id": device.index, "use_tf32": 0}))
        try:
            session = runtime.InferenceSession(self._path, options, providers=providers)
        except Exception as error:  # onnxruntime's errors have no common base class
            raise InputError(
                f"{self._path} is not a model that onnxruntime can load: {error!s:.300}"
            ) from error
        session.disable_fallback()
        if device.type == "cuda" and _CUDA_PROVIDER not in session.get_providers():
            logger.warning(
                "%s runs on the CPU, since onnxruntime has no working CUDA provider. "
                "For %s, install onnxruntime-gpu in place of onnxruntime.",
                self._path,
                device,
            )
        self._sessions[device] = session
        return session

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if not isinstance(images, torch.Tensor):
            raise InputError(
                "an ONNX detector's outputs have no standard format; wrap it in a file.py:factory"
            )
        if images.dtype != torch.float32:
            raise InputError(f"an ONNX model requires --precision 32; got {images.dtype} inputs")
        session = self._get_session(images.device)
        self.execution_device = "cuda" if _CUDA_PROVIDER in session.get_providers() else "cpu"
        values = (images * 255).round().clamp(0, 255) if self._dtype == np.uint8 else images
        values = values.permute(0, 2, 3, 1) if self._is_channels_last else values
        batch_size = self._batch_size or len(images)
        results = []
        for batch in values.cpu().split(batch_size):
            padded = np.zeros((batch_size, *batch.shape[1:]), self._dtype)
            padded[: len(batch)] = batch.numpy()
            try:
                (output,) = session.run([self.output_name], {self._input_name: padded})
            except Exception as error:
                raise RuntimeError(str(error)) from error
            results.append(torch.from_numpy(output)[: len(batch)])
        return torch.cat(results).to(images.device)


def _select_output(path: Path, outputs: list[Any], requested_name: str | None) -> str:
    """Return the requested output, the only floating-point one, or the only one named like class scores."""
    names = [output.name for output in outputs]
    if requested_name:
        check_name(f"output of {path}", requested_name, names)
        return requested_name
    float_outputs = [output.name for output in outputs if output.type in _DTYPES] or names
    for pattern in ("", "^logits$", "logit", "prob|softmax|score"):
        matches = [name for name in float_outputs if re.search(pattern, name, re.IGNORECASE)]
        if len(matches) == 1:
            return matches[0]
    raise InputError(f"{path} has the outputs {', '.join(names)}; choose one, as in {path}:{names[-1]}")


def _iterate_external_files(message: Any) -> Iterator[str]:
    """Yield the location of every tensor that an ONNX protobuf message keeps in another file."""
    if hasattr(message, "external_data"):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iterate_external_files(child)


def _read_output_metadata(path: Path, graph: Any, output_name: str) -> dict[str, Any]:
    """Return the `output_kind` that the file declares, or that its graph or its Hugging Face config shows."""
    properties = {entry.key: entry.value for entry in graph.metadata_props}
    if "output_kind" in properties:
        check_name(f"output_kind of {path}", properties["output_kind"], list(OutputKind))
        return {"output_kind": properties["output_kind"]}
    # Optimum saves config.json beside the file, and the Hub has it beside the directory onnx/.
    config_path = (path.parent.parent if path.parent.name == "onnx" else path.parent) / "config.json"
    config = properties
    if config_path.is_file() and output_name == "logits":
        with suppress(ValueError, TypeError):  # some other program's file
            config = dict(json.loads(config_path.read_bytes())) | properties
    consumers = {node.op_type for node in graph.graph.node if output_name in node.input}
    producers = {node.op_type for node in graph.graph.node if output_name in node.output}
    is_multi_label = config.get("problem_type") == "multi_label_classification" or consumers == {"Sigmoid"}
    return (
        {"output_kind": OutputKind.MULTI_LABEL_LOGITS.value}
        if is_multi_label and "Sigmoid" not in producers
        else {}
    )


def _hash_model_files(path: Path, graph: Any) -> str:
    digest = hashlib.sha256()
    for name in [path.name, *sorted(set(_iterate_external_files(graph)))]:
        with open(path.parent / name, "rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:32]


def matches_name(name: str) -> bool:
    return bool(_NAME_PATTERN.fullmatch(name))


def build_model(request: ModelRequest) -> nn.Module:
    if request.num_classes or request.arguments or not request.pretrained:
        raise InputError(
            f"{request.name} is an ONNX model with fixed weights; it can be evaluated but not trained"
        )
    file, output_name = _NAME_PATTERN.findall(request.name)[0]
    return OnnxModel(Path(file).expanduser(), output_name or None)
