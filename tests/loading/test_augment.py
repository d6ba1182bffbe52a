"""`degrade`, `Augment` and the training methods, through the public API."""

import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import BASIC_DEGRADATIONS, apply_pillow_jpeg, apply_scipy_blur, generate_images
from scipy import stats

import dalideg
from dalideg.kernels import layout
from dalideg.kernels.layout import CLEAN, DEGRADED, ERASED


def to_nchw_tensor(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def test_degrade_gives_the_same_pixels_for_every_input_type(device):
    images = generate_images(5, 13, 18)
    expected = np.stack([apply_pillow_jpeg(image, 30) for image in images])
    np.testing.assert_array_equal(dalideg.degrade(images[0], "jpeg", 30), expected[0])
    channels_last = to_nchw_tensor(images).to(device)
    strided = channels_last.repeat_interleave(2, dim=3)[..., ::2]
    for tensor in (channels_last, channels_last.contiguous(), strided):
        out = dalideg.degrade(tensor, "jpeg", torch.tensor([30] * 5, device=device))
        assert out.device == tensor.device and torch.equal(out.cpu(), to_nchw_tensor(expected))
        assert torch.equal(dalideg.degrade(tensor[2], "jpeg", 30).cpu(), to_nchw_tensor(expected)[2])
    assert dalideg.degrade(channels_last.contiguous(), "jpeg", 30).is_contiguous()


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_degrade_accepts_reversed_and_read_only_views(engine):
    images = generate_images(4, 12, 12)
    before = images.copy()
    images.flags.writeable = False
    for view in (images, images[::-1, :, ::-1, ::-1]):
        expected = [apply_pillow_jpeg(image, 20) for image in view]
        np.testing.assert_array_equal(dalideg.degrade(view, "jpeg", 20, engine=engine), expected)
    np.testing.assert_array_equal(images, before)


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_none_is_clean_and_a_batch_may_be_empty(engine):
    images = generate_images(3, 9, 9)
    out = dalideg.degrade(images, "jpeg", [None, 5, None], engine=engine)
    np.testing.assert_array_equal(out, [images[0], apply_pillow_jpeg(images[1], 5), images[2]])
    clean = dalideg.degrade(images, "blur", None, engine=engine)
    assert (clean == images).all() and not np.shares_memory(clean, images)
    assert dalideg.degrade(images[:0], "noise", [], engine=engine).shape == (0, 9, 9, 3)
    assert dalideg.Augment(engine=engine)(images[:0]).shape == (0, 9, 9, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dalideg.degrade(x, "jpeg", 0), "quality must be a whole number from 1 to 100, not 0"),
        (lambda x: dalideg.degrade(x, "jpeg", [50, 50.5]), "not 50.5"),
        (lambda x: dalideg.degrade(x, "blur", float("nan")), "sigma must be from 0 to 20"),
        (lambda x: dalideg.degrade(x, "salt-pepper", 5), "density must be from 0 to 1"),
        (lambda x: dalideg.degrade(x, "noise", "10"), "must be a number"),
        (lambda x: dalideg.degrade(x, "noise", [1, 2, 3]), "one for each of the 2 images"),
        (lambda x: dalideg.degrade(x, "jpg", 50), "did you mean jpeg"),
        (lambda x: dalideg.degrade(x.astype(int), "jpeg", 50), "must be uint8"),
        (lambda x: dalideg.degrade(x / 1, "jpeg", 50), "must have values from 0 to 1"),
        (lambda x: dalideg.degrade(x.transpose(0, 3, 1, 2), "jpeg", 50), r"\(N, H, W, 3\)"),
        (lambda x: dalideg.degrade(torch.from_numpy(x), "jpeg", 50), r"\(N, 3, H, W\)"),
        (lambda x: dalideg.degrade(x[:, :0], "jpeg", 50), r"\(N, H, W, 3\)"),
        (lambda x: dalideg.degrade(x.tolist(), "jpeg", 50), "a torch tensor or a PIL image, not list"),
        (lambda x: dalideg.degrade(np.broadcast_to(x[0, 0, 0], (20000, 20000, 3)), "blur", 1), "at most"),
        (lambda x: dalideg.Augment(method="erase_cutblur"), "did you mean erase-cutblur"),
        (lambda x: dalideg.Augment(box_prob=2), "box_prob must be from 0 to 1"),
        (lambda x: dalideg.Augment(seed=-1), "seed must be"),
        (lambda x: dalideg.Augment(levels=[]), "empty"),
        (lambda x: dalideg.Augment()(x, ids=[1]), "ids must be 2 integers"),
    ],
)
def test_invalid_arguments_raise_specific_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(generate_images(2, 8, 8))


