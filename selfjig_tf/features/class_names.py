"""From class names to the text embeddings that serve as a prior."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..arrays import normalize_rows
from ..backbones.base import Backbone
from ..backbones.text import embed_texts
from ..errors import SelfJigError
from ..estimators.names import TextPrior
from ..progress import track_progress
from .cache import DiskCache

_TEMPLATES = ("{}", "a photo of {}.")


def create_text_prior(
    backbone: Backbone, classes: Sequence[object], descriptions: Mapping[str, str], cache: bool
) -> TextPrior | None:
    """None if no member of `backbone` has a text tower. A class without a description is described by its name."""
    stop = 0
    for member in backbone.list_members():
        stop += member.feature_count
        if member.text_directory:
            texts = [descriptions.get(str(name)) or format_class_name(str(name)) for name in classes]
            prompts = [template.format(text) for text in texts for template in _TEMPLATES]
            embeddings = normalize_rows(_embed_prompts(member.text_directory, prompts, cache))
            means = normalize_rows(embeddings.reshape(len(texts), len(_TEMPLATES), -1).mean(axis=1))
            return TextPrior(means, slice(stop - means.shape[1], stop))
    return None


def require_text_tower(backbone: Backbone, descriptions: Mapping[str, str]) -> None:
    if descriptions and not any(member.text_directory for member in backbone.list_members()):
        raise SelfJigError("Descriptions need an extractor with a text tower, such as that of `--preset best`.")


def format_class_name(name: str) -> str:
    """`SeaLake` and `sea_lake` both give `sea lake`."""
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower().split())


def _embed_prompts(directory: Path, prompts: list[str], use_cache: bool) -> np.ndarray:
    cache, files = DiskCache() if use_cache else None, sorted(directory.glob("model*.safetensors"))
    identity = repr([(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    keys = {prompt: hashlib.sha256(f"text {identity} {prompt}".encode(errors="replace")).digest() for prompt in prompts}
    embeddings = {prompt: row for prompt, key in keys.items() if cache and (row := cache.get(key)) is not None}
    if missing := [prompt for prompt in keys if prompt not in embeddings]:
        rows = track_progress(embed_texts(directory, missing), "Class names", len(missing), "texts")
        embeddings |= dict(zip(missing, rows, strict=True))
    if cache:
        cache.update({keys[prompt]: row for prompt, row in embeddings.items()})
    return np.array([embeddings[prompt] for prompt in prompts])
