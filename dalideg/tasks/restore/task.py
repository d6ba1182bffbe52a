"""The restoration task."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from dalideg.base.errors import InputError, check_integer, check_name
from dalideg.base.image_metrics import compute_psnr
from dalideg.base.settings import replace_settings
from dalideg.base.transfer import upload
from dalideg.data.dataset import Dataset
from dalideg.degradations.levels import NO_LEVELS, build_mixture_table
from dalideg.degradations.methods import METHODS
from dalideg.degradations.mixtures import resolve_mixture
from dalideg.degradations.registry import DOWNSCALE
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.plan import FGSM, SweepPlan, plan_sweep
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.kernels.rng import check_seed
from dalideg.loading.batches import Batch, BatchLoader
from dalideg.loading.smoothing import sample_target_offsets
from dalideg.models.create import create_model
from dalideg.models.metadata import ModelMetadata, get_metadata
from dalideg.models.placement import create_dummy_input, run_dry_forward
from dalideg.models.sources import spandrel_files
from dalideg.runs.settings import TrainSettings
from dalideg.tasks.restore.pairs import DEFAULT_SCALE, open_pairs
from dalideg.tasks.restore.patches import PatchLoader, mixes_in_targets
from dalideg.tasks.restore.recipe import AUTO, NONE, Recipe, parse_recipe
from dalideg.tasks.restore.scorer import RestorerScorer
from dalideg.tasks.task import Task, TaskModel, TrainingContext, TrainingData
from dalideg.training.initial_model import build_initial_model, get_model_options, prepare_model

DEFAULT_INPUT_SIDE = 48
DEFAULT_RAW_SIDE = 448
# The offset radius of --rls full in gray levels: the paper's values for EDSR and PyNET
RLS_RADIUS = 4.5
RAW_RLS_RADIUS = 12.0


class Restoration(Task):
    name = "restore"
    metric = "psnr"
    defaults: ClassVar = {
        "model": "edsr-baseline",
        "degradation": AUTO,
        "method": "degraded",
        "batch_size": 16,
        "cache_gb": 8.0,
    }
    specific_settings = ("scale", "patches", "raw_white", "real_esrgan", "weights")
    specific_sweep_settings = ("channels", "border", "tile", "lpips")

    @classmethod
    def get_optimizer_defaults(cls, lr: float, weight_decay: float) -> tuple[float, float]:
        return lr / 10, 0.0  # these networks have no batch norm, and do not overfit

    @classmethod
    def accepts_any_size(cls, metadata: ModelMetadata) -> bool:
        return not metadata.raw_white

    def __init__(self, settings: TrainSettings) -> None:
        check_seed("seed", settings.run.seed)
        check_name("rls", settings.optimizer.rls, ("none", "on", "full"))
        if settings.model.name.startswith(spandrel_files.PREFIX) and settings.data.scale is None:
            scale = get_metadata(create_model(settings.model.name)).scale
            settings = replace_settings(settings, scale=scale)
        self._method = settings.degradation.resolve_method()
        name = settings.degradation.name
        data = settings.data
        if not self._method.degrades:
            raise InputError("a restorer that sees only clean images learns nothing; choose another method")
        upscales = (data.scale or 1) > 1
        recipe = Recipe(None, upscales) if name == AUTO else parse_recipe(name)
        downscaled = recipe.downscales
        applied = recipe.applied
        if DOWNSCALE in name and data.scale == 1:
            raise InputError(f"{DOWNSCALE} needs a scale above 1; pass --scale")
        self.pairs = pairs = open_pairs(
            data.name,
            data.data_root,
            data.scale,
            downscaled,
            name not in (AUTO, NONE) or data.scale == 1,
        )
        if recipe.downscales_in_chain:
            self.pairs = pairs = pairs.with_deferred_downscale()
        would_upscale = pairs.scale > 1 and not (pairs.is_raw or downscaled or data.scale)
        if would_upscale and applied and pairs.layout != "named":
            raise InputError(
                f"--scale is required with {name} on the {pairs.layout} pairs in {data.name}: pass --scale 1 "
                f"to restore degraded targets, or --scale {pairs.scale} to upscale degraded inputs"
            )
        if name == AUTO:
            name = NONE if pairs.layout else DOWNSCALE if upscales else "jpeg"
            recipe = parse_recipe(name)
        applied = recipe.format_at_scale(pairs.scale)
        if not pairs.layout and not downscaled and (upscales or not applied):
            raise InputError(
                f"{data.name} contains no pairs, so --degradation must generate the inputs, "
                f"and include {DOWNSCALE} if --scale is above 1; got {name!r}"
            )
        if pairs.is_raw and (applied or self._method.canonicalize() != METHODS["degraded"]):
            raise InputError("degradations and boxes are for RGB inputs, and these are Bayer mosaics")
        if settings.degradation.levels and not applied:
            raise InputError(f"{name} has no levels; --scale sets how much smaller its inputs are")
        mixture = (
            resolve_mixture(applied or "", settings.degradation.real_esrgan)
            if applied or settings.degradation.real_esrgan
            else None
        )
        self._table = (
            build_mixture_table(mixture, mixture.get_grids(settings.degradation.levels))
            if mixture
            else NO_LEVELS
        )
        super().__init__(replace_settings(settings, degradation=name))

    def open_dataset(self, data: Any) -> Dataset:
        if data == self.settings.data.name:
            return self.pairs.dataset
        return open_pairs(data, self.settings.data.data_root, self.settings.data.scale, False).dataset

    def compute_fingerprints(self, data: TrainingData) -> dict[str, str]:
        return {
            f"{name} data": self.pairs.fingerprint(split, quick=True) for name, split in data.splits.items()
        }

    def build_model(self, data: TrainingData, context: TrainingContext) -> TaskModel:
        ranks, precision, resumed = context
        settings = self.settings
        scale = self.pairs.scale
        channels = 4 if self.pairs.is_raw else 3
        side = (
            (DEFAULT_RAW_SIDE if self.pairs.is_raw else DEFAULT_INPUT_SIDE * scale)
            if settings.data.image_size is None
            else settings.data.image_size
        )
        check_integer("image_size", side, scale, 4096)
        if side % scale:
            raise InputError(
                f"image_size is the side of a target patch, and must be a multiple of the scale, {scale}"
            )
        shape: dict[str, Any] = {
            "channels": channels,
            "scale": scale,
            "enlarged": scale > 1 and mixes_in_targets(self._method),
        }
        if resumed and spandrel_files.LAYOUT_OPTION in resumed.model_options:
            shape[spandrel_files.LAYOUT_OPTION] = resumed.model_options[spandrel_files.LAYOUT_OPTION]
        model, _ = build_initial_model(
            settings.model, ranks, resumed, None, image_size=side // scale, **shape
        )
        for module in model.modules():
            if isinstance(module, spandrel_files.SpandrelModel):
                shape[spandrel_files.LAYOUT_OPTION] = module.layout
        dummy_input = create_dummy_input((channels, side // scale, side // scale), ranks.device)
        prepare_model(model, dummy_input, precision)
        output_shape = getattr(run_dry_forward(model, dummy_input), "shape", None)
        if output_shape != (2, 3, side, side):
            raise InputError(
                f"the model must turn shape {tuple(dummy_input.shape)} into {(2, 3, side, side)}, "
                f"not {output_shape}"
            )
        metadata = ModelMetadata(
            task=self.name,
            mean=[0.0],
            std=[1.0],
            input_size=[channels, side // scale, side // scale],
            scale=scale,
            raw_white=settings.data.raw_white if self.pairs.is_raw else None,
            real_esrgan=settings.degradation.real_esrgan or None,
            model_options=get_model_options(settings.model) | shape,
        )
        summary = (
            f"{settings.data.patches} patches of {side} px from each of "
            f"{len(data.splits['train']):,} images, at scale {scale}"
        )
        return TaskModel(model, metadata, data.splits, summary)

    def build_loaders(
        self, data: TrainingData, model: TaskModel, context: TrainingContext
    ) -> dict[str, BatchLoader]:
        image_count = sum(map(len, model.splits.values()))
        return {
            name: PatchLoader(
                self.pairs,
                split,
                self.settings,
                model.metadata.crop_config.size[0] * self.pairs.scale,
                self._table,
                self._method if name == "train" else METHODS["degraded"],
                name == "train",
                (self.settings.data.cache_gb or 0) * len(split) / image_count,
                **self.get_batching_options(name, context.ranks),
            )
            for name, split in model.splits.items()
        }

    def build_loss_targets(self, model: TaskModel, batch: Batch, epoch: int) -> torch.Tensor:
        rls = self.settings.optimizer.rls
        if rls == "none":
            return batch.targets
        radius = RAW_RLS_RADIUS if self.pairs.is_raw else RLS_RADIUS
        offsets = sample_target_offsets(
            radius if rls == "full" else radius / 2, batch.ids, self.settings.run.seed, epoch
        )
        return batch.targets + upload(offsets, batch.targets.device)

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return each image's L1 loss."""
        return (outputs.float() - targets).abs().mean((1, 2, 3))

    def scores(self, outputs: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """Return each image's PSNR."""
        return compute_psnr(outputs.float().clamp(0, 1), truth)

    @classmethod
    def build_sweep_plan(cls, settings: SweepSettings, metadata: ModelMetadata | None = None) -> SweepPlan:
        degradation_settings = settings.degradation
        name = ",".join(degradation_settings.name or ())
        metadata = metadata or ModelMetadata()
        applied = parse_recipe(name).format_at_scale(metadata.scale or DEFAULT_SCALE)
        plan = (
            plan_sweep(applied, degradation_settings.levels, degradation_settings.grid, metadata.real_esrgan)
            if applied
            else SweepPlan.clean_only(name)
        )
        if FGSM.name in plan.scales or (
            not applied and (degradation_settings.levels is not None or degradation_settings.grid)
        ):
            raise InputError(f"this model cannot be swept over levels of {name}")
        return plan

    @classmethod
    def build_scorer(
        cls, models: Sequence[nn.Module], data: Any, settings: SweepSettings, compute: InferenceContext
    ) -> Scorer:
        return RestorerScorer(
            models, data, cls.build_sweep_plan(settings, get_metadata(models[0])), settings, compute
        )
