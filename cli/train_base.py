"""`selfjig train-base`."""

import shlex
from dataclasses import asdict
from typing import Any

import click

from selfjig_tf.config import BASE_DIRECTORY, TRAINING_MEMORY_BYTES
from selfjig_tf.training.recipes import GALLERIES

from . import options, terminal


@click.command("train-base")
@options.data
@options.classes
@options.input_format
@click.option("--init", metavar="E", help="Start from this extractor instead of from random weights.")
@options.training
@click.option("--widths", type=options.IntegerList(), help="Of the four stages.")
@click.option("--strides", type=options.IntegerList(), help="Of the four stages. Use 1s for small images.")
@click.option("--batch-size", type=click.IntRange(min=2), metavar="N", help="Over all replicas together.")
@click.option(
    "--rate", type=click.FloatRange(0, min_open=True), metavar="RATE", help="Stage 1's highest learning rate."
)
@click.option("--flip/--no-flip", default=None, help="Train on mirror images too.  [default: flip]")
@click.option(
    "--colour-jitter",
    type=click.FloatRange(0, 1),
    metavar="FRACTION",
    help="How far brightness, contrast and saturation vary.",
)
@click.option(
    "--turned-share",
    type=click.FloatRange(0, 0.75),
    metavar="FRACTION",
    help="Of each stage 1 batch, turned by quarters for the network to tell apart. Use 0 if images have no upright.",
)
@click.option("--jigsaw-share", type=click.FloatRange(0, 1), metavar="FRACTION", help="Of each stage 2 batch.")
@click.option(
    "--max-blocks", type=click.IntRange(1, 9), metavar="M", help="The most blocks that a stage 2 jigsaw swaps."
)
@click.option("--gallery", type=click.Choice(GALLERIES), help="The class that swapped blocks come from.")
@options.unlabeled
@click.option(
    "--labeled-fraction",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="FRACTION",
    default=1.0,
    help="Keep this fraction of the labels, and treat the rest as the pool.",
)
@click.option(
    "--replicas",
    type=options.POSITIVE,
    metavar="N",
    help="GPUs to use or, without any, logical CPUs.  [default: every GPU]",
)
@click.option(
    "--mixed-precision/--float32", default=True, help="Compute in 16 bits where the hardware is faster at it."
)
@click.option(
    "--memory-mb",
    type=options.COUNT,
    metavar="N",
    default=TRAINING_MEMORY_BYTES // 2**20,
    help="Hold the decoded images if they fit in this; else stream.",
)
@click.option("--out", metavar="DIR", default=BASE_DIRECTORY)
@click.option("--overwrite", is_flag=True, help="Discard a finished or different run in --out.")
@options.seed
@options.as_json
def train_base(data: tuple[str, ...], memory_mb: int, as_json: bool, **settings: Any) -> None:
    """Train an extractor on labeled base classes, then make it robust to jigsaws.

    Without DATA it takes the built-in digits 0 to 4. After an interruption, the same command resumes from the last
    checkpoint. With TF_CONFIG set it trains on several machines, and each opens an unauthenticated port.
    """
    import selfjig_tf

    terminal.print_devices()
    result = selfjig_tf.train_base(data, memory=memory_mb * 2**20, **settings)
    if as_json:
        terminal.print_json(asdict(result))
    elif result.is_chief:
        click.echo(f"Trained on {result.images} images of {len(result.classes)} classes in {result.seconds:.0f} s.")
        if result.validation_accuracy is not None:
            click.echo(f"Validation accuracy: {result.validation_accuracy:.1%}")
        click.echo(f"Robust extractor:    {result.extractor}\nPlain extractor:     {result.plain}")
        click.echo(
            f"Curves:              {result.extractor / 'curves.png'} (also history.csv, and logs/ for TensorBoard)"
        )
        extractor_option = [] if settings["out"] == BASE_DIRECTORY else ["--extractor", str(result.extractor)]
        click.echo(
            "Next:                "
            + shlex.join(["selfjig", "fewshot", *(["DATA"] if data else []), "--shots", "1", *extractor_option])
        )
