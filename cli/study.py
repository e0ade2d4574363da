"""`selfjig study`."""

from typing import Any

import click

from selfjig_tf.config import BASE_DIRECTORY, STUDY_DIRECTORY, STUDY_NAMES

from . import options, terminal


@click.command()
@click.argument("name", type=click.Choice(STUDY_NAMES))
@click.argument("data", required=False)
@options.classes
@click.option("--test", metavar="DATA", help="Take all of these images as the queries.")
@click.option("--extractor", metavar="DIR", default=BASE_DIRECTORY, help="The --out directory of train-base.")
@click.option("--episodes", type=options.POSITIVE, metavar="N", help="[default: 600; for low-shot, 5]")
@click.option(
    "--values", type=options.IntegerList(), help="The shots, jigsaws, m or percentages to try, instead of the paper's."
)
@click.option("--base-data", metavar="DATA", help="The base classes, for m-grid and semi-supervised, which train.")
@click.option(
    "--per-class", type=options.POSITIVE, metavar="N", help="Train on at most this many images of each base class."
)
@options.training
@click.option("--out", metavar="DIR", default=STUDY_DIRECTORY, help="The results go into DIR/NAME.")
@options.seed
@options.as_json
def study(name: str, out: str, as_json: bool, values: tuple[int, ...] | None, **settings: Any) -> None:
    """Rebuild one of the paper's experiments, as a table and a plot.

    DATA holds the novel classes. After an interruption, the same command resumes with the cells that are missing.
    """
    training = {key: settings.pop(key) for key in ("recipe", "arch", "size", "epochs", "robust_epochs")}
    if name not in ("m-grid", "semi-supervised") and any(value is not None for value in training.values()):
        raise click.UsageError(f"The study {name} trains nothing. Give the training options to train-base.")
    from selfjig_tf.evaluation.studies import StudySettings, run_study

    terminal.print_devices()
    table = run_study(name, StudySettings(training=training, values=values or (), **settings), out)
    if as_json:
        terminal.print_json({"results": table.results, "folder": table.directory})
    else:
        click.echo(f"{table.format_markdown()}\n\nThe table and the plot are in {table.directory}")
