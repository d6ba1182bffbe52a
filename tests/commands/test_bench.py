"""The baselines compute equivalent outputs, and every benchmark is reported. No timing is asserted."""

import json
import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from references import BASIC_DEGRADATIONS, generate_color_classes, generate_images, save_class_directories

from dalideg.cli import main
from dalideg.commands.bench import augmentation, baselines, command, pairs, real_world, timing
from dalideg.engines import create_engine
from dalideg.engines.pixels import Normalization, to_channels_last


@pytest.mark.parametrize("name", BASIC_DEGRADATIONS)
def test_every_baseline_matches_the_full_augmentation(name, device):
    images = generate_images(24, 32, 32)[::3].copy()
    case = augmentation.build_augmentation_case(name, images, torch.device(device))
    engine, normalization = create_engine("fused"), Normalization(baselines.MEAN, baselines.STD)
    expected = to_channels_last(engine.render(images, case.plan, normalization))
    degraded = (
        to_channels_last(
            engine.render(np.ones_like(images), case.plan.to_fill_mask(baselines.layout.DEGRADED))
        )
        > 0
    )
    clean = to_channels_last(
        engine.render(images, case.plan.to_fill_mask(baselines.layout.DEGRADED), normalization)
    )
    implementations = baselines.build_baselines(case)
    assert len(implementations) == (5 if name == "salt-pepper" else 6) - len(
        baselines.list_missing_baselines()
    )
    for library, implementation in implementations.items():
        actual = implementation.run().cpu()
        torch.testing.assert_close(actual[~degraded], expected[~degraded], atol=1e-4, rtol=0, msg=library)
        distortion, expected_distortion = (
            (output - clean)[degraded].abs().mean().item() for output in (actual, expected)
        )
        assert distortion == pytest.approx(expected_distortion, rel=0.25), library


def test_bench_reports_every_benchmark_on_user_data(tmp_path, monkeypatch, capsys, device):
    monkeypatch.setattr(augmentation, "EPOCH_PIXELS", {device: 4096})
    monkeypatch.setattr(augmentation.BenchmarkContext, "bandwidth", 1e10)
    monkeypatch.setattr(pairs, "IMAGE_SIZE", (200, 196))
    monkeypatch.setattr(pairs, "PATCHES_PER_IMAGE", dict.fromkeys(pairs.PATCHES_PER_IMAGE, 2))
    monkeypatch.setattr(real_world, "CORRUPTIONS", ["contrast", "gaussian_blur"])
    save_class_directories(tmp_path / "data", *generate_color_classes(12))
    flags = [
        "--data",
        tmp_path / "data",
        "--sizes",
        16,
        "--batch_size",
        4,
        "--repeats",
        1,
        "--timeout",
        0,
        "--degradation",
        "jpeg",
        "--device",
        device,
    ]
    arguments = ["bench", *map(str, flags), "--model", "tiny-cnn", "--out", str(tmp_path)]
    assert main(arguments) == 0
    table = pd.read_csv(tmp_path / "bench.csv")
    assert set(table["job"]) >= set(command.BENCHMARKS) - {"threads"}
    assert (table["median"] > 0).all()
    errors = table.query("job == 'alone'").set_index("contender")["max_error"]
    assert errors["dalideg fused"] == errors["Pillow and SciPy"] == 0 < errors["Kornia"]
    assert (
        "torch" in json.loads((tmp_path / "bench.json").read_text())["versions"]
        and (tmp_path / "bench.png").is_file()
    )
    assert main(arguments) == 2 and "already holds" in capsys.readouterr().err


def get_affinity(_):
    return sorted(os.sched_getaffinity(0))


def test_baseline_workers_get_the_cores_of_their_comparison():
    def get_worker_affinity():
        pin = partial(timing.pin_worker, os.sched_getaffinity(0))
        (affinity,) = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=get_affinity, worker_init_fn=pin
        )
        return affinity

    all_cores = get_affinity(None)
    with timing.limit_cores(1):
        assert get_worker_affinity() == all_cores[:1]
    assert get_worker_affinity() == all_cores
