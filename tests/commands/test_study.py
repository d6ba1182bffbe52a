"""Recipes and studies."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from command_line import main, parse_settings, run_expecting_error

from dalideg.base.recipes import list_builtin_configs
from dalideg.commands.study.flags import StudySettings
from dalideg.commands.study.grid import read_study
from dalideg.commands.study.workers import assign_slots
from dalideg.report.published import find_published_results
from dalideg.report.series import EvaluatedRun
from dalideg.runs.sweep_metadata import SweepMetadata

RUN_COUNTS = {2: 45, 3: 39, 4: 17, 5: 17, 6: 9, 7: 6, 8: 9}


@pytest.mark.parametrize("table", RUN_COUNTS)
def test_every_endo_study_cell_has_published_results(table):
    _, cells = read_study(list_builtin_configs("study")[f"endo-table{table}"], [("seed", "0")])
    assert len(cells) == RUN_COUNTS[table] // (3 if table < 4 else 1)
    for cell in cells:
        data = cell.training.data.name
        metadata = {
            "model": {"name": cell.training.model.name},
            "data_name": data,
            "data": {"images": 10_000, "split": "test"},
            "preprocessing": {"input_size": [3, 64 if table == 5 else 32]},
        }
        for sweep in cell.sweeps:
            assert find_published_results(
                EvaluatedRun("", SimpleNamespace(metadata=SweepMetadata.from_dict(metadata)), cell.training),
                *sweep.sweep.degradation.name,
            )


def test_builtin_studies_and_recipes_parse():
    roy = read_study(list_builtin_configs("study")["roy"], [("network", "capsulenet")])[1]
    assert [cell.training.model.ntt for cell in roy] == [False, True]
    assert (
        roy[0].sweeps[5].sweep.degradation.levels == [*range(30, 0, -2), 1]
        and roy[0].sweeps[0].sweep.degradation.levels[-1] == 255
    )
    santos = read_study(list_builtin_configs("study")["santos"], [("seed", "0")])[1]
    assert len(santos) == 6 and {cell.training.optimizer.rls for cell in santos} == {"none", "on"}
    configs = {
        name: parse_settings("train", "--data", "digits", "--config", name)
        for name in list_builtin_configs("recipe")
    }
    assert (configs["edsr"].model, configs["edsr"].batch_size, configs["edsr"].lr) == ("edsr", 16, 1e-4)


def test_ranges_and_extends_are_expanded_and_validated(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("extends: [vgg16, b.yaml]\nlevels: 5:20:5\nrls: on\nmodel_args: {x: 1}")
    (tmp_path / "b.yaml").write_text("data: digits\nlr: 1e-2\nmodel_args: {y: 2}")
    config = parse_settings("train", "--config", str(tmp_path / "a.yaml"), "--model_args.z", "0.5")
    assert (config.model, config.lr, config.levels, config.rls) == ("vgg16", 0.01, [5, 10, 15, 20], "on")
    assert config.model_args == {"x": 1, "y": 2, "z": 0.5}
    assert parse_settings("eval", "run", "--levels", "0.1:0.3:0.1,9:7").levels == [0.1, 0.2, 0.3, 9, 8, 7]
    for text, expected_message in (
        ("extends: a.yaml", "circular"),
        ("lr: 1\nlr: 2", "duplicate key lr"),
        ("- 1", "must be a mapping"),
    ):
        (tmp_path / "b.yaml").write_text(text)
        assert expected_message in run_expecting_error(capsys, "train", "--config", tmp_path / "a.yaml")
    assert "at most 10,000" in run_expecting_error(capsys, "eval", "run", "--levels", "1:100:1e-9")
    assert parse_settings("eval", "--model", "a", "--data", "d", "--model=b").model == ["a", "b"]
    assert "did you mean jpeg" in run_expecting_error(
        capsys, "study", "endo-cpu", "--eval.degradation", "jpg"
    )
    assert "list of numbers" in run_expecting_error(capsys, "eval", "run", "--levels", "1:100:0")


def test_study_continues_after_a_failure_and_skips_finished_cells(npz, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dalideg.report.page.build_section_plots", lambda *_: ())
    (tmp_path / "s.yaml").write_text(f"""
train: {{data: {npz}, model: tiny-cnn, epochs: 50}}
grid:
  degradation: [blur, noise]
  way: {{wild: {{method: clean, lr: 1e30}}, clean: {{method: clean}}, boxes: {{}}}}
""")
    out = tmp_path / "out"
    study = ["study", tmp_path / "s.yaml", "--epochs", 2, "--eval.levels", 5, "--out", out, "--jobs", 2]
    assert main(*study, "--dry_run") == 0 and not out.exists()
    assert "clean: tiny-cnn" in capsys.readouterr().out
    assert "1 of 4 runs failed: wild" in run_expecting_error(capsys, *study)
    assert "left out: wild" in (out / "report.html").read_text()
    assert pd.read_csv(out / "clean" / "curve.csv")["degradation"].unique().tolist() == ["blur", "noise"]

    weights = (out / "blur_boxes" / "model.safetensors").read_bytes()
    for name in ("model.safetensors", "study.json"):
        (out / "blur_boxes" / name).unlink()
    assert main(*study, "--way", "clean,boxes") == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if "Started" in line] == [
        "blur_boxes;"
    ]
    assert (out / "blur_boxes" / "model.safetensors").read_bytes() == weights
    assert main(*study, "--way", "clean", "--epochs", 3) == 2
    assert "epochs was 2 and is now 3" in capsys.readouterr().out


def test_workers_are_assigned_to_gpus_round_robin(monkeypatch):
    monkeypatch.setattr("dalideg.commands.study.workers.resolve_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    cells = read_study(list_builtin_configs("study")["endo-table7"], [])[1]
    for options, expected_counts in (
        ({}, [1, 1, 1]),
        ({"jobs": 4}, [2, 1, 1]),
        ({"gpus_per_run": 0.5}, [2, 2, 2]),
        ({"gpus_per_run": 0.5, "jobs": 5}, [2, 2, 1]),
    ):
        slots = assign_slots(cells, StudySettings(file="", **options))
        assert slots == dict(zip(["cuda:0", "cuda:1", "cuda:2"], expected_counts, strict=True))
