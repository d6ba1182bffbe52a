from . import fn as fn
from .base.errors import InputError as InputError
from .data.labels import from_named_samples as from_named_samples
from .data.readers import register_reader as register_reader
from .data.source import Source as Source
from .degradations.registry import register_degradation as register_degradation
from .degradations.registry import register_filter as register_filter
from .loading.augment import Augment as Augment
from .loading.augment import degrade as degrade
from .loading.corrupt import corrupt as corrupt
from .loading.loader import Loader as Loader
from .loading.smoothing import random_label_smoothing as random_label_smoothing
from .models.create import create_model as create_model
from .models.sources import register_model_source as register_model_source
from .runs.run_directory import load_model as load_model
from .tasks import register_task as register_task
from .tasks.classify.task import Classification as Classification
from .tasks.sweep import sweep as sweep
from .tasks.task import Task as Task

__version__: str
