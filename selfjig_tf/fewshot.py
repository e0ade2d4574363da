"""The main job: from DATA and a pool to a scored, exported model."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.base import clone

from .arrays import group_indices_by_class
from .classifier import SelfJigClassifier
from .config import DEFAULT_EXTRACTOR, MODEL_DIRECTORY
from .data.datasets import Data, LabeledImages, Location, list_locations, read_data
from .data.directories import deduplicate_paths, read_pool
from .data.label_table import remove_junk
from .data.tables import TableColumns
from .errors import SelfJigError
from .evaluation.metrics import Metrics, compute_metrics
from .features.duplicates import detect_leakage, find_original_indices
from .features.extractor import EmbeddedImages, Extractor
from .methods.baselines import Baseline
from .methods.task import FewShotTask
from .serving.versions import check_writable
from .training.adapter import recommend_adapting
from .training.discovery import select_extractor, select_sample_defaults
from .training.presets import apply_preset

logger = logging.getLogger(__name__)

_TEST_FRACTION = 1 / 3
_SUFFICIENT_ACCURACY = 0.97
_WEAK_RECALL_RATIO, _WEAK_POOL_RATIO = 0.5, 0.2


@dataclass(frozen=True)
class FewShotRequest:
    """With `shots`, the images that are not drawn replace a missing pool or test set."""

    data: Data = None
    unlabeled: Data = None
    test: Data = None
    shots: int | None = None
    classes: list[str] | None = None
    extractor: Location | None = None
    out: Location = MODEL_DIRECTORY
    path_column: str | None = None
    label_column: str | None = None


@dataclass(frozen=True)
class FewShotResult:
    """The metrics are None without test images. `leaked_images` names the test images that were not scored.

    `adapt_minutes` is the estimated time of adapting, where that was not requested and is likely to help.
    """

    estimator: SelfJigClassifier
    version_directory: Path
    metrics: Metrics | None
    baseline_metrics: Metrics | None
    leaked_images: list[str]
    adapt_minutes: int | None

    @property
    def weak_classes(self) -> list[str]:
        """Classes with a recall far below the mean or, without test images, with almost none of the pool."""
        classes = self.estimator.classes_
        if self.metrics:
            return classes[self.metrics.recalls < _WEAK_RECALL_RATIO * self.metrics.balanced_accuracy].tolist()
        counts = np.bincount(self.estimator.pool_labels_, minlength=len(classes))
        return classes[counts + 1 < _WEAK_POOL_RATIO * counts.mean()].tolist()


def run_fewshot(request: FewShotRequest, estimator: SelfJigClassifier) -> FewShotResult:
    """Fits a clone of `estimator` with the request's extractor, scores it and exports it."""
    name, size, sample_classes = request.extractor, estimator.size, None
    if not list_locations(request.data) and estimator.preset == "default":
        name, size, sample_classes = select_sample_defaults(name, size)
    excluded = [*list_locations(request.unlabeled), *list_locations(request.test), request.out]
    columns = TableColumns(request.path_column, request.label_column)
    data = read_data(request.data, request.classes or sample_classes, excluded=excluded, columns=columns)
    if data.held_out and list_locations(request.test):
        logger.info("--test replaces the held-out split.")
    pool_paths = deduplicate_paths([*data.pool, *read_pool(list_locations(request.unlabeled))])
    pool_paths = remove_junk(pool_paths, list_locations(request.data))
    test_data = _read_test_data(request, data, columns) if list_locations(request.test) else data.held_out
    _check_shots(data, request.shots)
    check_writable(Path(request.out))
    image_count = len(data.paths) + len(pool_paths) + len(test_data.paths if test_data else ())
    name, should_adapt = apply_preset(estimator.preset, name, estimator.adapt, image_count)
    name = str(name or select_extractor([*data.paths, *pool_paths], estimator.cache))
    estimator = clone(estimator).set_params(extractor=name, size=size, preset="default", adapt=should_adapt)
    extractor = estimator.load_extractor([*data.paths, *pool_paths])
    logger.info("Extractor: %s%s.", name, f" at {extractor.backbone.size} px" * (not should_adapt))

    rng, feature_dims = np.random.default_rng(estimator.seed), extractor.backbone.feature_dims
    if request.shots and pool_paths and test_data:  # the other images have no role, so they are not embedded
        logger.info("Drew %d per class. The other labeled images are not used.", request.shots)
        data = data.select(_split_indices(data.targets, request.shots, rng, 0)[0])
    labeled = extractor.embed(data.paths, "Images" if request.shots else "Labeled").raise_if_skipped()
    originals = find_original_indices(labeled, data.labels, feature_dims)
    if len(originals) < len(labeled):
        logger.info("%d labeled images are copies of others, and count once.", len(labeled) - len(originals))
        data, labeled = data.select(originals), labeled.select(originals)
        _check_shots(data, request.shots)
    test_fraction = 0.0 if test_data else 1.0 if pool_paths else _TEST_FRACTION
    drawn, held_out, hidden = _split_indices(data.targets, request.shots or len(labeled), rng, test_fraction)
    if len(drawn) < len(labeled):
        roles = [f"{len(held_out)} are the test set"] * bool(len(held_out))
        roles += [f"{len(hidden)} are the pool, with their labels hidden"] * bool(len(hidden))
        logger.info("Drew %d per class. Of the other images, %s.", request.shots, " and ".join(roles))
    pool = extractor.embed(pool_paths, "Pool") if pool_paths else labeled.select(hidden)
    test = extractor.embed(test_data.paths, "Test").raise_if_skipped() if test_data else labeled.select(held_out)
    test_labels = np.searchsorted(data.classes, test_data.labels) if test_data else data.targets[held_out]

    task = FewShotTask(labeled.select(drawn), data.targets[drawn], pool, feature_dims)
    estimator.fit_embedded(task.support, data.select(drawn).labels, pool, test.keys)
    metrics, baseline_metrics, leaked_images = (
        _score_test_images(estimator, extractor, task, test, test_labels) if len(test) else (None, None, [])
    )
    scores = None
    if metrics:
        scores = {"accuracy": metrics.accuracy, "balanced_accuracy": metrics.balanced_accuracy}
        scores["test_images"] = int(metrics.confusion.sum())
    adapt_minutes = None
    if name == DEFAULT_EXTRACTOR and not should_adapt and not (metrics and metrics.accuracy > _SUFFICIENT_ACCURACY):
        adapt_minutes = recommend_adapting(extractor.backbone, estimator.result_.task)
    return FewShotResult(
        estimator, estimator.export(request.out, scores), metrics, baseline_metrics, leaked_images, adapt_minutes
    )


