"""`selfjig adapt`: from a pool to an extractor directory."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..backbones.base import RECORD_FILE
from ..backbones.registry import load_backbone
from ..config import ADAPTED_EXTRACTOR_DIRECTORY, DEFAULT_EXTRACTOR
from ..data.datasets import Data, Location, list_locations
from ..data.directories import read_pool
from ..errors import SelfJigError
from ..storage import is_writable, sync_directory
from . import run_directory
from .adapter import Adapter, select_sample_indices
from .distribution import detect_distribution

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptResult:
    """`extractor` is the output directory. The fields are public names."""

    extractor: Path
    adapted: bool
    reason: str
    size: int
    images: int
    seconds: float


def adapt(
    pool: Data,
    out: Location = ADAPTED_EXTRACTOR_DIRECTORY,
    *,
    extractor: Location = DEFAULT_EXTRACTOR,
    size: int | None = None,
    steps: int | None = None,
    value_range: tuple[float, float] | None = None,
    bands: Sequence[int] | None = None,
    replicas: int | None = None,
    overwrite: bool = False,
    cache: bool = True,
    seed: int = 0,
) -> AdaptResult:
    """Writes an extractor for the images in `pool` to `out`: fine-tuned where that helps, and otherwise unchanged."""
    start_time, out = time.monotonic(), Path(out)
    if steps is not None and steps < 1:
        raise SelfJigError(f"steps must be positive. Received: {steps}")
    _check_output(out, overwrite)
    distribution, paths = detect_distribution(replicas), read_pool(list_locations(pool))
    frozen = load_backbone(extractor, size).adapt_sample_format(paths, value_range, bands)
    adapter = Adapter(frozen, size is not None, cache, seed)
    images = adapter.extractor.embed([paths[index] for index in select_sample_indices(paths)], "Pool")
    for name, reason in images.skipped:
        logger.warning("Skipped %s: %s.", name, reason)
    if not len(images):
        raise SelfJigError("The pool has no readable image.")
    adaptation = adapter.adapt_backbone(images, steps=steps, distribution=distribution)
    if distribution.is_chief:
        (out / RECORD_FILE).unlink(missing_ok=True)  # so that an interruption cannot pair it with other weights
        adaptation.backbone.save(out)
        sync_directory(out)
    distribution.broadcast_arrays([np.zeros(1)])  # a barrier: the chief treats a worker's early exit as a crash
    seconds = time.monotonic() - start_time
    return AdaptResult(
        out, adaptation.is_adapted, adaptation.reason, adaptation.backbone.size, adaptation.image_count, seconds
    )


def _check_output(out: Path, overwrite: bool) -> None:
    if not is_writable(out):
        raise SelfJigError(f"Cannot write an extractor into {out}: it is not a writable directory.")
    if out.exists() and any(out.iterdir()):
        if run_directory.read_run(out) or run_directory.read_run(out.parent) or not (out / RECORD_FILE).exists():
            raise SelfJigError(f"{out} holds files that adapt did not write. Choose another --out.")
        if not overwrite:
            raise SelfJigError(f"{out} holds an extractor. Choose another --out, or pass --overwrite to replace it.")
