"""Export a run's model as ONNX and torch.export files that take uint8 images, and verify their outputs."""

import io
import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.files import encode_json, write_atomically
from dalideg.commands.export import preprocess
from dalideg.commands.export.flags import ExportSettings
from dalideg.commands.stored_run import read_intensity_window
from dalideg.models.metadata import ModelMetadata, get_metadata
from dalideg.models.outputs import get_main_output
from dalideg.models.processors import ProcessorTransform
from dalideg.runs.run_directory import load_model
from dalideg.tasks import find_task

_MAX_RELATIVE_ERROR = 1e-3  # relative to max(largest absolute output, 1)


class _ExportWrapper(nn.Module):
    """Keeps the model's normalization pre-hook: exporters skip the hooks of the outermost module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return get_main_output(self.model(images))


def _create_example_batches(metadata: ModelMetadata, accepts_any_size: bool) -> list[torch.Tensor]:
    (channels, height, width) = metadata.input_size or []
    generator = torch.Generator().manual_seed(0)
    examples = []
    for batch_size, size_increment in ((2, 0), (1, 5), (3, 16)):
        size = height + size_increment * accepts_any_size, width + 2 * size_increment * accepts_any_size
        coarse = torch.rand(batch_size, channels, 4, 4, generator=generator)
        values = nn.functional.interpolate(coarse, size, mode="bilinear") * 0.8
        values += 0.2 * torch.rand(values.shape, generator=generator)
        examples.append(values if metadata.raw_white else (values * 255).byte())
    return examples


def _export_onnx(program: Any, path: Path, output_kind: str | None) -> Callable[[torch.Tensor], torch.Tensor]:
    """Write `program` to `path`. Return a function that runs the saved file."""
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        converted: Any = torch.onnx.export(
            program, input_names=["images"], output_names=["outputs"], verbose=False
        )
    for graph in (converted.model.graph, *converted.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, which contain local file paths
    if output_kind:  # so that the file is scored correctly without model.json
        converted.model.metadata_props["output_kind"] = output_kind
    converted.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _export_pt2(program: Any, path: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    """Write `program` to `path`. Return a function that runs the saved file."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in ("stack_trace", "from_node"):  # they contain local file paths
                node.meta.pop(key, None)
    file = io.BytesIO()  # torch's file writer aborts the process on a full disk
    torch.export.save(program, file)
    write_atomically(path, file.getvalue())
    with warnings.catch_warnings(action="ignore"):
        return torch.export.load(path).module()


def describe_preprocessing(run_directory: str, metadata: ModelMetadata) -> dict[str, Any]:
    """Return the entries of model.json that preprocess.py needs besides the model's metadata."""
    entries: dict[str, Any] = {}
    crop_config = metadata.crop_config
    if isinstance(crop_config.processor, ProcessorTransform):
        entries["processor_pixel_map"] = crop_config.processor.pixel_map._asdict()
    elif (
        crop_config.needs_reference_transform(np.array([crop_config.size]))[0] and metadata.task != "restore"
    ):
        entries["border_color"] = crop_config.border_color
    if window := read_intensity_window(run_directory):
        entries["intensity_window"] = window
    return entries


def export_model(settings: ExportSettings, output_directory: Path) -> str:
    """Write the model files and model.json to `output_directory`. Return a summary."""
    formats = list(dict.fromkeys(settings.formats or ["pt2", "onnx"]))
    if "onnx" in formats and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError(
            "ONNX export requires: pip install onnx onnxscript onnxruntime; or choose --formats pt2"
        )
    run_model: Any = load_model(
        settings.run or "", settings.model, settings.checkpoint, trust_code=settings.trust_code
    )
    model = _ExportWrapper(run_model).eval()
    metadata = get_metadata(run_model)
    accepts_any_size = find_task(metadata.task).accepts_any_size(metadata)
    examples = _create_example_batches(metadata, accepts_any_size)
    errors = {}
    dynamic_axes = dict.fromkeys((0, 2, 3) if accepts_any_size else (0,), torch.export.Dim.DYNAMIC)
    for name in formats:
        try:
            program = torch.export.export(model, (examples[0],), dynamic_shapes=(dynamic_axes,))
            path = output_directory / f"model.{name}"
            exported = (
                _export_onnx(program, path, metadata.output_kind)
                if name == "onnx"
                else _export_pt2(program, path)
            )
            with torch.no_grad():
                output_pairs = [(exported(images), model(images)) for images in examples]
        except OSError:
            raise
        except Exception as error:  # the exporters' errors have no common base class
            raise InputError(f"the model cannot be exported as {name}: {str(error)[:400]}") from error
        errors[name] = max(
            ((actual - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
            for actual, expected in output_pairs
        )
        if not errors[name] <= _MAX_RELATIVE_ERROR:
            raise InputError(
                f"the {name} export's outputs have a relative error of {errors[name]:.2g}, "
                f"above the limit of {_MAX_RELATIVE_ERROR:g}"
            )
    exported_metadata = {
        key: value
        for key, value in metadata.to_dict().items()
        if key
        not in ("mean", "std", "model", "model_options", "training_data", "run_directory", "checkpoint")
    }
    sidecar = {
        **exported_metadata,
        "input": str(examples[0].dtype).removeprefix("torch."),
        "largest_error": errors,
        **describe_preprocessing(settings.run or "", metadata),
    }
    if not metadata.raw_white:
        write_atomically(output_directory / "preprocess.py", Path(preprocess.__file__).read_bytes())
    write_atomically(output_directory / "model.json", encode_json(sidecar))
    return ", ".join(f"model.{name} (largest error {error:.1g})" for name, error in errors.items()) + (
        " and model.json" if metadata.raw_white else ", model.json and preprocess.py"
    )
