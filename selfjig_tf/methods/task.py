"""The input of a method."""

from dataclasses import dataclass

import numpy as np

from ..arrays import FeatureDims
from ..estimators.names import TextPrior
from ..features.extractor import EmbeddedImages


@dataclass(frozen=True)
class FewShotTask:
    """Everything that fitting may know. `labels` [S] are the classes of `support`, from 0 up."""

    support: EmbeddedImages
    labels: np.ndarray
    pool: EmbeddedImages
    feature_dims: FeatureDims
    text_prior: TextPrior | None = None

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1
