"""`--ignore_labels` and `--embedding` score labeled data against the model's clean outputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import main
from references import apply_pillow_jpeg
from torch.nn import functional

import dalideg


@pytest.mark.parametrize(
    ("flag", "metric", "compare"),
    [
        ("--ignore_labels", "agreement", lambda clean, degraded: clean.argmax(1) == degraded.argmax(1)),
        ("--embedding", "cosine", functional.cosine_similarity),
    ],
)
def test_flag_scores_against_the_clean_outputs(run, npz, flag, metric, compare):
    assert main("eval", run, flag, "--levels", 1, "--device", "cpu", "--report", "false") == 0
    model, images = dalideg.load_model(run).cpu().eval(), np.load(npz)["test_x"]
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    clean, degraded = (
        model((torch.tensor(batch).permute(0, 3, 1, 2) / 255 - mean) / std).detach()
        for batch in (images, np.array([apply_pillow_jpeg(image, 1) for image in images]))
    )
    curve = pd.read_csv(run / "curve.csv")
    assert "top1" not in curve
    assert curve[metric].tolist() == pytest.approx(
        [1, compare(clean, degraded).double().mean().item()], abs=1e-5
    )
