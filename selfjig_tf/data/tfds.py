"""TensorFlow Datasets. A split is unpacked once into the cache, and is then read like any other CSV file."""

import hashlib
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

from .. import progress
from ..errors import SelfJigError
from ..storage import UNPACKED_DIRECTORY, get_cached_directory
from .csv_output import create_row_writer

PREFIX = "tfds:"
_TABLE = "labels.csv"
_FILES_PER_DIRECTORY = 10_000


def unpack_tfds(spec: str) -> Path:
    """The CSV file that lists the images of `tfds:NAME[:SPLIT]`."""
    import tensorflow_datasets as tfds

    # Without this, every look-up first waits for Google Cloud Storage.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    name, split = _parse_spec(spec.removeprefix(PREFIX))
    try:
        if (Path(name) / "dataset_info.json").exists():
            builder = tfds.builder_from_directory(name)
        else:
            builder = tfds.builder(name)
            if not builder.is_prepared():
                with redirect_stdout(sys.stderr):  # stdout is for results
                    builder.download_and_prepare()
        count = builder.info.splits[split].num_examples
    except Exception as error:  # each dataset's builder has its own errors
        raise SelfJigError(f"Cannot open {spec}: {str(error).strip().splitlines()[0]}") from error
    features = builder.info.features
    keys = [
        [key for key in sorted(features, key=lambda key: key != default_key) if isinstance(features[key], feature_type)]
        for default_key, feature_type in (("image", tfds.features.Image), ("label", tfds.features.ClassLabel))
    ]
    if not all(keys):
        raise SelfJigError(f"{spec} must have an image and a class label. It has: {', '.join(features)}")
    image, label = keys[0][0], keys[1][0]
    options = {"split": split, "decoders": {image: tfds.decode.SkipDecoding()}}
    if builder.info.file_format in tfds.core.FileFormat.with_random_access():
        source = builder.as_data_source(**options)
        pairs = ((example[image], example[label]) for example in map(source.__getitem__, range(count)))
    else:
        pairs = builder.as_dataset(**options).map(lambda example: (example[image], example[label])).as_numpy_iterator()
    build_time = (Path(builder.data_dir) / "dataset_info.json").stat().st_mtime_ns
    key = hashlib.sha256(f"{Path(builder.data_dir).resolve()} {build_time} {split}".encode()).hexdigest()[:12]
    names = features[label].names
    return (
        get_cached_directory(
            f"{UNPACKED_DIRECTORY}/{builder.name}-{key}",
            lambda directory: _write_examples(pairs, count, names, directory),
        )
        / _TABLE
    )


def _parse_spec(text: str) -> tuple[str, str]:
    """Both may hold colons: `mnist:3.0.1:train[:10%]`."""
    prefix, bracket, rest = text.partition("[")
    name, _, split = prefix.rpartition(":")
    if not name or split[:1].isdigit() or split[:1] in "/\\":
        return text, "train"
    return name, split + bracket + rest


def _write_examples(pairs: Iterable[tuple[bytes, int]], count: int, names: list[str], directory: Path) -> None:
    with (
        (directory / _TABLE).open("w", encoding="utf-8", newline="") as file,
        progress.open_bar("Unpacking", count) as bar,
    ):
        write_row = create_row_writer(file, ("path", "label"))
        for index, (image, label) in enumerate(pairs):
            path = Path(str(index // _FILES_PER_DIRECTORY), f"{index}.{'png' if image[1:4] == b'PNG' else 'jpg'}")
            (directory / path.parent).mkdir(exist_ok=True)
            (directory / path).write_bytes(image)
            write_row((path.as_posix(), names[label] if label >= 0 else ""))
            bar.update(1)
