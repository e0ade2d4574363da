"""From a method's name and settings to the object that fits it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from threadpoolctl import ThreadpoolController

from ..config import MethodSettings
from ..data.datasets import Location
from ..features.base_images import BaseImages
from ..features.extractor import Extractor
from .base import Method
from .baselines import Baseline, FeatureNoise, Flip, PixelNoise, RandomErasing
from .graph import SelfJigGraph
from .selfjig import BaseJigsaw, RandomJigsaw, SelfJig, SelfTraining

METHODS: dict[str, Method] = {
    "baseline": Baseline(),
    "prototype": Baseline(classifier="prototype"),
    "flip": Flip(),
    "pixel-noise": PixelNoise(),
    "feature-noise": FeatureNoise(),
    "erase": RandomErasing(),
    "self-training": SelfTraining(),
    "jigsaw": RandomJigsaw(),
    # These two rows of the paper differ only in the extractor: plain for the first, robust for the second.
    "self-training-jigsaw": SelfJig(),
    "selfjig": SelfJig(),
    "selfjig-iterated": SelfJig(max_blocks=6, round_count=10),
    "selfjig-base": BaseJigsaw(),
    "selfjig-graph": SelfJigGraph(images_per_probe=0),
}
_THREAD_POOLS = ThreadpoolController()
_MIN_MULTITHREADED_IMAGES = 1000


def create_method(settings: MethodSettings) -> Method:
    method = METHODS[settings.method]
    return replace(
        method,
        classifier=method.classifier if method.classifier == "prototype" else settings.classifier or method.classifier,
        images_per_probe=method.images_per_probe if settings.jigsaws is None else settings.jigsaws,
        min_blocks=settings.min_blocks,
        max_blocks=method.max_blocks if settings.max_blocks is None else settings.max_blocks,
        seed=settings.seed,
    )


def load_base_images(names: Iterable[str], directory: Location, extractor: Extractor | None) -> BaseImages | None:
    """The base images in `directory` if a named method needs them, embedded again if `extractor` is given."""
    if not any(isinstance(METHODS[name], BaseJigsaw) for name in names):
        return None
    base_images = BaseImages.load(directory)
    return base_images.reembed(extractor) if extractor else base_images


def limit_blas_threads(image_count: int) -> AbstractContextManager[Any]:
    """On small matrices, BLAS threads cost more time than they save."""
    return _THREAD_POOLS.limit(limits=1) if image_count < _MIN_MULTITHREADED_IMAGES else nullcontext()