def sample_plan_rows(method, count=40_000, size=(32, 48), **settings):
    return dalideg.Augment(method=method, **settings).plan(np.arange(count), 0, np.array([size])).rows


@pytest.mark.parametrize(
    ("method", "settings", "probabilities"),
    [
        ("clean", {}, {(CLEAN, CLEAN): 1}),
        ("mixed", {}, {(CLEAN, CLEAN): 1 / 101, (DEGRADED, DEGRADED): 100 / 101}),
        ("mixed", {"levels": [10, 50, 90]}, {(CLEAN, CLEAN): 1 / 4, (DEGRADED, DEGRADED): 3 / 4}),
        ("mixed-erase", {}, {(CLEAN, ERASED): 1 / 101, (DEGRADED, ERASED): 100 / 101}),
        ("cutblur", {}, {(CLEAN, DEGRADED): 0.5, (DEGRADED, CLEAN): 0.5}),
        ("erase-cutblur", {}, {(CLEAN, ERASED): 0.5, (DEGRADED, CLEAN): 0.5}),
        ("erase-cutblur", {"share_degraded": 0.2}, {(CLEAN, ERASED): 0.8, (DEGRADED, CLEAN): 0.2}),
        ("erase-cutblur", {"clean_box": "none"}, {(CLEAN, CLEAN): 0.5, (DEGRADED, CLEAN): 0.5}),
        ("erase-cutblur", {"degraded_box": "erase"}, {(CLEAN, ERASED): 0.5, (DEGRADED, ERASED): 0.5}),
        ("clean", {"clean_box": "erase", "box_prob": 0.3}, {(CLEAN, CLEAN): 0.7, (CLEAN, ERASED): 0.3}),
    ],
)
def test_methods_have_the_published_fill_probabilities(method, settings, probabilities):
    fills, counts = np.unique(
        sample_plan_rows(method, **settings)[:, [layout.OUTSIDE, layout.INSIDE]], axis=0, return_counts=True
    )
    actual = dict(zip(map(tuple, fills.tolist()), counts, strict=True))
    assert actual.keys() == probabilities.keys()
    for key, probability in probabilities.items():
        assert stats.binomtest(int(actual[key]), counts.sum(), probability).pvalue > 1e-4


def test_levels_flips_and_shifts_are_uniform():
    rows = sample_plan_rows("erase-cutblur")
    for column, values in (
        (layout.LEVEL, range(100)),
        (layout.FLIP, (0, 1)),
        (layout.SHIFT_Y, range(-4, 5)),
        (layout.SHIFT_X, range(-4, 5)),
    ):
        drawn, counts = np.unique(rows[:, column], return_counts=True)
        assert drawn.tolist() == list(values) and stats.chisquare(counts).pvalue > 1e-4
    columns = [
        layout.FLIP,
        layout.LEVEL,
        layout.OUTSIDE,
        layout.TOP,
        layout.LEFT,
        layout.SHIFT_Y,
        layout.SHIFT_X,
    ]
    assert np.abs(np.corrcoef(rows[:, columns].T) - np.eye(len(columns))).max() < 0.025


