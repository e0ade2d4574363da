"""The backbone families, and resolving an `--extractor` value to a backbone."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..devices import list_gpus
from ..errors import SelfJigError
from ..images.validation import SampleFormat
from ..storage import get_cached_directory, read_record
from .base import FORMAT, IMAGENET, RECORD_FILE, WEIGHTS_FILE, Backbone, Preprocessing
from .dinov2 import DinoV2
from .joined import JoinedBackbone, select_member_weights
from .resnet import ResNet
from .siglip import SigLip

logger = logging.getLogger(__name__)

FAMILIES: tuple[type[Backbone], ...] = (DinoV2, SigLip, ResNet)
PRESETS = {name: preset for family in FAMILIES for name, preset in family.presets.items()}

_HUB_PREFIX = "hf://"
_MODEL_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json", "*.weights.h5", "metadata.json"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
_PREPROCESSING_FILES = ["preprocessor_config.json", "image_converter.json"]
_CONVERSION_VERSION = 1  # increment when a conversion's result changes
# Pillow's resampling codes and the libraries' names, as `tf.image.resize` methods.
_INTERPOLATIONS = {0: "nearest", 1: "lanczos3", 2: "bilinear", 3: "bicubic", 4: "area", "lanczos": "lanczos3"}


def load_backbone(extractor: str | os.PathLike[str], size: int | None = None) -> Backbone:
    """From a preset name, `hf://OWNER/NAME[@REVISION]`, a directory of published weights, or a saved backbone.

    Several of these, separated by `+`, give a joined backbone.
    """
    list_gpus()  # sets their memory growth before the first op
    name, directory = str(extractor), Path(extractor)
    if len(names := split_extractor_names(name)) > 1:
        return JoinedBackbone.join([load_backbone(member, size) for member in names])
    if preset := PRESETS.get(name):
        backbone = _load_published(_download_preset(name), preset.preprocessing)
    elif name.startswith(_HUB_PREFIX):
        repository, _, revision = name.removeprefix(_HUB_PREFIX).partition("@")
        backbone = _load_published(_download(repository, revision or None))
    elif (directory / RECORD_FILE).exists():
        if member_count := read_record(directory / RECORD_FILE, FORMAT).get("members"):
            return JoinedBackbone.join([load_backbone(directory / str(index), size) for index in range(member_count)])
        backbone = _load_saved(directory)
    elif (directory / "checkpoints").is_dir():
        raise SelfJigError(f"Training in {directory} has not finished. Run the same train-base command to resume it.")
    elif (directory / "config.json").exists():
        backbone = _load_published(directory)
    else:
        raise SelfJigError(
            f"The extractor must be {', '.join(PRESETS)}, an {_HUB_PREFIX} name, a directory with config.json and "
            f"model.safetensors, or the --out directory of train-base or adapt. Received: {extractor}"
        )
    return replace(backbone, size=replace(backbone.decode_spec, size=size or backbone.size).size)


def split_extractor_names(name: str) -> list[str]:
    """The members of `A+B`. An existing path is one name, whatever it contains."""
    return [name] if os.path.exists(name) or "" in name.split("+") else name.split("+")


def _load_saved(directory: Path) -> Backbone:
    record = read_record(directory / RECORD_FILE, FORMAT)
    try:
        weights = safetensors.numpy.load_file(directory / WEIGHTS_FILE)
    except safetensors.SafetensorError as error:
        raise SelfJigError(f"{directory / WEIGHTS_FILE} is damaged: {error}") from error
    text_directory = Path(record["text_directory"]) if "text_directory" in record else None
    if text_directory and not text_directory.exists():
        logger.warning(
            "Class names are not used, because the text tower of %s is not in %s.", directory, text_directory
        )
        text_directory = None
    return replace(_create_backbone(record, weights), text_directory=text_directory)


def create_folded_backbone(records: Sequence[dict[str, Any]], folded_weights: dict[str, np.ndarray]) -> Backbone:
    """From the `to_record` of each member, and the folded weights of the whole."""
    if len(records) == 1:
        return replace(_create_backbone(records[0], folded_weights), is_folded=True)
    members = [
        create_folded_backbone([record], select_member_weights(folded_weights, index))
        for index, record in enumerate(records)
    ]
    return JoinedBackbone.join(members)


def _create_backbone(record: dict[str, Any], weights: dict[str, np.ndarray]) -> Backbone:
    family = {family.family: family for family in FAMILIES}[record["family"]]
    preprocessing = _parse_preprocessing(record.get("preprocessing", {}))
    sample_format = SampleFormat.parse(**record.get("sample_format", {}))
    return family(record["size"], record["layout"], weights, preprocessing, sample_format)


def _download_preset(name: str) -> Path:
    """A cached snapshot at a fixed commit needs no request, and not the import of the hub's client."""
    from huggingface_hub.constants import HF_HUB_CACHE

    preset, file_names = (
        PRESETS[name],
        ["config.json", "model.safetensors"] + _TOKENIZER_FILES * (name in SigLip.presets),
    )
    snapshot = Path(HF_HUB_CACHE, f"models--{preset.repository.replace('/', '--')}", "snapshots", preset.revision)
    if all((snapshot / file_name).exists() for file_name in file_names):
        return snapshot
    logger.info("Downloading %s (%d MB), once.", name, preset.download_megabytes)
    return _download(preset.repository, preset.revision)


