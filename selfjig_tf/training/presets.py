"""`--preset`: one name for a combination of extractor and adapting."""

import logging

from ..backbones.registry import PRESETS, split_extractor_names
from ..config import BEST_EXTRACTOR, PRESET_NAMES
from ..data.datasets import Location
from ..errors import SelfJigError
from .assessment import count_adaptation_passes, estimate_cpu_minutes

logger = logging.getLogger(__name__)

# For one image: both extractors at 224 px, and the adapted one at 112 px. The estimate precedes their download.
_BEST_FLOPS, _ADAPTED_FLOPS = 46e9, 2.8e9


def apply_preset(
    preset: str, extractor: Location | None, adapt: bool, image_count: int
) -> tuple[Location | None, bool]:
    """The extractor and whether to adapt. A given `extractor` replaces the preset's."""
    if preset not in PRESET_NAMES:
        raise SelfJigError(f"preset must be one of {', '.join(PRESET_NAMES)}. Received: {preset}")
    if preset == "default":
        return extractor, adapt
    if extractor is None:
        logger.info(
            "The best preset downloads %.1f GB once. On this CPU it takes about %d min for %d new images, "
            "and %d min more if it adapts.",
            sum(PRESETS[name].download_megabytes for name in split_extractor_names(BEST_EXTRACTOR)) / 1000,
            estimate_cpu_minutes(image_count * _BEST_FLOPS),
            image_count,
            estimate_cpu_minutes(count_adaptation_passes(image_count) * _ADAPTED_FLOPS),
        )
    return extractor or BEST_EXTRACTOR, True
