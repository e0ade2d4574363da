"""`evaluate`: methods compared on the same episodes, through the code that `fewshot` runs."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..backbones.base import Backbone
from ..backbones.registry import load_backbone
from ..concurrency import map_concurrently
from ..config import COMPARED_METHODS, EpisodeSettings, MethodSettings
from ..data.datasets import Data, LabeledImages, Location, list_locations, read_data
from ..data.descriptions import Descriptions, read_descriptions, select_descriptions
from ..data.tables import INFERRED_COLUMNS, TableColumns
from ..errors import SelfJigError
from ..estimators.names import TextPrior
from ..features.base_images import BaseImages
from ..features.class_names import create_text_prior, require_text_tower
from ..features.extractor import EmbeddedImages, Extractor
from ..images.convert import ImageSource, compute_keys
from ..images.loading import load_pixels
from ..images.validation import DecodeSpec
from ..methods.augmenter import Augmenter
from ..methods.base import FitResult, Method
from ..methods.registry import create_method, limit_blas_threads, load_base_images
from ..methods.task import FewShotTask
from ..progress import track_progress
from ..training.adapter import Adaptation, Adapter, select_sample_indices
from ..training.discovery import select_extractor, select_sample_defaults
from ..training.presets import apply_preset
from .episodes import Episode, replace_queries, sample_episodes, sample_split_episodes
from .metrics import compute_mean_and_ci95

logger = logging.getLogger(__name__)

_DECODE_CACHE_BYTES = 2**27
_ROLES = ("support", "pool", "queries")


@dataclass(frozen=True)
class MethodResult:
    """Means over episodes, as fractions. `difference` is from the baseline, paired by episode."""

    accuracy: float
    ci95: float
    weighted_accuracy: float
    top5: float
    difference: float
    difference_ci95: float


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, MethodResult]
    settings: dict[str, Any]


class EpisodeRunner:
    """Episodes over `images`, whose features are computed once and shared by every method.

    `text_prior` has a row for each class of the data.
    """

    def __init__(
        self,
        images: EmbeddedImages,
        episodes: list[Episode],
        extractor: Extractor,
        base_images: BaseImages | None = None,
        text_prior: TextPrior | None = None,
    ) -> None:
        self.text_prior = text_prior
        self.images, self.episodes, self.extractor, self.base_images = images, episodes, extractor, base_images
        self._load_cached = lru_cache(_DECODE_CACHE_BYTES // (3 * extractor.backbone.size**2))(load_pixels)

    @classmethod
    def embed_episodes(
        cls, paths: Sequence[str], episodes: list[Episode], extractor: Extractor, base_images: BaseImages | None = None
    ) -> EpisodeRunner:
        """Embeds only those of `paths` that some episode uses."""
        used = np.unique(np.concatenate([getattr(episode, role) for episode in episodes for role in _ROLES]))
        images = extractor.embed([paths[index] for index in used], "Images").raise_if_skipped()
        reindexed = [
            replace(episode, **{role: np.searchsorted(used, getattr(episode, role)) for role in _ROLES})
            for episode in episodes
        ]
        return cls(images, reindexed, extractor, base_images)

    def fit_episodes(self, settings: MethodSettings | Method) -> Iterator[tuple[Episode, FitResult, np.ndarray]]:
        """Each episode, the result of fitting it, and the features of its queries."""
        method = settings if isinstance(settings, Method) else create_method(settings)
        title = None if isinstance(settings, Method) else settings.method

        def fit_episode(episode: Episode) -> tuple[Episode, FitResult, np.ndarray]:
            support, pool, queries = (self.images.select(getattr(episode, role)) for role in _ROLES)
            text_prior = self.text_prior and self.text_prior.select_classes(episode.classes)
            task = FewShotTask(support, episode.labels, pool, self.extractor.backbone.feature_dims, text_prior)
            augmenter = Augmenter(self.extractor, self.base_images, persist=False, load=self._load_pixels)
            return episode, method.fit(task, augmenter), queries.features

        def fit_all() -> Iterator[tuple[Episode, FitResult, np.ndarray]]:
            first = fit_episode(self.episodes[0])  # alone, so that functions are traced in one thread
            yield first
            # One episode's head is fitted while another's augmented images are embedded.
            worker_count = 2 if len(first[1].augmented.labels) else 1
            yield from map_concurrently(fit_episode, self.episodes[1:], worker_count)

        with limit_blas_threads(len(self.episodes[0].support) + len(self.episodes[0].pool)):
            yield from track_progress(fit_all(), title, len(self.episodes), "episodes")

    def score_method(self, settings: MethodSettings | Method) -> np.ndarray:
        """[episodes, 3]: the results of `score_episode`."""
        fits = self.fit_episodes(settings)
        return np.array([score_episode(episode, result.compute_scores(queries)) for episode, result, queries in fits])

    def _load_pixels(self, source: ImageSource, spec: DecodeSpec) -> np.ndarray:
        """Many episodes make jigsaws from one file, and a small backbone takes less time than decoding it."""
        return self._load_cached(source, spec) if isinstance(source, str) else load_pixels(source, spec)


def score_episode(episode: Episode, scores: np.ndarray) -> tuple[float, float, float]:
    """Accuracy, accuracy weighted by the pool's class fractions, and top-5 accuracy.

    sklearn.metrics spends longer validating these inputs than a method takes to fit them.
    """
    labels = episode.query_labels
    is_correct, ranks = scores.argmax(axis=1) == labels, (scores >= scores[np.arange(len(labels)), labels, None]).sum(1)
    recalls = np.bincount(labels, is_correct) / np.bincount(labels)
    return is_correct.mean(), recalls @ episode.pool_fractions, np.mean(ranks <= 5)


def summarize_scores(scores: np.ndarray, baseline_scores: np.ndarray) -> MethodResult:
    """From two results of `EpisodeRunner.score_method` on the same episodes."""
    _, weighted_accuracy, top5 = scores.mean(axis=0).tolist()
    difference = compute_mean_and_ci95(scores[:, 0] - baseline_scores[:, 0])
    return MethodResult(*compute_mean_and_ci95(scores[:, 0]), weighted_accuracy, top5, *difference)


def plan_episodes(
    data: LabeledImages,
    settings: EpisodeSettings,
    test: Data = None,
    columns: TableColumns = INFERRED_COLUMNS,
    reserves_queries: bool = False,
) -> tuple[list[str], list[Episode]]:
    """The paths that the episodes index, and the episodes. All images of `test` or a held-out split are queries.

    With `reserves_queries`, an image that is a query in one episode has no other role in any.
    """
    queries = read_data(test, data.classes, columns=columns, test_of=data) if list_locations(test) else data.held_out
    if queries and queries.classes != data.classes:
        logger.warning(
            "The held-out split lacks some of the classes, so the queries are drawn from the training split."
        )
        queries = None
    if not queries:
        if not settings.queries:
            raise SelfJigError("An episode needs at least one query for each class.")
        return data.paths, (sample_split_episodes if reserves_queries else sample_episodes)(data, settings)
    if shared_paths := set(map(os.path.realpath, data.paths)) & set(map(os.path.realpath, queries.paths)):
        raise SelfJigError(f"The test images must not be in DATA too, and {min(shared_paths)} is.")
    episodes = sample_episodes(data, replace(settings, queries=0))
    episodes = [replace_queries(episode, queries.targets, len(data.paths)) for episode in episodes]
    return [*data.paths, *queries.paths], episodes


def evaluate(
    data: Data = None,
    *,
    methods: Sequence[str] = COMPARED_METHODS,
    extractor: Location | None = None,
    size: int | None = None,
    classes: Sequence[str] | None = None,
    test: Data = None,
    classifier: str | None = None,
    jigsaws: int | None = None,
    max_blocks: int | None = None,
    preset: str = "default",
    adapt: bool = False,
    class_names: bool = True,
    descriptions: Descriptions = None,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: tuple[float, float] | None = None,
    bands: Sequence[int] | None = None,
    cache: bool = True,
    **episode_settings: Any,
) -> Evaluation:
    """Scores `methods`, and each one's difference from `baseline`. `episode_settings` are fields of `EpisodeSettings`.

    With `adapt`, each method gets a second row, named METHOD+adapt. Adapting runs once, on images that are no query.
    """
    protocol, sample_classes = EpisodeSettings(**episode_settings), None
    rows = {name: MethodSettings(name, classifier, jigsaws, 1, max_blocks, seed=protocol.seed) for name in methods}
    if not list_locations(data) and preset == "default":
        extractor, size, sample_classes = select_sample_defaults(extractor, size)
    columns = TableColumns(path_column, label_column)
    images = read_data(data, classes or sample_classes, columns=columns)
    texts = select_descriptions(read_descriptions(descriptions), images.classes)
    extractor, adapt = apply_preset(preset, extractor, adapt, len(images.paths))
    paths, episodes = plan_episodes(images, protocol, test, columns, reserves_queries=adapt)
    name = str(extractor or select_extractor(paths, cache))
    frozen = load_backbone(name, size).adapt_sample_format(images.paths, value_range, bands)
    require_text_tower(frozen, texts)
    logger.info("Extractor: %s at %d px.", name, frozen.size)

    def score_methods(backbone: Backbone, settings_by_row: dict[str, MethodSettings]) -> dict[str, np.ndarray]:
        embedder = Extractor(backbone, cache)
        base_images = load_base_images(methods, name, embedder if size or backbone is not frozen else None)
        runner = EpisodeRunner.embed_episodes(paths, episodes, embedder, base_images)
        runner.text_prior = create_text_prior(backbone, images.classes, texts, cache) if class_names else None
        return {row: runner.score_method(settings) for row, settings in settings_by_row.items()}

    scores = score_methods(frozen, {"baseline": MethodSettings("baseline", classifier, seed=protocol.seed)} | rows)
    settings = {"extractor": name, "size": frozen.size, "classifier": classifier, "jigsaws": jigsaws}
    settings |= {"max_blocks": max_blocks, **asdict(protocol), "ways": len(episodes[0].classes)}
    if adapt:
        adaptation = _adapt_to_episodes(Adapter(frozen, size is not None, cache, protocol.seed), paths, episodes)
        logger.info(adaptation.describe())
        adapted_scores = score_methods(adaptation.backbone, rows) if adaptation.is_adapted else scores
        scores |= {f"{row}+adapt": adapted_scores[row] for row in rows}
        settings["adapted"] = adaptation.is_adapted
    row_names = [*rows, *(f"{row}+adapt" for row in rows if adapt)]
    return Evaluation({row: summarize_scores(scores[row], scores["baseline"]) for row in row_names}, settings)


def _adapt_to_episodes(adapter: Adapter, paths: Sequence[str], episodes: Sequence[Episode]) -> Adaptation:
    """Adapts to the images that are in any episode's pool. A copy of a query takes no part."""
    pool, queries = (
        [paths[index] for index in np.unique(np.concatenate([getattr(episode, role) for episode in episodes]))]
        for role in ("pool", "queries")
    )
    images = adapter.extractor.embed([pool[index] for index in select_sample_indices(pool)], "Pool")
    return adapter.adapt_backbone(images, excluded_keys=compute_keys(queries))
