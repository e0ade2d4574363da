"""The estimator: images and labels in, a model for TF-Serving out."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from .backbones.base import Backbone
from .backbones.registry import load_backbone, split_extractor_names
from .config import DEFAULT_EXTRACTOR, MODEL_DIRECTORY, UNKNOWN_RATE, MethodSettings
from .data.descriptions import Descriptions, read_descriptions, select_descriptions
from .errors import SelfJigError
from .estimators.names import TextPrior
from .estimators.transform import FeatureTransform
from .features.class_names import create_text_prior, require_text_tower
from .features.duplicates import find_original_indices
from .features.extractor import EmbeddedImages, Extractor
from .images.convert import ImageSource
from .methods.augmenter import Augmenter
from .methods.graph import SelfJigGraph
from .methods.registry import create_method, limit_blas_threads, load_base_images
from .methods.task import FewShotTask
from .serving.export import export_model
from .serving.predictor import Images, Prediction, Predictor, list_sources, parse_outputs
from .training.adapter import Adapter
from .training.presets import apply_preset

logger = logging.getLogger(__name__)

_FEATURE_BATCH_SIZE = 1024


class SelfJigClassifier(Predictor, ClassifierMixin, TransformerMixin, BaseEstimator):
    """An image classifier from a few labeled images and a pool of unlabeled ones.

    The arguments are the options of `selfjig fewshot`.

    Attributes:
        classes_: the sorted labels, [C].
        support_, support_labels_: the labeled images without copies, and their indices in `classes_`.
        pool_: the pool images (`pool_.sources`), without unreadable ones and copies of labeled ones.
        pool_predictions_, pool_labels_: for each of those, a `Prediction` and its index in `classes_`.
        skipped_: (name, reason) for each pool image that could not be read.
        method_, result_, extractor_, model_: the method, what it fitted, and the extractor and head to export.
        adaptation_: what adapting decided and why. None unless it was requested.
        name_weight_: from 0 to 1, how far the class names were trusted. None if they were not used.
    """

    def __init__(
        self,
        extractor: str | os.PathLike[str] = DEFAULT_EXTRACTOR,
        *,
        size: int | None = None,
        method: str = MethodSettings.method,
        classifier: str | None = None,
        jigsaws: int | None = None,
        max_blocks: int | None = None,
        preset: str = "default",
        adapt: bool = False,
        class_names: bool = True,
        descriptions: Descriptions = None,
        value_range: tuple[float, float] | None = None,
        bands: Sequence[int] | None = None,
        unknown_rate: float = UNKNOWN_RATE,
        cache: bool = True,
        seed: int = 0,
    ) -> None:
        self.extractor = extractor
        self.size = size
        self.method = method
        self.classifier = classifier
        self.jigsaws = jigsaws
        self.max_blocks = max_blocks
        self.preset = preset
        self.adapt = adapt
        self.class_names = class_names
        self.descriptions = descriptions
        self.value_range = value_range
        self.bands = bands
        self.unknown_rate = unknown_rate
        self.cache = cache
        self.seed = seed

    def fit(self, X: Images, y: Any, unlabeled: Images | None = None) -> Self:
        """`X` and `unlabeled` are paths, file contents, PIL images, arrays or tensors. A path may be a directory."""
        sources, pool = list_sources(X), list_sources(() if unlabeled is None else unlabeled)
        labels = _validate_labels(y, len(sources))
        if isinstance(unlabeled, str | os.PathLike) and not os.path.exists(unlabeled):
            raise SelfJigError(f"There is no file or directory {unlabeled}.")
        extractor = self.load_extractor([*sources, *pool])
        support = extractor.embed(sources, "Labeled").raise_if_skipped()
        return self.fit_embedded(support, labels, extractor.embed(pool, "Pool"))

    def load_extractor(self, sources: Sequence[ImageSource]) -> Extractor:
        """Validates the parameters, and loads the frozen extractor, with the value range of `sources`."""
        # A parameter grid gives NumPy scalars, which JSON records do not accept.
        parameters = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in self.get_params().items()
        }
        names = ("method", "classifier", "jigsaws", "max_blocks", "seed")
        self._method = create_method(MethodSettings(**{name: parameters[name] for name in names}))
        if not 0 <= self.unknown_rate < 1:
            raise SelfJigError(f"unknown_rate must be at least 0 and below 1. Received: {self.unknown_rate}")
        requested = None if self.extractor == DEFAULT_EXTRACTOR else self.extractor
        name, should_adapt = apply_preset(self.preset, requested, self.adapt, len(sources))
        self.extractor_name_, self._descriptions = (
            os.fspath(name or DEFAULT_EXTRACTOR),
            read_descriptions(self.descriptions),
        )
        backbone = load_backbone(self.extractor_name_, parameters["size"])
        backbone = backbone.adapt_sample_format(sources, self.value_range, self.bands)
        require_text_tower(backbone, self._descriptions)
        self._base_images = load_base_images([self.method], self.extractor_name_, None)
        self._adapter = (
            Adapter(backbone, self.size is not None, self.cache, self._method.seed) if should_adapt else None
        )
        self.extractor_ = self._adapter.extractor if self._adapter else Extractor(backbone, self.cache)
        return self.extractor_

    def fit_embedded(
        self, support: EmbeddedImages, y: Any, pool: EmbeddedImages, test_keys: np.ndarray | None = None
    ) -> Self:
        """The rest of `fit`, for images that the result of `load_extractor` has embedded. It may be called again.

        The extractor is not adapted to an image with one of `test_keys`.
        """
        method, (classes, labels) = self._method, np.unique(y, return_inverse=True)
        extractor = self._adapter.extractor if self._adapter else self.extractor_
        if len(classes) < 2:
            raise SelfJigError(f"A classifier needs at least two classes. Received: {classes.tolist()}")
        select_descriptions(self._descriptions, classes.tolist())
        indices = find_original_indices(support, list(y), extractor.backbone.feature_dims)
        for name, reason in pool.skipped:
            logger.warning("Skipped %s: %s.", name, reason)
        pool = pool.select(np.flatnonzero(~np.isin(pool.keys, support.keys)))
        if not len(pool) and method.uses_pool:
            logger.warning("There is no pool. A few dozen unlabeled images per class, as --unlabeled, would help.")
        support, labels, self.adaptation_ = support.select(indices), labels[indices], None
        if self._adapter:
            self.adaptation_ = self._adapter.adapt_backbone(pool, support, labels, test_keys)
            extractor, (support, pool) = self._adapter.reembed_images(self.adaptation_, support, pool)
        backbone, base_images = extractor.backbone, self._base_images
        text_prior = self.create_text_prior(backbone, classes.tolist())
        task = FewShotTask(support, labels, pool, backbone.feature_dims, text_prior)
        base_images = base_images.reembed(extractor) if base_images and (self.size or self._adapter) else base_images
        with limit_blas_threads(len(support) + len(pool)):
            self.result_ = method.fit(task, Augmenter(extractor, base_images))
            self.model_ = self.result_.calibrate(self.unknown_rate)
        self.name_weight_ = self.result_.propagation.name_weight if text_prior and self.result_.propagation else None
        self.method_, self.extractor_, self.classes_, self.skipped_ = method, extractor, classes, pool.skipped
        self.support_, self.support_labels_, self.pool_ = task.support, task.labels, task.pool
        self.pool_predictions_ = list(self.predict_features(self.pool_.features))
        self.pool_labels_ = np.searchsorted(classes, [prediction.label for prediction in self.pool_predictions_])
        return self

    def embed_pool(
        self, sources: Sequence[ImageSource], labeled_indices: Sequence[int] = ()
    ) -> tuple[Extractor, EmbeddedImages]:
        """The extractor that fitting would use, adapted if that is requested, and the embedded `sources`."""
        extractor = self.load_extractor(sources)
        pool = extractor.embed(sources, "Pool")
        if self._adapter:
            is_labeled = np.isin(pool.source_indices, labeled_indices)
            unlabeled, support = (pool.select(np.flatnonzero(mask)) for mask in (~is_labeled, is_labeled))
            adaptation = self._adapter.adapt_backbone(unlabeled, support)
            logger.info(adaptation.describe())
            extractor, (pool,) = self._adapter.reembed_images(adaptation, pool)
        return extractor, pool

    def create_text_prior(self, backbone: Backbone, classes: Sequence[Any]) -> TextPrior | None:
        """After `load_extractor`. Descriptions of other classes are ignored."""
        uses_names = self.class_names and isinstance(self._method, SelfJigGraph)
        descriptions = select_descriptions(self._descriptions, classes, is_strict=False)
        return create_text_prior(backbone, classes, descriptions, self.cache) if uses_names else None

    def __sklearn_is_fitted__(self) -> bool:
        """`load_extractor` sets attributes too."""
        return hasattr(self, "classes_")

    def stream(self, sources: Iterable[ImageSource]) -> Iterator[Prediction]:
        check_is_fitted(self)
        yield from self.extractor_.map_features(sources, self.predict_features, Prediction.create_failed)

    def predict_features(self, features: np.ndarray) -> Iterator[Prediction]:
        """Predictions for `features` [N, D] from `extractor_`."""
        classes = self.classes_.tolist()
        for start in range(0, len(features), _FEATURE_BATCH_SIZE):
            yield from parse_outputs(self.model_.predict(features[start : start + _FEATURE_BATCH_SIZE]), classes)

    def familiarity(self, images: Images) -> np.ndarray:
        """[N]: the negative of `predict_unknown_score`."""
        return -self.predict_unknown_score(images)

    def transform(self, X: Images) -> np.ndarray:
        """[N, D]: features of norm 1, as from the SavedModel's `embed` signature."""
        check_is_fitted(self)
        features = self.extractor_.embed(list_sources(X)).raise_if_skipped().features
        return FeatureTransform(self.extractor_.backbone.feature_dims)(features)

    def export(self, folder: str | os.PathLike[str] = MODEL_DIRECTORY, scores: dict[str, Any] | None = None) -> Path:
        """Writes the next version under `folder`, with `scores` in its record, and returns that version's directory."""
        check_is_fitted(self)
        name, method, backbone = self.extractor_name_, self.method_, self.extractor_.backbone
        record = {
            # Only the last component of a path, because models are shared.
            "extractor": "+".join(
                Path(member).resolve().name if os.path.isdir(member) else member
                for member in split_extractor_names(name)
            ),
            "extractor_fingerprint": backbone.fingerprint,
            "size": backbone.size,
            "interpolation": backbone.preprocessing.interpolation,
            "method": self.method,
            "seed": method.seed,
            "settings": {
                "method": self.method,
                "classifier": method.classifier,
                "jigsaws": method.images_per_probe,
                "min_blocks": method.min_blocks,
                "max_blocks": method.max_blocks,
                "adapt": bool(self.adaptation_ and self.adaptation_.is_adapted),
                "name_weight": self.name_weight_,
                "seed": method.seed,
                "unknown_rate": float(self.unknown_rate),
            },
            "sample_format": asdict(backbone.sample_format),
            "unknown_threshold": self.model_.novelty.threshold,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "scores": scores,
            "images": {
                "labelled": len(self.support_),
                "pool": len(self.pool_),
                "made": len(self.result_.augmented.labels),
            },
        }
        return export_model(backbone, self.model_, self.classes_.tolist(), self.support_.keys, Path(folder), record)


def _validate_labels(y: Any, image_count: int) -> np.ndarray:
    values = np.array(y.numpy() if hasattr(y, "numpy") else y, object)
    if values.shape != (image_count,):
        raise SelfJigError(f"Each image needs one label. Received: {image_count} images, labels {values.shape}")
    for index, label in enumerate(values):
        if not isinstance(label, str) and str(label) in ("None", "nan", "<NA>"):
            raise SelfJigError(f"y[{index}] is {label}, a missing label. Pass images with no label as `unlabeled`.")
    return np.array([label.decode() if isinstance(label, bytes) else label for label in values])
