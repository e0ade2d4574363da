"""Opening a model of either kind. Only a SavedModel imports TensorFlow."""

import os
from pathlib import Path

from .predictor import Predictor
from .versions import resolve_version


def load(folder: str | os.PathLike[str]) -> Predictor:
    """A .tflite file, the model in a version directory, or the newest version under `folder`."""
    path = Path(folder)
    if path.is_file() or (path.suffix.lower() == ".tflite" and not path.exists()):
        from .tflite_model import TfliteModel

        return TfliteModel(path)
    directory = resolve_version(path)
    from .saved_model import LoadedModel

    return LoadedModel(directory)
