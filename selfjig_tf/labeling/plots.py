"""The report's images: thumbnails, marked jigsaws, class activation maps and the t-SNE layout."""

import base64

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from ..arrays import flatten_dims
from ..backbones.base import Backbone
from ..features.base_images import encode_jpeg
from ..images.jigsaw import GRID_SIZE
from ..methods.base import FitResult

THUMBNAIL_SIZE = 112
_OUTLINE_COLOR = (255, 214, 0)


def encode_data_url(pixels: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(pixels, quality=72)).decode()


def create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))


def outline_blocks(thumbnail: np.ndarray, is_swapped: np.ndarray) -> np.ndarray:
    """`thumbnail` with an outline around each block that is true in `is_swapped` [3, 3]."""
    image, side = Image.fromarray(thumbnail), THUMBNAIL_SIZE / GRID_SIZE
    for row, column in np.argwhere(is_swapped):
        box = (column * side, row * side, (column + 1) * side - 1, (row + 1) * side - 1)
        ImageDraw.Draw(image).rectangle(box, outline=_OUTLINE_COLOR, width=2)
    return np.asarray(image)


def compute_activation_maps(backbone: Backbone, result: FitResult, pixels: np.ndarray, label: int) -> np.ndarray:
    """[N, 112, 112]: the contribution of each position of `pixels` [N, size, size, 3] to the margin of `label`.

    Features are spatial means and the head is linear, so this is Zhou et al.'s exact map, summed over the feature
    maps. For a transformer's pooled token it is approximate: it follows only the last block's attention.
    """
    head, transform = result.head, result.transform
    directions = np.split(
        head.weights[:, label] - head.weights.mean(axis=1), np.cumsum(flatten_dims(backbone.feature_dims))[:-1]
    )
    maps = [
        tensor.numpy() for tensor in backbone.compute_attribution_maps(backbone.folded_weights, tf.constant(pixels))
    ]
    total = np.zeros((len(pixels), THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.float32)
    for feature_map, direction, weight in zip(
        maps, directions, transform.block_weights or [1] * len(maps), strict=True
    ):
        norms = np.linalg.norm(feature_map.mean(axis=(1, 2)), axis=1)[:, None, None] + 1e-10
        activation = feature_map @ direction * weight**0.5 / norms
        total += tf.image.resize(activation[..., None], total.shape[1:], "bicubic").numpy()[..., 0]
    return total


def overlay_heatmap(thumbnail: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    from matplotlib import colormaps

    colors = colormaps["inferno"]((heatmap - heatmap.min()) / (np.ptp(heatmap) + 1e-10))[..., :3] * 255
    return (0.4 * thumbnail.mean(axis=2, keepdims=True) + 0.6 * colors).astype(np.uint8)


def compute_tsne(vectors: np.ndarray, seed: int) -> np.ndarray:
    """[N, D] to [N, 2], from 0 to 1. Needs at least three vectors."""
    reduced = PCA(min(30, *vectors.shape), random_state=seed % 2**32).fit_transform(vectors)
    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), max_iter=500, random_state=seed % 2**32)
    points = tsne.fit_transform(reduced)
    return (points - points.min(axis=0)) / (np.ptp(points, axis=0) + 1e-10)
