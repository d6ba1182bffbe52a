"""Chains, mixtures, cutout and a user's own filter, in both engines and in `dalideg.fn`."""

import numpy as np
import pytest
import torch
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from hypothesis import given
from hypothesis import strategies as st
from references import BASIC_DEGRADATIONS, VARIANT_DEGRADATIONS, generate_images
from scipy import ndimage, stats

import dalideg
from dalideg import Augment, InputError, degrade
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.engines.dali.runner import PipelineRunner, convert_to_pixels, create_source
from dalideg.kernels import layout
from dalideg.report.series import build_cohorts, read_runs


@given(
    names=st.lists(
        st.sampled_from(BASIC_DEGRADATIONS + VARIANT_DEGRADATIONS), min_size=2, max_size=4, unique=True
    ),
    seed=st.integers(0, 999),
)
def test_chain_equals_sequential_steps(backend, names, seed):
    generator = np.random.default_rng(seed)
    images = expected = generate_images(4, *generator.integers(1, 40, 2), seed)
    levels = [tuple(generator.choice(DEGRADATIONS[name].grid) for name in names) for _ in range(3)]
    for name, step_levels in zip(names, zip(*levels, strict=True), strict=True):
        expected = degrade(expected, name, [None, *step_levels], seed=seed)
    np.testing.assert_array_equal(backend.degrade(images, "+".join(names), [None, *levels], seed), expected)
    np.testing.assert_array_equal(backend.degrade(images, "+".join(names), levels[0], seed)[1], expected[1])


@pytest.mark.parametrize("chain", ["noise+noise", "mono-noise+noise"])
def test_the_noises_of_a_chain_are_independent(chain):
    noisy = degrade(np.full((8, 64, 64, 3), 128, np.uint8), chain, (12, 16), seed=0)
    assert noisy.std() == pytest.approx(20, rel=0.01)


def test_salt_pepper_is_independent_of_preceding_gaussian_noise():
    noisy = degrade(np.full((8, 64, 64, 3), 128, np.uint8), "noise+salt-pepper", (10, 0.3), seed=0)
    assert noisy[(noisy > 0) & (noisy < 255)].std() == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("name", ["jpeg", "blur=1+jpeg"])
def test_scalar_level_accepts_numpy_types_and_singleton_sequences(name):
    image = generate_images(1, 16, 16)
    for level in (np.int64(30), np.array(30.0), np.array([30]), [30]):
        assert np.array_equal(degrade(image, name, level), degrade(image, name, 30))
    with pytest.raises(InputError, match="each of the 2 images"):
        degrade(generate_images(2, 16, 16), name, np.array([30]))


def test_mixture_samples_one_chain_per_image_by_weight():
    images = generate_images(1, 9, 9).repeat(2000, axis=0)
    mixed = degrade(images, "jpeg:3,blur+noise", (10, 2, 5), seed=1)
    first, second = (
        (mixed == degrade(images, *part, seed=1)).all((1, 2, 3))
        for part in (("jpeg", 10), ("blur+noise", (2, 5)))
    )
    assert (first != second).all() and stats.binomtest(first.sum(), 2000, 0.75).pvalue > 1e-3


def test_training_samples_step_levels_independently():
    augment = Augment("jpeg,blur+noise:3", "degraded", levels=[0.1, 0.2, 1])
    assert augment.levels == ((91, 81, 1), (0.5, 1, 5), (5, 10, 50))
    steps = augment.plan(np.arange(9000), 0, np.array([[8, 8]])).rows[:, layout.LEVEL :]
    pairs, counts = np.unique(steps, axis=0, return_counts=True)
    assert len(pairs) == 12 and stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    "name", [*VARIANT_DEGRADATIONS, "mono-noise+jpeg,salt-pepper,jpeg", "jpeg+motion-blur,blur,window-blur"]
)
def test_dali_engine_and_fn_match_fused_engine(name):
    images, ids = generate_images(24, 21, 30), np.arange(24)
    fused, dali = (
        Augment(name, clean_box="cutout", seed=0, engine=engine)(images, ids=ids)
        for engine in ("fused", "dali")
    )
    assert np.abs(fused.astype(int) - dali).max() <= ("blur" in name)

    def graph(backend):
        return dalideg.fn.augment(
            create_source("images", backend, "HWC"), name, ids=create_source("ids"), clean_box="cutout"
        )

    out = PipelineRunner(graph, torch.device("cpu"))(images=images, ids=ids[:, None])
    np.testing.assert_array_equal(convert_to_pixels(out.as_tensor()), fused)


