"""`selfjig predict`."""

import itertools
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from selfjig_tf import progress
from selfjig_tf.config import ClientSettings
from selfjig_tf.errors import SelfJigError

from . import options, terminal


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option(
    "--model",
    metavar="DIR|FILE.tflite",
    help="A version directory, the directory above it for the newest, or a file of `export`.",
)
@click.option("--server", metavar="HOST:PORT[,...]", help="TF-Serving gRPC addresses. Requests are spread over them.")
@click.option("--name", default=ClientSettings.name, help="The model's name on the server.")
@click.option("--version", type=options.COUNT, metavar="N", help="Use this version instead of the newest.")
@click.option("--tls", is_flag=True, help="Connect with TLS.")
@click.option("--ca-file", metavar="FILE.pem", help="Connect with TLS, and trust these certificates.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    default=ClientSettings.timeout,
    help="For each request.",
)
@click.option(
    "--output", type=options.OUTPUT_FILE, metavar="FILE.csv|FILE.jsonl", help="Write here instead of printing CSV."
)
@click.option(
    "--sort-into",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Copy each image into a directory named after its class, and unknown images into %unknown.",
)
def predict(
    images: tuple[str, ...],
    model: str | None,
    server: str | None,
    output: Path | None,
    sort_into: Path | None,
    **client_settings: Any,
) -> None:
    """Classify image files, and the images in directories.

    Writes one row for each, in order. An unreadable file gets a row with the reason, and the exit status is then 1.
    """
    if bool(model) == bool(server):
        raise click.UsageError("Give either --model or --server.")
    if output and output.suffix.lower() not in (".csv", ".jsonl"):
        raise click.BadParameter("the name must end in .csv or .jsonl", param_hint="--output")
    import selfjig_tf
    from selfjig_tf.data.directories import UNKNOWN_DIRECTORY, find_images
    from selfjig_tf.labeling import output_files, sorting

    output_files.check_replaceable(output)
    paths = list(find_images(images))
    if not paths:
        raise SelfJigError(f"There are no images in {', '.join(images)}.")
    if model and client_settings["version"] is not None:
        model = str(Path(model, str(client_settings["version"])))
    if model and len(paths) > 1 and Path(model).is_dir():
        terminal.print_devices()
    sorter: sorting.Sorter | None = None
    failed_count = unknown_count = conflict_count = 0
    with ExitStack() as stack:
        predictor = (
            stack.enter_context(selfjig_tf.Client(server, **client_settings)) if server else selfjig_tf.load(model)
        )
        predictions = predictor.stream(paths)
        first = next(predictions)  # so that a server that is down leaves an earlier output as it is
        file = stack.enter_context(output_files.open_output(output)) if output else sys.stdout
        write_prediction = output_files.create_prediction_writer(
            file, as_json=bool(output and output.suffix.lower() == ".jsonl")
        )
        bar = stack.enter_context(
            progress.open_bar(None if file.isatty() or len(paths) == 1 else "Predicting", len(paths))
        )
        for path, prediction in zip(paths, itertools.chain([first], predictions), strict=True):
            write_prediction(path, prediction)
            failed_count += prediction.error is not None
            if sort_into and prediction.error is None:
                sorter = sorter or sorting.Sorter(sort_into, prediction.classes)
                is_sorted = sorter.sort_image(Path(path), None if prediction.unknown else str(prediction.label))
                unknown_count += is_sorted and prediction.unknown
                conflict_count += not is_sorted
            bar.update(1)
    if sort_into and unknown_count:
        click.echo(f"{unknown_count} images flagged as unknown are in {sort_into / UNKNOWN_DIRECTORY}.", err=True)
    if conflict_count:
        click.echo(
            f"{conflict_count} images are already in {sort_into} under another class, and stay there. "
            "Sort into a new directory to get their new classes.",
            err=True,
        )
    if failed_count:
        raise SelfJigError(f"{failed_count} of {len(paths)} files could not be read. The error column says why.")
