"""Score a restorer and its unrestored input on whole images, at each step of a sweep."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base import image_metrics
from dalideg.base.errors import InputError, check_integer, check_name
from dalideg.base.threads import prefetch
from dalideg.data.decoder import BadFiles
from dalideg.data.encoded_image import DecodeError
from dalideg.data.split import Split
from dalideg.degradations.resampling import downscale, upscale
from dalideg.engines import create_engine
from dalideg.engines.pixels import to_channels_last, to_device
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.partial import Scores
from dalideg.evaluation.plan import SweepPlan, SweepStep
from dalideg.evaluation.samples import select_samples
from dalideg.evaluation.saving import get_run_directory
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.pipeline import add_path_to_errors
from dalideg.models.metadata import get_metadata
from dalideg.runs.examples import write_crops
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.run_directory import read_settings
from dalideg.runs.sweeps import CROPS_FILE, Sweep
from dalideg.tasks.restore.lpips import NETWORKS, Lpips
from dalideg.tasks.restore.pairs import DEFAULT_SCALE, Pair, Pairs, open_pairs
from dalideg.tasks.restore.recipe import parse_recipe
from dalideg.tasks.restore.tiles import restore_image, to_model_input

CROP_SIDE = 96
CROP_IMAGES = 3
CROP_STEPS = 3


def _get_scoring_convention(pairs: Pairs, data_scale: int) -> tuple[str, int]:
    """Return the channels to score and the border to exclude, as is conventional for the dataset."""
    if pairs.layout == "DIV2K":
        return "rgb", pairs.scale + 6
    if pairs.layout == "RealSR":
        return "luma", data_scale
    return ("rgb", 0) if pairs.is_raw or pairs.scale == 1 else ("luma", pairs.scale)


class RestorerScorer(Scorer):
    bad_files: BadFiles

    def __init__(
        self,
        models: Sequence[nn.Module],
        data: Any,
        plan: SweepPlan,
        settings: SweepSettings,
        compute: InferenceContext,
    ) -> None:
        metadata = get_metadata(models[0])
        if len(scales := {get_metadata(model).scale for model in models}) > 1:
            raise InputError(
                f"these restorers have the scales {' and '.join(sorted(map(str, scales)))}; sweep "
                "them separately"
            )
        self.plan = plan
        self._models = models
        self._settings = settings
        self._device = compute.device
        self._scale = metadata.scale or 1
        self._raw_white = metadata.raw_white
        run = get_run_directory(models[0])
        self._data_scale = read_settings(run).data.scale if run else self._scale
        self._recipe = parse_recipe(",".join(settings.degradation.name or ()))
        self._pairs = self._open_pairs(data)
        if self._recipe.downscales_in_chain:
            self._pairs = self._pairs.with_deferred_downscale()
        self._check_data_matches_model(data)

        def open_dataset(name: Any) -> Any:
            return (self._pairs if name is data else self._open_pairs(name)).dataset

        self.samples = select_samples(models, data, settings.samples, open_dataset)
        channels, border = _get_scoring_convention(self._pairs, self._data_scale or DEFAULT_SCALE)
        restorer_settings = settings.restorer
        self._channels = restorer_settings.channels or channels
        self._border = border if restorer_settings.border is None else restorer_settings.border
        check_name("channels", self._channels, ("luma", "rgb"))
        check_integer("border", self._border, 0)
        check_integer("tile", 16 if restorer_settings.tile is None else restorer_settings.tile, 16)
        for model in models:
            compute.set_up_model(model, tuple(get_metadata(model).input_size or ()))
        self._lpips = Lpips(settings.task.lpips, compute.device) if settings.task.lpips else None
        image_metric_names = ("psnr", "ssim", "ms_ssim", *["lpips"] * bool(self._lpips))
        self.metrics = (*image_metric_names, "loss", *(f"input_{name}" for name in image_metric_names))
        self._engine = create_engine(settings.degradation.engine)
        self.bad_files = BadFiles(settings.samples.on_bad or "error")

    def _open_pairs(self, data: Any) -> Pairs:
        root = self._settings.samples.data_root
        pairs = open_pairs(data, root, self._data_scale, downscaled=self._scale > 1)
        if self._scale == 1 and pairs.scale > 1 and not pairs.is_raw:  # only its targets can be meant
            return open_pairs(data, root, 1, downscaled=False)
        return pairs

    def _check_data_matches_model(self, data: Any) -> None:
        name = ",".join(self._settings.degradation.name or ())
        downscaled, applied = self._recipe.downscales_first, self._recipe.applied
        if self._settings.degradation.degrade_at != "resized":
            raise InputError("degrade_at is for classifiers; omit it for a restorer")
        if applied and self._raw_white:
            raise InputError(f"this model cannot be swept over levels of {name}")
        matches_model = (self._pairs.scale, self._pairs.is_raw) == (self._scale, bool(self._raw_white))
        has_no_inputs = self._scale == 1 and not self._pairs.layout and (downscaled or not applied)
        if not matches_model or has_no_inputs:
            expected = "Bayer mosaics" if self._raw_white else f"RGB inputs at scale {self._scale}"
            raise InputError(f"the model takes {expected}, which {data} under {name} does not provide")

    def get_sweep_metadata(self, model: int) -> dict[str, Any]:
        preprocessing = {
            "scale": self._scale,
            "raw_white": self._raw_white,
            "channels": self._channels,
            "border": self._border,
        }
        optional_entries = {
            "tile": self._settings.restorer.tile,
            "lpips": self._lpips and self._lpips.network != NETWORKS[0] and self._lpips.network,
        }
        return {"preprocessing": preprocessing} | {
            key: value for key, value in optional_entries.items() if value
        }

    def summarize_preprocessing(self, model: int) -> str:
        inputs = f"{self._pairs.layout} pairs" if self._pairs.layout else "inputs made from clean images"
        return (
            f"{inputs} at scale {self._scale}, scored on {self._channels} with a border of {self._border} px"
        )

    def compute_fingerprint(self, split: Split) -> str:
        return self._pairs.fingerprint(split)

    def save_artifacts(self, model: int, directory: OutputDirectory, saved: Sweep, scores: Scores) -> None:
        if self._settings.pictures:
            write_crops(directory, self._make_example_crops(self._models[model], scores.ids))
        else:
            directory.remove(CROPS_FILE)

    def _load_pair(self, sample: int) -> Pair | None:
        try:
            pair = self._pairs.load(self.samples.split, sample, self._raw_white or 0)
        except DecodeError as error:
            self.bad_files.record(str(error.path), error.reason)
            return None
        if min(pair.target.shape[:2]) <= 2 * self._border:
            raise InputError(
                f"a border of {self._border} leaves no pixels of {self.samples.split.location(sample)}"
            )
        return pair

    def _restore_pair(
        self, pair: Pair, sample: int, step: SweepStep, models: Sequence[nn.Module]
    ) -> list[torch.Tensor]:
        """Return the input upscaled to the target's size, and each model's output, as uint8 (1, 3, H, W)."""
        device = self._device
        if self._raw_white:
            model_input = to_model_input(pair.input, self._raw_white, device)
            colors = torch.stack([model_input[0, 0], model_input[0, 1:3].mean(0), model_input[0, 3]], 2)
            low_resolution = (colors * 255).clamp(0, 255).round().byte()
        else:
            plan = step.build_plan(np.array([sample]), int(self._settings.samples.seed))
            needs_downscale = self._pairs.defers_downscale and step.chain is None
            start = downscale(pair.input, self._scale) if needs_downscale else pair.input
            with add_path_to_errors(self.samples.split):
                low_resolution = torch.as_tensor(self._engine.render(to_device(start[None], device), plan)[0])
            model_input = to_model_input(low_resolution, None, device)
        upscaled = torch.from_numpy(upscale(low_resolution.cpu().numpy(), self._scale)).to(device)
        # A model may modify its input in place.
        outputs = (
            restore_image(model, model_input.clone(), self._scale, self._settings.restorer.tile)
            for model in models
        )
        return [to_channels_last(upscaled[None]), *outputs]

    def _compute_metrics(self, image: torch.Tensor, target: torch.Tensor) -> list[float]:
        height, width = target.shape[2:]
        pair = [
            tensor[..., self._border : height - self._border, self._border : width - self._border] / 255
            for tensor in (image, target)
        ]
        with torch.autocast(image.device.type, enabled=False):
            perceptual_scores = [self._lpips(*pair)] if self._lpips else []
            pair = list(map(image_metrics.rgb_to_luma, pair)) if self._channels == "luma" else pair
            return [
                measure(*pair).item()
                for measure in (
                    image_metrics.compute_psnr,
                    image_metrics.compute_ssim,
                    image_metrics.compute_ms_ssim,
                )
            ] + perceptual_scores

    def _score_pair(self, pair: Pair, sample: int, step: SweepStep) -> list[list[float]]:
        """Return each model's metrics."""
        target = to_channels_last(torch.tensor(pair.target[None], device=self._device))
        upscaled, *outputs = self._restore_pair(pair, sample, step, self._models)
        input_metrics = self._compute_metrics(upscaled, target)
        return [
            [
                *self._compute_metrics(output, target),
                (output.float() - target).abs().mean().item() / 255,
                *input_metrics,
            ]
            for output in outputs
        ]

    def score_groups(
        self, groups: Iterable[np.ndarray], advance: Callable[[int], None]
    ) -> Generator[Scores, None, None]:
        steps = self.plan.steps
        id_lists = [group.tolist() for group in groups]
        with closing(
            prefetch(self._load_pair(sample) or () for group in id_lists for sample in group)
        ) as loaded:
            for group in id_lists:
                scores = {}
                for sample, pair in zip(group, loaded, strict=False):
                    if pair:
                        scores[sample] = [self._score_pair(pair, sample, step) for step in steps]
                    advance(len(steps))
                shape = len(scores), len(steps), len(self._models), len(self.metrics)
                values = np.reshape(list(scores.values()), shape).swapaxes(1, 2)
                per_image = np.moveaxis(values[..., 0], 0, 2).astype(np.float32)
                yield Scores(
                    np.array(list(scores), int),
                    values.sum(0),
                    per_image,
                    np.zeros((len(self._models), len(steps), 0, len(scores))),
                )

    def _make_example_crops(self, model: nn.Module, ids: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
        """Return input, output and target crops of a few images, by degradation and caption."""
        crops = {}
        for name, scale in self.plan.scales.items():
            steps = [step for step in self.plan.steps if step.name == name] or [self.plan.steps[0]]
            for number, sample in enumerate(ids[:CROP_IMAGES].tolist()):
                step = steps[-1 - number * len(steps) // CROP_STEPS // 2]
                if (pair := self._load_pair(sample)) is None:
                    continue
                versions = [
                    tensor[0].permute(1, 2, 0).cpu().numpy()
                    for tensor in self._restore_pair(pair, sample, step, [model])
                ]
                level = "".join(f", {scale.unit} {level:g}" for level in step.levels if len(step.levels) == 1)
                window = _find_detailed_window(pair.target)
                crops[name, f"image {sample}{level}"] = np.stack(
                    [tensor[window] for tensor in (*versions, pair.target)]
                )
        return crops


def _find_detailed_window(image: np.ndarray) -> tuple[slice, ...]:
    corners = [range(0, max(side - CROP_SIDE, 0) + 1, CROP_SIDE) for side in image.shape[:2]]
    windows = (
        np.s_[top : top + CROP_SIDE, left : left + CROP_SIDE] for top in corners[0] for left in corners[1]
    )
    return max(windows, key=lambda window: np.abs(np.diff(image[window].astype(int), axis=1)).sum())