def _download(repository: str, revision: str | None) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError

    try:
        patterns = _MODEL_FILES + _PREPROCESSING_FILES + _TOKENIZER_FILES
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except GatedRepoError as error:
        raise SelfJigError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, and log in with "
            "`hf auth login` or HF_TOKEN."
        ) from error
    except Exception as error:  # each HTTP library under the hub's client has its own errors
        raise SelfJigError(
            f"Cannot download {repository} ({type(error).__name__}), and it is not cached. Check the name and the "
            f"connection, or fetch config.json and model.safetensors from https://huggingface.co/{repository} "
            "elsewhere, put them in a directory and pass it as --extractor."
        ) from error


def _load_published(directory: Path, preprocessing: Preprocessing | None = None) -> Backbone:
    config = _read_json(directory / "config.json")
    family = next((family for family in FAMILIES if family.accepts_config(config)), None)
    if family is None:
        architecture = config.get("model_type") or config.get("architecture") or config.get("class_name")
        raise SelfJigError(
            "The extractor must be a DINOv2, a SigLIP of fixed resolution, or a ResNet of timm or keras-hub. "
            f"Received: {architecture}"
        )

    def convert(output_directory: Path) -> None:
        try:
            backbone = family.convert_published(directory)
        except SelfJigError:
            raise
        except Exception as error:  # keras-hub lets its readers' own errors through
            raise SelfJigError(f"Cannot read the weights in {directory}: {error}") from error
        backbone.save(output_directory)

    # Building the Keras model takes seconds, so the conversion is cached by content.
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in directory.glob(pattern)):
        digest.update(_compute_file_digest(path))
    converted = get_cached_directory(f"extractors/{_CONVERSION_VERSION}-{digest.hexdigest()[:24]}", convert)
    has_text_tower = family is SigLip and all((directory / name).exists() for name in _TOKENIZER_FILES)
    return replace(
        _load_saved(converted),
        preprocessing=preprocessing or _read_preprocessing(directory, config),
        text_directory=directory.absolute() if has_text_tower else None,
    )


def _compute_file_digest(path: Path) -> bytes:
    """SHA-256. The hub's cache names a large file by it, which saves reading gigabytes."""
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return bytes.fromhex(target.name)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _read_preprocessing(directory: Path, config: dict[str, Any]) -> Preprocessing:
    """From timm's `pretrained_cfg`, transformers' image processor or keras-hub's image converter."""
    processor, converter = (_read_json(directory / name) for name in _PREPROCESSING_FILES)
    values = config.get("pretrained_cfg", {})
    if processor:
        names = {"mean": "image_mean", "std": "image_std", "interpolation": "resample"}
        values = {name: processor[key] for name, key in names.items() if key in processor}
        values |= {} if processor.get("do_normalize", True) else {"mean": (0, 0, 0), "std": (1, 1, 1)}
    elif converter:
        values = converter["config"]
        scale, offset = (
            np.broadcast_to(values.get(key) or default, 3) for key, default in [("scale", 1), ("offset", 0)]
        )
        values |= {"mean": (-offset / scale / 255).tolist(), "std": (1 / scale / 255).tolist()}
    return _parse_preprocessing(values)


def _parse_preprocessing(values: dict[str, Any]) -> Preprocessing:
    interpolation = values.get("interpolation", IMAGENET.interpolation)
    interpolation = _INTERPOLATIONS.get(interpolation, interpolation)
    if interpolation not in _INTERPOLATIONS.values():
        raise SelfJigError(f"The extractor's interpolation is not supported. Received: {interpolation}")
    return Preprocessing(
        tuple(values.get("mean", IMAGENET.mean)), tuple(values.get("std", IMAGENET.std)), interpolation
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise SelfJigError(f"{path} is not valid JSON: {error}") from error
