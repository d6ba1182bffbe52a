"""Tests of the report on synthetic sweeps."""

import html.parser

import numpy as np
import pandas as pd
import pytest
from command_line import main
from scipy import stats

from dalideg import cli
from dalideg.base.settings import flatten_settings
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.report import page, tables
from dalideg.report.series import build_cohorts, read_runs
from dalideg.report.statistics import compute_paired_difference
from dalideg.report.verdict import sort_cohort
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweep_metadata import SweepMetadata
from dalideg.runs.sweep_writing import write_sweep
from dalideg.runs.sweeps import CLEAN_KEY, ImageResults

SPECIAL_CHARACTERS = r"=<b>$\x$_|&%"
CLASSES = ("cat", "dog", SPECIAL_CHARACTERS)
LABELS = np.arange(60) % 3


def write_fake_sweep(
    directory,
    *flags,
    levels=range(100, 0, -1),
    correct_count=50,
    images="a",
    name="jpeg",
    count=60,
    **overrides,
):
    """The first `correct_count` images are correct, except those of the last class below quality 31."""
    clean = np.arange(60) < correct_count
    is_correct = {CLEAN_KEY: clean} | {
        (name, float(quality)): clean & ((LABELS < 2) | (quality > 30)) for quality in levels
    }
    top1 = [row.mean() for row in is_correct.values()]
    rows = pd.DataFrame(
        {
            "degradation": name,
            "step": range(len(is_correct)),
            "level": [np.nan, *levels],
            "n": 60,
            "top1": top1,
        }
    )
    metadata = {
        "model": {"name": "m"},
        "device": "cpu",
        "data_name": "cifar10",
        "preprocessing": {"input_size": [3, 32, 32]},
        "data": {"split": "test", "images": count, "fingerprint": images},
        "training": flatten_settings(cli.parse_command("train", ["--data", "cifar10", *map(str, flags)])),
    }
    write_sweep(
        OutputDirectory(directory),
        SweepMetadata.from_dict(metadata | overrides),
        rows,
        ImageResults(np.arange(60), LABELS, CLASSES, is_correct),
        {name: DEGRADATIONS[name]},
    )
    return directory


def read_sections(directory):
    return [section for cohort in build_cohorts(read_runs([directory])) for section in cohort.sections]


def test_report_writes_scores_and_escapes_text_in_every_format(tmp_path):
    for seed, correct_count in enumerate((48, 51, 54)):
        write_fake_sweep(tmp_path / f"a{seed}", "--seed", seed, correct_count=correct_count)
        write_fake_sweep(
            tmp_path / f"{SPECIAL_CHARACTERS}{seed}",
            "--seed",
            seed,
            "--model",
            SPECIAL_CHARACTERS,
            correct_count=correct_count - 27,
        )
    out = tmp_path / "out"
    assert main("report", tmp_path, "--out", out) == 0
    scores = pd.read_csv(out / "tables" / "jpeg-top1.csv", index_col=["series", "interval"])
    assert scores.loc[("small-cnn", "clean"), ["seeds", "top1", "sd"]].tolist() == pytest.approx(
        [3, 0.85, 0.05]
    )
    assert scores.loc[("small-cnn", "21-40"), "top1"] == pytest.approx(0.85 * 5 / 6)
    assert scores.loc[(f"'{SPECIAL_CHARACTERS}", "all"), "top1"] == pytest.approx(0.4 * 91 / 101)
    assert pd.read_csv(out / "tables" / "jpeg-limits.csv")["level"].fillna(0).tolist() == [30, 0]  # at chance
    assert pd.read_csv(out / "tables" / "jpeg-classes.csv").iloc[0, 1:].tolist() == [
        f"'{SPECIAL_CHARACTERS}",
        20,
        pytest.approx(0.85),
        0,
    ]
    difference = pd.read_csv(out / "tables" / "jpeg-differences.csv", index_col="interval").loc["clean"]
    assert (difference["difference"], difference["verdict"]) == (pytest.approx(0.45), "better")
    markdown, latex = ((out / "tables" / f"jpeg-top1.{kind}").read_text() for kind in ("md", "tex"))
    assert "**85.0 ± 5.0**" in markdown and r"| =\<b\>\$\\x\$\_\|\&% |" in markdown
    assert r"=\textless{}b\textgreater{}\$\textbackslash{}x\$\_\textbar{}\&\% & 3" in latex
    assert r"\textbf{85.0 $\pm$ 5.0}" in latex and r"\toprule" in latex
    assert {path.name for path in (out / "plots").iterdir()} == {
        f"{name}.{kind}"
        for name in ("jpeg-curves", "jpeg-mild", "jpeg-trade-off")
        for kind in ("png", "svg", "pdf")
    }

    texts, sources = [], []
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda _, pairs: sources.extend(
        value for key, value in pairs if key in ("src", "href")
    )
    parser.feed((out / "report.html").read_text())
    assert (
        SPECIAL_CHARACTERS in texts
        and len(sources) == 4
        and all(source.startswith("data:") for source in sources)
    )


def test_new_report_removes_only_stale_report_files(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "build_section_plots", lambda *_: ())
    first, second = (
        write_fake_sweep(tmp_path / "a", levels=[5]),
        write_fake_sweep(tmp_path / "b", levels=[5], name="noise"),
    )
    assert main("report", first, "--out", tmp_path) == 0
    (tmp_path / "tables" / "mine.csv").touch()
    assert main("report", second, "--out", tmp_path) == 0
    assert {path.stem.partition("-")[0] for path in (tmp_path / "tables").iterdir()} == {
        "mine",
        "noise",
        "method",
    }