def test_box_sizes_and_offsets_are_uniform():
    rows = sample_plan_rows("erase-cutblur")
    for low, high, side in ((layout.TOP, layout.BOTTOM, 32), (layout.LEFT, layout.RIGHT, 48)):
        lengths, counts = np.unique(rows[:, high] - rows[:, low], return_counts=True)
        assert (
            lengths.tolist() == list(range(side // 8, side * 3 // 4))
            and stats.chisquare(counts).pvalue > 1e-4
        )
        starts, counts = np.unique(rows[rows[:, high] - rows[:, low] == 20, low], return_counts=True)
        assert starts.tolist() == list(range(side - 19)) and stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("name", BASIC_DEGRADATIONS)
def test_a_sample_depends_only_on_seed_epoch_and_id(name, device, monkeypatch):
    images, ids = to_nchw_tensor(generate_images(300, 24, 24)).to(device), np.arange(300) * 7 + 2**40
    augment = dalideg.Augment(name, seed=5)
    full_batch = augment(images, ids=ids, epoch=3)
    order = np.random.default_rng(0).permutation(300)[:37]
    assert torch.equal(augment(images[order], ids=torch.tensor(ids[order]), epoch=3), full_batch[order])
    assert torch.equal(augment(images[9], ids=int(ids[9]), epoch=3), full_batch[9])
    for threads in (1, 5):
        monkeypatch.setattr("dalideg.base.threads.get_thread_count", lambda threads=threads: threads)
        assert torch.equal(pickle.loads(pickle.dumps(augment))(images, ids=ids, epoch=3), full_batch)
    for seed, epoch, shift in ((5, 4, 0), (6, 3, 0), (6, 2, 0), (3, 5, 0), (5, 3, 1), (5, 3, 2**32)):
        other = dalideg.Augment(name, seed=seed)(images, ids=ids + shift, epoch=epoch)
        assert (other == full_batch).flatten(1).all(1).sum() == 0


def test_noise_differs_between_calls_unless_seeded():
    images = np.full((2, 8, 8, 3), 128, np.uint8)
    assert (dalideg.degrade(images, "noise", 20) != dalideg.degrade(images, "noise", 20)).any()
    seeded = dalideg.degrade(images, "noise", 20, seed=1)
    assert (seeded[0] != seeded[1]).any()
    np.testing.assert_array_equal(dalideg.degrade(images[1], "noise", 20, seed=1, ids=1), seeded[1])


class NoisyDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.augment = dalideg.Augment("noise", "mixed", share_degraded=1)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        gray = np.full((8, 8, 3), 128, np.uint8)
        return self.augment(gray).tobytes(), dalideg.degrade(gray, "noise", 20).tobytes()


@pytest.mark.parametrize(("start", "persistent"), [("fork", False), ("fork", True), ("forkserver", True)])
def test_workers_never_repeat_each_others_draws(start, persistent):
    data = NoisyDataset()
    dalideg.degrade(generate_images(300, 32, 32), "noise", 5)  # the parent's threads are running at the fork
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, multiprocessing_context=start, persistent_workers=persistent
    )
    draws = [*data[0], *(draw for _ in range(2) for pair in loader for draw in pair)]
    assert len(set(draws)) == len(draws) == 26


def test_forked_processes_draw_differently_and_can_use_threads():
    context, data = multiprocessing.get_context("fork"), NoisyDataset()
    results, large = context.SimpleQueue(), generate_images(300, 32, 32)
    expected = dalideg.degrade(large, "jpeg", 5).sum()
    children = [
        context.Process(target=lambda: results.put((data[0][0], dalideg.degrade(large, "jpeg", 5).sum())))
        for _ in range(2)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
        assert child.exitcode == 0
    first, second = results.get(), results.get()
    assert first[0] != second[0] and first[1] == second[1] == expected


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_degrade_is_thread_safe(engine):
    images = generate_images(100, 32, 32)
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda quality: dalideg.degrade(images, "jpeg", quality, engine=engine), range(1, 9))
        )
    for quality, result in enumerate(results, 1):
        np.testing.assert_array_equal(result[-1], apply_pillow_jpeg(images[-1], quality))


def test_the_callers_random_state_is_untouched():
    images = generate_images(4, 8, 8)
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    dalideg.Augment("noise", seed=0)(images)
    dalideg.degrade(images, "noise", 5)
    list(dalideg.Loader((images, [0, 1, 0, 1]), dalideg.Augment(seed=0)))
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()


@pytest.mark.parametrize("name", BASIC_DEGRADATIONS)
@given(
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    method=st.sampled_from(["cutblur", "erase-cutblur", "mixed-erase"]),
    seed=st.integers(0, 99),
)
def test_the_engines_agree(name, device, height, width, method, seed):
    images = to_nchw_tensor(generate_images(8, height, width, seed)).to(device)
    fused, dali = (
        dalideg.Augment(name, method, seed=seed, engine=engine)(images, ids=range(8))
        for engine in ("fused", "dali")
    )
    difference = (fused.float() - dali.float()).abs()
    if name == "jpeg" and device == "cuda":  # DALI's JPEG is an approximation there
        assert difference.mean() < 30
    else:
        assert difference.max() <= (1 if name == "blur" else 0)


def test_dali_blur_matches_scipy_within_rounding(device):
    images, sigmas = generate_images(300, 20, 27), np.linspace(0, 20, 300)
    expected = np.stack([apply_scipy_blur(image, sigma) for image, sigma in zip(images, sigmas, strict=True)])
    out = dalideg.degrade(to_nchw_tensor(images).to(device), "blur", sigmas, engine="dali")
    assert (out.cpu() - to_nchw_tensor(expected)).abs().max() < 0.55


def test_unseeded_objects_differ_and_labels_do_not_key_draws():
    image = generate_images(1, 16, 16)[0]
    assert len({dalideg.Augment("noise", "degraded")(image).tobytes() for _ in range(3)}) == 3
    assert len({dalideg.Augment("noise", "degraded", seed=0)(image).tobytes() for _ in range(3)}) == 1
    augment = dalideg.Augment("noise", "degraded", seed=0)
    (first, label), (second, _) = augment(image, 3), augment(image, 3)
    assert label == 3 and not np.array_equal(first, second)
