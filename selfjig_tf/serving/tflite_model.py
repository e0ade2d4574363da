"""Running the .tflite file of `selfjig export`. It imports no TensorFlow."""

import zipfile
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from ..concurrency import map_concurrently
from ..errors import ImageError, SelfJigError
from ..images.convert import ImageSource
from ..images.portable import load_pixels_with_pillow
from ..images.validation import DecodeSpec, SampleFormat
from ..litert import MAX_INTERPRETERS, LiteModel
from ..storage import read_record
from .predictor import Prediction, Predictor, parse_outputs
from .versions import FORMAT, RECORD_FILE

OUTPUT_NAMES = ("probabilities", "unknown", "unknown_score")


class TfliteModel(Predictor):
    """`record` describes how the model was fitted."""

    def __init__(self, path: Path) -> None:
        self.record = read_tflite_record(path)
        self.classes_, self._model = np.array(self.record["classes"]), LiteModel(path)
        sample_format = SampleFormat.parse(**self.record["sample_format"])
        self._spec = DecodeSpec(self.record["size"], self.record["interpolation"], sample_format)

    def stream(self, sources: Iterable[ImageSource]) -> Iterator[Prediction]:
        for predictions in map_concurrently(self._predict_batch, batched(sources, 2, strict=False), MAX_INTERPRETERS):
            yield from predictions

    def _predict_batch(self, sources: tuple[ImageSource, ...]) -> list[Prediction]:
        predictions = []
        for source in sources:
            try:
                outputs = self._model(load_pixels_with_pillow(source, self._spec)[None], is_bulk=len(sources) > 1)
                predictions += parse_outputs(outputs, self.record["classes"])
            except ImageError as error:
                predictions.append(Prediction(error=str(error)))
        return predictions


def read_tflite_record(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            return read_record(zipfile.Path(archive, RECORD_FILE), FORMAT)
    except (zipfile.BadZipFile, KeyError, FileNotFoundError) as error:
        problem = "is incomplete, or was not written by `selfjig export`" if path.exists() else "does not exist"
        raise SelfJigError(f"{path} {problem}.") from error
