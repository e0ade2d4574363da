"""`fewshot --report`: one HTML file that shows the pool's predictions and collects the next labels."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import subsample_indices
from ..classifier import SelfJigClassifier
from ..config import SUGGESTION_COUNT
from ..data.csv_output import FORMULA_PATTERN
from ..evaluation.metrics import Metrics
from ..features.extractor import EmbeddedImages
from ..images.jigsaw import sample_swapped_blocks
from ..images.loading import load_pixels
from ..methods.augmenter import Augmenter
from ..progress import track_progress
from ..storage import write_atomically
from . import plots
from .suggest import suggest_indices
from .templates import render_template

# These bound the file's size for any pool.
_MAX_CLASSES, _MAX_STRIP_IMAGES, _MAX_JIGSAWS, _MAX_UNKNOWN_IMAGES, _MAX_POINTS_PER_ROLE = 40, 6, 3, 48, 300
_COLORS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()  # noqa: SIM905


@dataclass(frozen=True)
class Refit:
    """The `command` that reads the saved `file_name`. With `includes_support`, that file lists the support too."""

    command: str
    file_name: str
    includes_support: bool


@dataclass(frozen=True)
class _Thumbnail:
    url: str
    title: str
    caption: str = ""


def write_report(
    path: Path, estimator: SelfJigClassifier, metrics: Metrics | None, baseline_metrics: Metrics | None, refit: Refit
) -> None:
    """The images of the fitted `estimator` must be files."""
    labels = estimator.classes_[estimator.support_labels_].tolist()
    support_rows = [(os.path.abspath(estimator.support_.get_name(index)), label) for index, label in enumerate(labels)]
    html = render_template(
        "labeling/report.html",
        **_ReportBuilder(estimator).build_context(metrics),
        metrics=metrics,
        baseline_metrics=baseline_metrics,
        formula_pattern=FORMULA_PATTERN,
        refit=refit,
        support_rows=support_rows * refit.includes_support,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


class _ReportBuilder:
    def __init__(self, estimator: SelfJigClassifier) -> None:
        self.estimator, self.pool, self.predicted = estimator, estimator.pool_, estimator.pool_labels_
        self.names = [str(name) for name in estimator.classes_]
        self.confidence = np.array([prediction.confidence for prediction in estimator.pool_predictions_], float)

    def build_context(self, metrics: Metrics | None) -> dict[str, Any]:
        estimator, class_count = self.estimator, len(self.names)
        counts = np.maximum(np.bincount(self.predicted, minlength=class_count), 1)
        mean_confidence = np.bincount(self.predicted, self.confidence, class_count) / counts
        shown = np.sort(np.argsort(mean_confidence, kind="stable")[:_MAX_CLASSES])
        scores = {index: p.unknown_score or 0 for index, p in enumerate(estimator.pool_predictions_) if p.unknown}
        unknown = sorted(scores, key=scores.__getitem__, reverse=True)[:_MAX_UNKNOWN_IMAGES]
        feature_dims = estimator.extractor_.backbone.feature_dims
        suggested = suggest_indices(self.pool, estimator.support_, feature_dims, SUGGESTION_COUNT)
        return {
            "method": estimator.method,
            "extractor": Path(estimator.extractor).name,
            "names": self.names,
            "labeled_count": len(estimator.support_),
            "pool_count": len(self.pool),
            "sections": list(map(self._build_section, track_progress(shown.tolist(), "Report", len(shown), "classes"))),
            "unknown_count": len(scores),
            "unknown": [self._load_pool_image(index, with_class=True) for index in unknown],
            "suggested": [
                (os.path.abspath(self.pool.get_name(index)), self._load_pool_image(index, with_class=True))
                for index in suggested
            ],
            "points": self._build_points(shown),
            "confusion": metrics and metrics.confusion[np.ix_(shown, shown)].tolist(),
        }

    def _load_thumbnail(self, images: EmbeddedImages, index: int, caption: str = "") -> _Thumbnail:
        pixels = load_pixels(
            images.sources[index], replace(self.estimator.extractor_.backbone.decode_spec, size=plots.THUMBNAIL_SIZE)
        )
        return _Thumbnail(plots.encode_data_url(pixels), images.get_name(index), caption)

    def _load_pool_image(self, index: int, with_class: bool = False) -> _Thumbnail:
        confidence = f"{self.confidence[index]:.0%}"
        caption = f"{self.names[self.predicted[index]]} ({confidence})" if with_class else confidence
        return self._load_thumbnail(self.pool, index, caption)

    def _build_section(self, label: int) -> dict[str, Any]:
        labeled, members = (
            np.flatnonzero(self.estimator.support_labels_ == label),
            np.flatnonzero(self.predicted == label),
        )
        ranked = members[np.argsort(-self.confidence[members], kind="stable")]
        strips = {
            "Labeled": [self._load_thumbnail(self.estimator.support_, index) for index in labeled[:_MAX_STRIP_IMAGES]],
            "Most confident": list(map(self._load_pool_image, ranked[:_MAX_STRIP_IMAGES])),
            "Least confident": list(map(self._load_pool_image, ranked[_MAX_STRIP_IMAGES:][::-1][:_MAX_STRIP_IMAGES])),
            **self._build_jigsaw_strips(label, labeled[0]),
        }
        counts = {"labeled_count": len(labeled), "pool_count": len(members)}
        return {"name": self.names[label], "color": _COLORS[label % len(_COLORS)], "strips": strips, **counts}

    def _build_jigsaw_strips(self, label: int, probe_index: int) -> dict[str, list[_Thumbnail]]:
        estimator, result = self.estimator, self.estimator.result_
        pixels = load_pixels(estimator.support_.sources[probe_index], estimator.extractor_.backbone.decode_spec)[None]
        masks = np.zeros((1, 3, 3), bool)
        if specs := [spec for spec in result.augmented.jigsaw_specs if spec.probe.index == probe_index]:
            spec = specs[-1]
            jigsaws = Augmenter(estimator.extractor_).render_jigsaws(result.task, spec)
            swapped = sample_swapped_blocks(
                len(jigsaws), spec.max_blocks, seed=spec.probe.seed, min_blocks=spec.min_blocks
            )
            pixels = np.concatenate([pixels, jigsaws[:_MAX_JIGSAWS]])
            masks = np.concatenate([masks, swapped[:_MAX_JIGSAWS]])
        thumbnails, roles = list(map(plots.create_thumbnail, pixels)), ["probe", *["jigsaw"] * (len(pixels) - 1)]
        overlays = map(
            plots.overlay_heatmap,
            thumbnails,
            plots.compute_activation_maps(estimator.extractor_.backbone, result, pixels, label),
            strict=True,
        )
        jigsaw_strip, heatmap_strip = (
            [
                _Thumbnail(plots.encode_data_url(plots.outline_blocks(image, mask)), role, role)
                for image, mask, role in zip(images, masks, roles, strict=True)
            ]
            for images in (thumbnails, overlays)
        )
        return {
            "Jigsaws, with the swapped blocks framed": jigsaw_strip if specs else [],
            "Class activation maps": heatmap_strip,
        }

    def _build_points(self, shown: np.ndarray) -> list[dict[str, Any]]:
        estimator, result = self.estimator, self.estimator.result_
        in_gallery = np.isin(np.arange(len(self.pool)), np.concatenate([[], *result.gallery]))
        groups = {
            "pool": (self.pool.features[~in_gallery], self.predicted[~in_gallery]),
            "gallery": (self.pool.features[in_gallery], self.predicted[in_gallery]),
            "jigsaw": (result.augmented.features, result.augmented.labels),
            "probe": (estimator.support_.features, estimator.support_labels_),
        }
        points, features = [], []
        for role, (group_features, labels) in groups.items():
            indices = np.flatnonzero(np.isin(labels, shown))
            indices = indices[subsample_indices(len(indices), _MAX_POINTS_PER_ROLE)]
            features.append(group_features[indices])
            points += [
                {"role": role, "name": self.names[label], "color": _COLORS[label % len(_COLORS)]}
                for label in labels[indices]
            ]
        if len(points) < 4:
            return []
        coordinates = plots.compute_tsne(result.transform(np.concatenate(features)), estimator.seed).tolist()
        return [
            {**point, "x": round(15 + 570 * x), "y": round(15 + 370 * y)}
            for point, (x, y) in zip(points, coordinates, strict=True)
        ]
