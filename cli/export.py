"""`selfjig export`."""

import shlex
from pathlib import Path

import click

from . import options, terminal


@click.command()
@click.argument("model")
@click.option("--output", type=options.OUTPUT_FILE, metavar="FILE.tflite", required=True, help="The file to write.")
@click.option("--int8", is_flag=True, help="Quantize the weights, to a quarter of the size.")
def export(model: str, output: Path, int8: bool) -> None:
    """Convert a model to one .tflite file, which runs without TensorFlow.

    MODEL is a version directory, or the directory above it for the newest.
    """
    if output.suffix.lower() != ".tflite":
        raise click.BadParameter("the name must end in .tflite", param_hint="--output")
    import selfjig_tf

    selfjig_tf.export_tflite(model, output, int8)
    command = shlex.join(["selfjig", "predict", "IMAGE", f"--model={output}"])
    click.echo(
        terminal.escape_control_characters(f"Model: {output} ({output.stat().st_size / 1e6:.1f} MB)\nNext:  {command}")
    )
