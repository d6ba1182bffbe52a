"""Files that users publish hold no absolute paths."""

import sys
from pathlib import Path

from command_line import main
from references import generate_color_classes, save_class_directories
from torchvision.datasets import ImageFolder

import dalideg


def list_files_with_paths(files, directories):
    return [
        path.name for path in files if any(str(each).encode() in path.read_bytes() for each in directories)
    ]


def test_report_has_no_absolute_paths(run, tmp_path):
    images, labels = generate_color_classes(12, seed=7)
    save_class_directories(tmp_path / "photos", images, [("red", "green")[label % 2] for label in labels])
    dalideg.sweep(
        dalideg.load_model(run), ImageFolder(tmp_path / "photos"), "jpeg", [5], out=tmp_path / "sweep"
    )
    assert main("report", tmp_path / "sweep", "--out", tmp_path / "page") == 0
    files = [path for path in (tmp_path / "page").rglob("*.*") if path.is_file()]
    assert tmp_path / "page" / "report.html" in files
    assert list_files_with_paths(files, [tmp_path]) == []


def test_exported_models_have_no_absolute_paths(run, npz, tmp_path):
    assert main("export", "model", run, "--out", tmp_path / "exported") == 0
    files = [tmp_path / "exported" / name for name in ("model.onnx", "model.pt2", "model.json")]
    directories = [tmp_path, npz.parent, sys.prefix, Path(dalideg.__file__).parent]
    assert list_files_with_paths(files, directories) == []