def _read_test_data(request: FewShotRequest, data: LabeledImages, columns: TableColumns) -> LabeledImages:
    test, known_classes = read_data(request.test, min_class_count=1, columns=columns, test_of=data), set(data.classes)
    if request.classes:
        return test.select(index for index, label in enumerate(test.labels) if label in known_classes)
    if unknown_classes := sorted(set(test.classes) - known_classes):
        raise SelfJigError(f"The test images have the class {unknown_classes[0]!r}, which no labeled image has.")
    return test


def _check_shots(data: LabeledImages, shots: int | None) -> None:
    counts = np.bincount(data.targets)
    if shots and counts.min() < shots:
        name = data.classes[counts.argmin()]
        raise SelfJigError(f"--shots {shots} needs that many images in each class, and {name!r} has {counts.min()}.")


def _split_indices(targets: np.ndarray, shots: int, rng: np.random.Generator, test_fraction: float) -> list[np.ndarray]:
    """The indices of the support, the test set and the pool."""
    class_splits = [
        np.split(rng.permutation(group), [shots, shots + int(np.ceil(max(len(group) - shots, 0) * test_fraction))])
        for group in group_indices_by_class(targets)
    ]
    support, test, pool = (np.sort(np.concatenate(split)) for split in zip(*class_splits, strict=True))
    return [support, test, rng.permutation(pool)]  # the pool's order must not reveal its classes


def _score_test_images(
    estimator: SelfJigClassifier, extractor: Extractor, task: FewShotTask, test: EmbeddedImages, labels: np.ndarray
) -> tuple[Metrics | None, Metrics | None, list[str]]:
    """`task` and `test` hold the features of `extractor`, which adapting replaces in `estimator`."""
    is_leaked = detect_leakage(test, task.support, task.labels, task.pool, extractor.backbone)
    leaked = [test.get_name(index) for index in np.flatnonzero(is_leaked).tolist()]
    if leaked:
        logger.warning(
            "%d of %d test images are left out of the score, as copies of a labeled or pool image or near-duplicates "
            "of a labeled one: %s%s",
            *(len(leaked), len(test), ", ".join(leaked[:3]), ", ..." if len(leaked) > 3 else ""),
        )
    if is_leaked.all():
        return None, None, leaked
    test, labels = test.select(np.flatnonzero(~is_leaked)), labels[~is_leaked]
    features = baseline_features = test.features
    if estimator.extractor_ is not extractor:
        features = estimator.extractor_.embed(test.sources, "Test").raise_if_skipped().features
        if estimator.adaptation_ and not estimator.adaptation_.is_adapted:
            task, baseline_features = estimator.result_.task, features
    scores = estimator.result_.compute_scores(features)
    baseline_scores = Baseline().fit_head(task).compute_scores(baseline_features)
    return compute_metrics(scores, labels), compute_metrics(baseline_scores, labels), leaked
