"""`selfjig inspect`: what each version of a model is, and how the versions compare on the same images."""

import logging
import os
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from ..config import MODEL_DIRECTORY
from ..data.datasets import Data, LabeledImages, Location, list_locations, read_data
from ..data.tables import TableColumns
from ..errors import SelfJigError
from ..images.convert import compute_keys
from ..progress import track_progress
from ..serving.loading import load
from ..serving.tflite_model import read_tflite_record
from ..serving.versions import FORMAT, LABELED_KEYS_PATH, RECORD_FILE, list_versions, resolve_version
from ..storage import read_record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TestResult:
    """`fixed` and `broken` count the images that only this version, or only the previous one, gets right.

    `p_value` is that of the two-sided sign test on those images.
    """

    accuracy: float
    balanced_accuracy: float
    images: int
    fixed: int | None = None
    broken: int | None = None
    p_value: float | None = None


@dataclass(frozen=True)
class VersionSummary:
    """`scores` are from fitting, on that run's own test images. A damaged version has only `error`."""

    version: str
    path: Path
    created: str | None = None
    extractor: str | None = None
    size: int | None = None
    method: str | None = None
    adapted: bool | None = None
    classes: list[Any] | None = None
    labeled_images: int | None = None
    pool_images: int | None = None
    scores: dict[str, Any] | None = None
    test: TestResult | None = None
    error: str | None = None


def inspect(
    model: Location = MODEL_DIRECTORY,
    test: Data = None,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
) -> list[VersionSummary]:
    """The versions under `model`, oldest first; or that one version or .tflite file."""
    path = Path(model)
    is_single = path.is_file() or resolve_version(path) == path
    summaries = [
        _summarize_version(each)
        for each in ([path] if is_single else dict(sorted(list_versions(path).items())).values())
    ]
    if not list_locations(test):
        return summaries
    return _compare_versions(
        summaries, read_data(test, min_class_count=1, columns=TableColumns(path_column, label_column))
    )


def _summarize_version(path: Path) -> VersionSummary:
    try:
        record = read_tflite_record(path) if path.is_file() else read_record(path / RECORD_FILE, FORMAT)
    except (SelfJigError, OSError) as error:
        return VersionSummary(path.name, path, error=str(error))
    created = record.get("created") or datetime.fromtimestamp(os.path.getmtime(path / RECORD_FILE), UTC).isoformat(
        timespec="seconds"
    )
    description = record["extractor"], record["size"], record["method"], record["settings"]["adapt"], record["classes"]
    return VersionSummary(
        path.name,
        path,
        created,
        *description,
        record["images"]["labelled"],
        record["images"]["pool"],
        record.get("scores"),
    )


def _compare_versions(summaries: list[VersionSummary], data: LabeledImages) -> list[VersionSummary]:
    from scipy import stats

    key_files = [summary.path / LABELED_KEYS_PATH for summary in summaries]
    labeled_keys = [np.fromfile(path, "<u8") for path in key_files if path.exists()]
    is_labeled = np.isin(compute_keys(data.paths), np.concatenate([np.zeros(0, np.uint64), *labeled_keys]))
    if is_labeled.all():
        raise SelfJigError("Every test image was a labeled image of some version. Test on other images.")
    if is_labeled.any():
        logger.warning(
            "%d test images are left out, because some version was fitted on their labels.", is_labeled.sum()
        )
    data, previous, results = data.select(np.flatnonzero(~is_labeled)), None, []
    for summary in summaries:
        try:
            predictor = None if summary.error else load(summary.path)
        except SelfJigError as error:
            predictor, summary = None, replace(summary, error=str(error))
        if predictor is None:
            results.append(summary)
            continue
        if missing := sorted(set(data.classes) - set(map(str, summary.classes or ()))):
            logger.warning("Version %s has no class %r, so those images count as errors.", summary.version, missing[0])
        predictions = track_progress(
            predictor.stream_or_raise(data.paths), f"Version {summary.version}", len(data.paths)
        )
        is_correct = np.array([str(prediction.label) for prediction in predictions]) == data.labels
        recalls = np.bincount(data.targets, is_correct) / np.bincount(data.targets)
        result = TestResult(float(is_correct.mean()), float(recalls.mean()), len(is_correct))
        if previous is not None:
            fixed, broken = int(np.sum(is_correct & ~previous)), int(np.sum(previous & ~is_correct))
            p_value = float(stats.binomtest(fixed, fixed + broken).pvalue) if fixed + broken else 1.0
            result = replace(result, fixed=fixed, broken=broken, p_value=p_value)
        previous = is_correct
        results.append(replace(summary, test=result))
    return results
