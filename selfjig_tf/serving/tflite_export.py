"""`selfjig export`: a SavedModel as one .tflite file, with its record in a ZIP archive at the end of that file."""

import os
import zipfile
from pathlib import Path

import tensorflow as tf

from ..devices import list_gpus
from ..errors import SelfJigError
from ..litert import convert_function
from ..storage import read_record, write_atomically
from .tflite_model import OUTPUT_NAMES
from .versions import FORMAT, RECORD_FILE, STAGES, resolve_version


def export_tflite(model: str | os.PathLike[str], output: str | os.PathLike[str], int8: bool = False) -> Path:
    """Converts a version, or the newest under `model`. With `int8` the weights take a quarter of the space."""
    directory, output = resolve_version(Path(model)), Path(output)
    if output.suffix.lower() != ".tflite":
        raise SelfJigError(f"The output's name must end in .tflite. Received: {output}")
    list_gpus()  # sets their memory growth before the first op
    record, module = read_record(directory / RECORD_FILE, FORMAT), tf.saved_model.load(str(directory))
    if STAGES.extract not in module.signatures:
        raise SelfJigError(f"{directory} was exported by an earlier release. Fit it again with `selfjig fewshot`.")

    def classify_image(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = module.signatures[STAGES.classify](**module.signatures[STAGES.extract](images))
        return {name: outputs[name] for name in OUTPUT_NAMES}

    input_spec = tf.TensorSpec([1, record["size"], record["size"], 3], tf.uint8, "images")
    content = convert_function(
        tf.function(classify_image, autograph=False).get_concrete_function(input_spec), module, int8
    )
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(content)
        with zipfile.ZipFile(temporary_path, "a") as archive:
            archive.write(directory / RECORD_FILE, RECORD_FILE)
    return output
