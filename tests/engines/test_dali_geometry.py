"""The preconditions of DALI's GPU multi_paste, which its CPU backend does not have."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import generate_images

import dalideg
from dalideg.degradations.levels import LevelTable
from dalideg.degradations.methods import METHODS
from dalideg.degradations.plan import build_level_plan
from dalideg.engines import create_engine
from dalideg.engines.dali import operators
from dalideg.engines.dali.runner import PipelineRunner, create_source


@given(
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    method=st.sampled_from(list(METHODS)),
    pad=st.integers(0, 50),
    seed=st.integers(0, 999),
)
def test_paste_regions_are_in_bounds_and_empty_regions_start_outside_image(height, width, method, pad, seed):
    sizes = np.tile([height, width], (50, 1))
    plan = dalideg.Augment("noise", method, seed=seed, pad=pad).plan(np.arange(50), 0, sizes)
    for geometry in operators.build_geometries(plan, sizes):
        inputs = geometry[[operators._SIZE, operators._DEGRADED_SIZE] * 2]
        regions = (geometry[part] for part in (operators._ANCHORS, operators._TARGETS, operators._SHAPES))
        for size, anchor, target, shape in zip(inputs, *regions, strict=True):
            assert min(*anchor, *target, *shape) >= 0
            assert (anchor + shape <= size).all() and (target + shape <= (height, width)).all()
            if shape.all():
                assert size[1] == width  # every input is read with the first one's row length
            else:
                assert target.tolist() == [height, width]


def test_cutblur_rejects_mismatched_image_sizes():
    def graph(backend):
        return dalideg.fn.cutblur(
            create_source("outside", backend, "HWC"), create_source("inside", backend, "HWC")
        )

    with pytest.raises(RuntimeError):
        PipelineRunner(graph, torch.device("cpu"))(
            outside=generate_images(2, 8, 8), inside=generate_images(2, 16, 16)
        )


@pytest.mark.parametrize(("engine", "error"), [("fused", LookupError), ("dali", dalideg.InputError)])
def test_engines_reject_unknown_family_code(engine, error):
    table = LevelTable.from_single_step(np.array([[77, 1, 0, 0]], np.int32))
    with pytest.raises(error):
        create_engine(engine).render(
            generate_images(1, 8, 8), build_level_plan(table, np.array([[0]]), np.arange(1), 0)
        )
