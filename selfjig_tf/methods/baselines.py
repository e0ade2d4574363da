"""The paper's baselines: a classifier alone, or with ordinary augmentation."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from .augmenter import AugmentedImages, Augmenter, list_probes, repeat_labels
from .base import FitResult, Method
from .task import FewShotTask

_PIXEL_NOISE_STD = 10.0
_FEATURE_NOISE_STD = 0.3
_ERASED_AREA_RANGE = (0.02, 0.4)
_ERASED_ASPECT_RANGE = (0.3, 1 / 0.3)


class Baseline(Method):
    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        return self.fit_head(task)


class FeatureNoise(Method):
    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        probes, support = list(list_probes(task, self)), task.support.features
        noisy = [
            np.random.default_rng(probe.seed).normal(
                support[probe.index], _FEATURE_NOISE_STD, (probe.image_count, support.shape[1])
            )
            for probe in probes
        ]
        features = np.concatenate([support[:0], *noisy], dtype=np.float32)
        return self.fit_head(task, AugmentedImages(features, repeat_labels(task, probes)))


class _PixelAugmentation(Method):
    @abstractmethod
    def augment_images(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """uint8 [N, size, size, 3] in and out."""

    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        probes = list(list_probes(task, self))
        batches = (
            self.augment_images(augmenter.load_probe(task, probe), np.random.default_rng(probe.seed))
            for probe in probes
        )
        return self.fit_head(task, augmenter.embed_images(task, probes, batches))


class Flip(_PixelAugmentation):
    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        return _PixelAugmentation.fit(replace(self, images_per_probe=int(self.images_per_probe != 0)), task, augmenter)

    def augment_images(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return images[:, :, ::-1]


class PixelNoise(_PixelAugmentation):
    def augment_images(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(images, _PIXEL_NOISE_STD).round().clip(0, 255).astype(np.uint8)


class RandomErasing(_PixelAugmentation):
    """Zhong et al.: one rectangle of each image is filled with noise."""

    def augment_images(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = images.shape[1]
        for image in images:
            area, aspect = rng.uniform(*_ERASED_AREA_RANGE), rng.uniform(*_ERASED_ASPECT_RANGE)
            height, width = np.clip(np.round(size * np.sqrt([area * aspect, area / aspect])), 1, size).astype(int)
            top, left = rng.integers(size - height + 1), rng.integers(size - width + 1)
            image[top : top + height, left : left + width] = rng.integers(256, size=(height, width, 3))
        return images