def test_only_other_seeds_of_the_same_experiment_are_averaged(tmp_path):
    write_fake_sweep(tmp_path / "a")
    write_fake_sweep(
        tmp_path / "b", "--seed", 1, "--lr", 0.003, "--share_degraded", 0.5
    )  # the defaults, written out
    write_fake_sweep(tmp_path / "c", "--seed", 2, "--epochs", 3)
    write_fake_sweep(tmp_path / "d", "--seed", 3, levels=[50, 10])
    write_fake_sweep(tmp_path / "e", "--seed", 4, images="other")
    write_fake_sweep(tmp_path / "f", "--seed", 1)
    first, second = read_sections(tmp_path)
    assert [[run.name for run in series.runs] for series in first.series] == [["a", "b"], ["c"], ["d"], ["f"]]
    assert first.spans == {"10": [10], "50": [50], "clean": [None], "all swept": [None, 50, 10]}
    assert len({series.label for series in first.series}) == 4 and len(second.series) == 1


def test_labels_and_overview_distinguish_training_methods(tmp_path):
    for name, flags in {
        "a": ["--method", "clean", "--degradation", "blur"],
        "b": ["--method", "erase-cutblur", "--box_prob", 0.4],
        "c": ["--clean_box", "none"],
        "d": ["--method", "mixed"],
    }.items():
        write_fake_sweep(tmp_path / name, *flags, levels=[10], correct_count=30 if name == "a" else 60)
    write_fake_sweep(tmp_path / "d", "--method", "mixed", levels=[50], name="noise", correct_count=60)
    (cohort,) = build_cohorts(read_runs([tmp_path]))
    assert tables.build_overview_table(sort_cohort(cohort)).rows[2:] == [
        ["mixed", "jpeg", "100.0", "83.3", "100.0"],
        ["clean", "clean images", "50.0", "41.7", ""],
    ]
    assert [series.label for series in cohort.sections[0].series] == [
        "clean",
        "erase-cutblur, box_prob 0.4",
        "boxes none/cutblur",
        "mixed",
    ]


@pytest.mark.parametrize(
    ("flags", "count", "shown"),
    [
        ([], 10_000, True),
        (["--epochs", 5], 10_000, False),
        ([], 500, False),
        (["--degradation", "blur"], 10_000, False),
    ],
)
def test_published_results_appear_only_for_the_papers_recipe(tmp_path, flags, count, shown):
    recipe = ["--config", "vgg16", "--method", "erase-cutblur"]
    (section,) = read_sections(write_fake_sweep(tmp_path / "a", *recipe, *flags, count=count))
    rows = tables.build_score_table(section, "top1").rows
    assert [[row[0], row[2], row[-1]] for row in rows[1:]] == [
        ["published, Table 2", "92.2 ± 0.1", "86.2 ± 0.1"]
    ] * shown


def test_single_seed_interval_matches_the_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 1, 40))
    expected = stats.ttest_rel(first[0], second[0]).confidence_interval()
    assert compute_paired_difference(first, second)[1:] == pytest.approx(tuple(expected))


def test_false_positive_rate_is_bounded_with_seed_variance():
    random, false_positives = np.random.default_rng(0), 0
    for _ in range(400):
        probabilities = random.random(2000) + random.normal(0, 0.03, (2, 3, 1))
        _, low, high = compute_paired_difference(*(random.random((2, 3, 2000)) < probabilities).astype(float))
        false_positives += low > 0 or high < 0
    assert 4 < false_positives < 30


def test_a_tie_has_no_leader(tmp_path):
    write_fake_sweep(tmp_path / "a", "--method", "clean")
    write_fake_sweep(tmp_path / "b", "--method", "mixed")
    (section,) = read_sections(tmp_path)
    assert tables.build_findings(section)[1] == "On clean images, clean ties with mixed at 83.3%."
    assert not any("leads" in sentence for sentence in tables.build_findings(section))


def test_findings_list_settings_that_labels_omit(tmp_path):
    write_fake_sweep(
        tmp_path / "a", "--method", "clean", "--lr", 0.1, restrict_classes=True, training_data="1"
    )
    write_fake_sweep(tmp_path / "b", training_data="1")
    (section,) = read_sections(tmp_path)
    assert "also differ in lr, eval restrict_classes" in tables.build_findings(section)[-1]
    write_fake_sweep(tmp_path / "c", "--seed", 1, training_data="2")
    write_fake_sweep(tmp_path / "d", "--seed", 2, training_data="1", checkpoint="best")
    write_fake_sweep(
        tmp_path / "d", "--seed", 2, training_data="1", checkpoint="best", name="noise", levels=[]
    )
    (cohort,) = build_cohorts(read_runs([tmp_path]))
    assert [len(series.runs) for series in cohort.sections[0].series] == [1] * 4
    assert tables.build_overview_table(cohort) is None


def test_single_run_section_keeps_its_distinguishing_label(tmp_path):
    write_fake_sweep(tmp_path / "a", levels=[10])
    write_fake_sweep(tmp_path / "b", "--degradation", "noise", levels=[10], name="noise")
    labels = [section.series[0].label for section in read_sections(tmp_path)]
    assert labels == ["trained on jpeg", "trained on noise"]
