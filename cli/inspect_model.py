"""`selfjig inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from selfjig_tf.config import MODEL_DIRECTORY

from . import options, terminal

if TYPE_CHECKING:
    from selfjig_tf.evaluation.inspection import VersionSummary

_SIGNIFICANCE_LEVEL = 0.05
_MAX_LISTED_CLASSES = 30


@click.command()
@click.argument("model", default=MODEL_DIRECTORY)
@click.option("--test", metavar="DATA", multiple=True, help="Score every version on these labeled images.")
@options.table_columns
@options.as_json
def inspect(as_json: bool, **settings: Any) -> None:
    """List the versions of a model, and compare them on the same images."""
    import selfjig_tf

    summaries = selfjig_tf.inspect(**settings)
    if as_json:
        terminal.print_json({"versions": list(map(asdict, summaries))})
        return
    readable = [summary for summary in summaries if not summary.error]
    header = ["version", "created (UTC)", "extractor", "px", "classes", "labeled", "pool", "accuracy when fitted"]
    terminal.print_table([header + ["--test", "fixed", "broken"] * bool(settings["test"]), *map(_format_row, readable)])
    lines = [f"Version {summary.version} is damaged: {summary.error}" for summary in summaries if summary.error]
    if readable:
        latest = readable[-1]
        names = list(map(str, latest.classes or ()))
        lines.append(
            f"\nClasses of {latest.version}: {', '.join(names[:_MAX_LISTED_CLASSES])}"
            + ", ..." * (len(names) > _MAX_LISTED_CLASSES)
        )
        if (test := latest.test) and test.p_value is not None:
            direction = "better" if (test.fixed or 0) > (test.broken or 0) else "worse"
            verdict = f"is {direction} than" if test.p_value < _SIGNIFICANCE_LEVEL else "does not differ reliably from"
            lines.append(
                f"On {test.images} images, version {latest.version} {verdict} {readable[-2].version} "
                f"(p = {test.p_value:.2g})."
            )
    click.echo(terminal.escape_control_characters("\n".join(lines)))


def _format_row(summary: VersionSummary) -> list[str]:
    scores, test = summary.scores, summary.test
    cells: list[object] = [summary.version, (summary.created or "")[:16].replace("T", " ")]
    cells += [f"{summary.extractor}{', adapted' * bool(summary.adapted)}", summary.size, len(summary.classes or ())]
    cells += [
        summary.labeled_images,
        summary.pool_images,
        scores and f"{scores['accuracy']:.1%} of {scores['test_images']}",
    ]
    cells += [f"{test.accuracy:.1%}", test.fixed, test.broken] if test else []
    return ["-" if cell is None else str(cell) for cell in cells]
