"""Episodes over the real image sets, with the kinds of pool that `selfjig evaluate` does not draw."""

from dataclasses import replace
from functools import cache

import numpy as np
from PIL import Image

from selfjig_tf.arrays import group_indices_by_class
from selfjig_tf.config import EpisodeSettings
from selfjig_tf.data.datasets import LabeledImages, read_data
from selfjig_tf.evaluation.episodes import sample_episodes
from selfjig_tf.evaluation.runner import EpisodeRunner
from selfjig_tf.features.extractor import EmbeddedImages

from .harness import DATA_DIRECTORY, SEED, load_extractor

SCENE_COUNT, FRAME_COUNT = 4, 15
# Pools with FRAME_COUNT near-duplicates of SCENE_COUNT images of each class, and what they hold besides.
POOLS_WITH_FRAMES = {"near-duplicates": "none", "even and near-duplicates": "even"}


@cache
def embed_image_set(name: str, extractor_key: tuple = ()) -> tuple[LabeledImages, EmbeddedImages]:
    data = read_data(DATA_DIRECTORY / name)
    return data, load_extractor(*extractor_key).embed(data.paths).raise_if_skipped()


def create_runner(
    name: str, extractor_key: tuple = (), pool: str = "even", episodes: int = 200, **settings: object
) -> EpisodeRunner:
    """`pool` may also be "one class" (57 images of it) or one of `POOLS_WITH_FRAMES`."""
    data, images = embed_image_set(name, extractor_key)
    base_pool = {"one class": "dominant", **POOLS_WITH_FRAMES}.get(pool, pool)
    protocol = EpisodeSettings(pool=base_pool, episodes=episodes, **{"seed": SEED} | settings)
    if pool in POOLS_WITH_FRAMES:
        other_indices, frames = _simulate_frames(name, extractor_key)
        frame_indices = len(other_indices) + np.arange(len(frames.sources)).reshape(len(data.classes), -1)
        sampled = [
            replace(episode, pool=np.append(episode.pool, frame_indices[episode.classes]))
            for episode in sample_episodes(data.select(other_indices), protocol)
        ]
        return EpisodeRunner(images.select(other_indices) + frames, sampled, load_extractor(*extractor_key))
    sampled = sample_episodes(data, protocol)
    if pool == "one class":
        sampled = [
            replace(
                episode,
                pool=episode.pool[data.targets[episode.pool] == episode.classes[episode.pool_fractions.argmax()]],
                pool_fractions=episode.pool_fractions.round(),
            )
            for episode in sampled
        ]
    return EpisodeRunner(images, sampled, load_extractor(*extractor_key))


def list_image_classes(name: str, pool: str) -> np.ndarray:
    """The class of each image in such a runner."""
    data = embed_image_set(name, ())[0]
    if pool not in POOLS_WITH_FRAMES:
        return data.targets
    return np.append(
        data.targets[_simulate_frames(name, ())[0]], np.repeat(np.arange(len(data.classes)), SCENE_COUNT * FRAME_COUNT)
    )


@cache
def _simulate_frames(name: str, extractor_key: tuple) -> tuple[np.ndarray, EmbeddedImages]:
    """The indices of the images that are no scene, and the frames.

    They are like a video of each scene: up to 4% cut from each side, 5% brighter or darker, and sensor noise.
    """
    data, rng = embed_image_set(name, extractor_key)[0], np.random.default_rng(SEED)
    scenes = np.concatenate([rows[:SCENE_COUNT] for rows in group_indices_by_class(data.targets)])
    frames = []
    for scene in scenes:
        image = Image.open(data.paths[scene]).convert("RGB")
        width, height = image.size
        for _ in range(FRAME_COUNT):
            box = rng.uniform(0, 0.04, 4) * [width, height, -width, -height] + [0, 0, width, height]
            pixels = np.asarray(image.resize(image.size, box=tuple(box))) * rng.uniform(0.95, 1.05)
            frames.append((pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8))
    return np.setdiff1d(np.arange(len(data.paths)), scenes), load_extractor(*extractor_key).embed(frames)