def test_fn_degrade_applies_chain_with_per_sample_levels():
    images, levels = generate_images(5, 20, 20), np.array([[index, 10 + index] for index in range(5)])

    def graph(backend):
        return dalideg.fn.degrade(
            create_source("images", backend, "HWC"),
            "noise+jpeg",
            create_source("levels"),
            ids=create_source("ids"),
        )

    out = PipelineRunner(graph, torch.device("cpu"))(images=images, levels=levels, ids=np.arange(5)[:, None])
    np.testing.assert_array_equal(
        convert_to_pixels(out.as_tensor()), degrade(images, "noise+jpeg", levels, seed=0)
    )


@pytest.mark.parametrize("degrade_at", ["resized", "native"])
def test_cutout_fills_uniformly_centered_square_with_mean(degrade_at):
    data = np.full((3000, 16, 16, 3), 255, np.uint8), np.zeros(3000, int)
    augment = Augment("blur", clean_box="cutout", degraded_box="cutout", cutout=6, pad=0)
    loader = dalideg.Loader(
        data, augment, 3000, mean=(0.2, 0.4, 0.6), std=1, degrade_at=degrade_at, device="cpu"
    )
    images, _ = next(iter(loader))
    holes = (images.abs() < 1e-6).all(1)
    assert torch.equal(holes, images[:, 0] < 0.79)
    heights = holes.any(2).sum(1)
    assert torch.equal(holes.sum((1, 2)), heights * holes.any(1).sum(1))
    assert stats.chisquare(heights.bincount()[3:], 3000 * np.array([1, 2, 2, 11]) / 16).pvalue > 1e-3


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_register_filter_matches_scipy_and_rejects_invalid_taps(engine, monkeypatch):
    monkeypatch.setitem(DEGRADATIONS, "smear", None)
    dalideg.register_filter("smear", lambda size: (np.bartlett(size), [1, 2, 1]), [3, 5, 7], unit="size")
    images = generate_images(3, 17, 12)
    taps = np.outer(np.bartlett(7), [1, 2, 1])
    expected = ndimage.correlate(images.astype(float), taps[None, :, :, None] / taps.sum(), mode="nearest")
    assert np.abs(degrade(images, "smear", 7, engine=engine) - expected).max() < 0.55
    for taps, cause in (([-1, 2, -1], "sum above 0"), ([1, np.nan, 1], "finite"), ([1, 1], "odd number")):
        with pytest.raises(InputError, match=cause):
            dalideg.register_filter("wrong", lambda _, taps=taps: taps, [1])


@pytest.mark.parametrize(
    ("name", "levels", "cause"),
    [
        ("blur+jpeg", 40, "tuple of 2 levels"),
        ("blur+jpeg", [1, 2, 3], "tuple of 2 levels"),
        ("blur+jpeg", [(1, 2), (1,), None], "tuple of 2 levels"),
        ("blur+jpeg", (40, 1.5), "blur sigma must be from 0 to 20"),
        ("blur+jpg", (1, 1), "did you mean jpeg"),
        ("blur:0,jpeg", (1, 1), "above 0"),
        ("motion-blur", 4, "an odd number"),
    ],
)
def test_degrade_rejects_invalid_names_and_levels(name, levels, cause):
    with pytest.raises(InputError, match=cause):
        degrade(generate_images(3, 4, 4), name, levels)


def test_edited_filter_invalidates_stored_results(npz, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(DEGRADATIONS, "box", None)
    plugin, run = tmp_path / "filters.py", tmp_path / "run"
    text = "import dalideg\ndalideg.register_filter('box', lambda r: [1] * int({} * r + 1), [1, 2])"
    plugin.write_text(text.format(2))
    train = [
        "train",
        "--data",
        npz,
        *FAST_TRAINING_FLAGS,
        "--plugin",
        plugin,
        "--degradation",
        "box",
        "--out",
        run,
    ]
    assert main(*train) == 0
    assert main("eval", run, "--degradation", "box,box+jpeg") == 0
    plugin.write_text(text.format(10))
    for name in ("box", "box+jpeg"):
        assert f"another definition of {name};" in run_expecting_error(
            capsys, "eval", run, "--degradation", name, "--trust_code"
        )
    assert "box filter's data has changed" in run_expecting_error(capsys, *train, "--resume")
    assert main("eval", run, "--trust_code", "--out", tmp_path / "again") == 0
    (cohort,) = build_cohorts(read_runs([tmp_path]))
    assert [len(section.series) for section in cohort.sections] == [1, 1, 1]
