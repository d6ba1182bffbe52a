"""`dalideg eval`: load the models, sweep them, and print what was saved."""

from pathlib import Path

from dalideg.base.distributed import init_distributed
from dalideg.base.errors import InputError
from dalideg.base.outputs import find_unused_run_directory
from dalideg.base.settings import flatten_settings, replace_settings
from dalideg.commands.eval.corruptions import score_benchmark
from dalideg.commands.eval.flags import EvalSettings
from dalideg.commands.eval.models import load_models
from dalideg.commands.eval.tables import print_errors, print_performance, print_scores
from dalideg.commands.stored_run import open_run
from dalideg.data.readers import resolve_data_name
from dalideg.report.page import write_report
from dalideg.runs.corruption_performance import iterate_performance_tables
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import (
    CURVE_FILE,
    FAILURES_FILE,
    GRID_FILE,
    PLOT_FILE,
    REPORT_INDEX_FILE,
    REPORT_PAGE_FILE,
)
from dalideg.tasks import find_task
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.classify.corruptions import find_benchmark
from dalideg.tasks.classify.mce import iterate_generated_tables
from dalideg.tasks.classify.sweep_setup import ARCHITECTURE_CROP
from dalideg.tasks.model_setup import open_labeled_data, resolve_task
from dalideg.tasks.sweep import sweep_models
from dalideg.training.trackers import check_trackers, list_used_trackers, log_results


def _use_architecture_crop(settings: EvalSettings) -> EvalSettings:
    """Keep a classifier's crop when only its normalization is overridden."""
    is_overridden = settings.sweep.classifier.mean and not settings.sweep.samples.crop
    return replace_settings(settings, crop=ARCHITECTURE_CROP) if is_overridden else settings


def run(settings: EvalSettings) -> None:
    train_settings = open_run(settings.run, settings.plugin, settings.trust_code)
    data = resolve_data_name(settings.data or (train_settings.data.name if train_settings else ""))
    benchmark = find_benchmark(data)
    with init_distributed(settings.sweep.device) as ranks:
        if ranks.is_main_process:
            check_trackers(settings.logger or ())
        if settings.sweep.out:
            output_directory = Path(settings.sweep.out)
        elif settings.run:
            output_directory = Path(settings.run, Path(data).resolve().name if benchmark else "")
        else:
            output_directory = ranks.run_on_main(lambda: find_unused_run_directory("audit"))
        settings = replace_settings(settings, out=str(output_directory.expanduser()))
        if settings.report and not benchmark:
            OutputDirectory(output_directory).check_replaceable(REPORT_PAGE_FILE, REPORT_INDEX_FILE)
        if benchmark:
            score_benchmark(benchmark, data, _use_architecture_crop(settings), train_settings, ranks)
            return

        def count_classes() -> int:
            return len(open_labeled_data(find_task(settings.sweep.task.name), data, settings.sweep).classes)

        models = ranks.run_main_first(lambda: load_models(settings, count_classes))
        if settings.sweep.classifier.mean and issubclass(
            resolve_task(models, data, settings.sweep), ClassifierTask
        ):
            settings = _use_architecture_crop(settings)
        results = sweep_models(models, data, settings.sweep, ranks, ranks.log)

    result_directories = []
    for result in results:
        if result.saved:
            is_all_corruptions = result.table["degradation"].str.contains("/").all()
            tables = list(iterate_generated_tables(result.saved)) if is_all_corruptions else []
            for table in tables:
                print_errors(result.label, table)
            performance_tables = list(iterate_performance_tables(result.saved)) if is_all_corruptions else []
            for performance_table in performance_tables:
                print_performance(result.label, performance_table)
            if (settings.run or not settings.report) and not (tables or performance_tables):
                if len(results) > 1:
                    print(result.label)
                print_scores(result.table, result.saved)
            file_names = [
                name
                for name in (CURVE_FILE, GRID_FILE, FAILURES_FILE, PLOT_FILE)
                if (result.saved.directory / name).exists()
            ]
            print(f"Saved {', '.join(file_names)} and more in {result.saved.directory}")
            result_directories.append(str(result.saved.directory))
    for result in results:
        if result.validation_error:
            raise InputError(result.validation_error)
    if result_directories and settings.report:
        write_report(
            result_directories,
            output_directory,
            pictures=settings.sweep.pictures,
            prints_tables=not settings.run,
        )
    for directory in map(Path, result_directories):
        tracker_names = settings.logger or list_used_trackers(directory)
        log_results(directory, tracker_names, flatten_settings(settings), output_directory)
