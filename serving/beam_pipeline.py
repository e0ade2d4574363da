"""Classifies every JPEG or PNG file that matches a pattern, on any Apache Beam runner.

    python beam_pipeline.py --model saved_models/selfjig/1 --input 'photos/**' --output predictions

It writes one JSON object for each file to OUTPUT-*.jsonl. Further arguments are Beam's pipeline options. Every worker
must be able to read the model, and needs TensorFlow but not selfjig-tf.
"""

import argparse
import json
from collections.abc import Iterator

import apache_beam as beam
from apache_beam.io import fileio
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.utils.shared import Shared

MAX_FILE_BYTES = 256 * 2**20


class ClassifyFiles(beam.DoFn):
    """The threads of a worker process share one loaded model. An unreadable file gets a row with `error`."""

    def __init__(self, model_directory: str) -> None:
        self._model_directory, self._shared_model = model_directory, Shared()

    def setup(self) -> None:
        import tensorflow as tf

        self._model = self._shared_model.acquire(lambda: tf.saved_model.load(self._model_directory))

    def process(self, file: fileio.ReadableFile) -> Iterator[str]:
        import tensorflow as tf

        row: dict[str, object] = {"path": file.metadata.path}
        try:
            with file.open(compression_type="uncompressed") as stream:
                outputs = self._model.signatures["serving_default"](
                    images=tf.constant([stream.read(MAX_FILE_BYTES + 1)])
                )
            row["label"] = outputs["label"].numpy()[0].decode()
            row |= {name: outputs[name].numpy()[0].item() for name in ("confidence", "unknown")}
        except tf.errors.InvalidArgumentError:
            row["error"] = "not a complete JPEG or PNG file within the limits"
        except OSError as error:
            row["error"] = str(error)
        yield json.dumps(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, text in {"model": "a version directory", "input": "a file pattern", "output": "a path prefix"}.items():
        parser.add_argument(f"--{name}", required=True, help=text)
    arguments, pipeline_arguments = parser.parse_known_args()
    with beam.Pipeline(options=PipelineOptions(pipeline_arguments)) as pipeline:
        _ = (
            pipeline
            | fileio.MatchFiles(arguments.input, fileio.EmptyMatchTreatment.DISALLOW)
            | beam.Reshuffle()  # otherwise the worker that lists the files would classify all of them
            | fileio.ReadMatches()
            | beam.ParDo(ClassifyFiles(arguments.model))
            | beam.io.WriteToText(arguments.output, ".jsonl")
        )


if __name__ == "__main__":
    main()
