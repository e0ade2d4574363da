"""`selfjig fewshot`."""

import itertools
import os
import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from selfjig_tf.config import METHOD_NAMES, MODEL_DIRECTORY, MethodSettings

from . import options, terminal

if TYPE_CHECKING:
    from selfjig_tf.classifier import SelfJigClassifier
    from selfjig_tf.fewshot import FewShotResult
    from selfjig_tf.labeling.report import Refit

_MAX_TABLE_ROWS = 30
_MIN_USEFUL_NAME_WEIGHT = 0.1


@click.command()
@options.data
@click.option(
    "--shots",
    type=options.POSITIVE,
    metavar="K",
    help="Draw K labeled images per class, and use the rest as test set and pool.",
)
@options.unlabeled
@click.option("--test", metavar="DATA", multiple=True, help="Labeled images to score the model on.")
@options.classes
@options.input_format
@options.extractor
@options.class_names
@click.option(
    "--method",
    type=click.Choice(METHOD_NAMES),
    metavar="M",
    default=MethodSettings.method,
    help=", ".join(METHOD_NAMES),
)
@options.head
@options.unknown_rate
@click.option("--out", metavar="DIR", default=MODEL_DIRECTORY, help="The model is written here, as the next version.")
@click.option(
    "--report",
    type=options.OUTPUT_FILE,
    metavar="FILE.html",
    help="Write a page that shows results and collects labels.",
)
@click.option(
    "--pool-labels", type=options.OUTPUT_FILE, metavar="FILE.csv", help="Write the predicted label of each pool image."
)
@options.seed
@options.as_json
def fewshot(report: Path | None, pool_labels: Path | None, as_json: bool, **settings: Any) -> None:
    """Fit a classifier on a few labeled images and export it.

    DATA is a directory of classes or of splits, a table of paths and labels, or tfds:NAME[:SPLIT].
    It may be given more than once. Without it, the built-in digits are used.
    """
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter("the name must end in .html", param_hint="--report")
    from selfjig_tf.labeling import output_files

    output_files.check_replaceable(pool_labels, settings["data"] + settings["test"])
    from selfjig_tf.classifier import SelfJigClassifier
    from selfjig_tf.fewshot import FewShotRequest, run_fewshot

    terminal.print_devices()
    request = FewShotRequest(**{name: settings.pop(name) for name in FewShotRequest.__annotations__})
    result = run_fewshot(request, SelfJigClassifier(**settings))
    estimator = result.estimator
    if pool_labels:
        output_files.write_pool_labels(pool_labels, estimator.pool_.sources, estimator.pool_predictions_)
    if report:
        from selfjig_tf.labeling.report import write_report

        write_report(report, estimator, result.metrics, result.baseline_metrics, _describe_refit(estimator))
    if as_json:
        terminal.print_json(_build_json(result))
    else:
        _print_summary(result, {"Model": result.version_directory, "Report": report, "Pool labels": pool_labels})


def _describe_refit(estimator: SelfJigClassifier) -> Refit:
    """This command, with the report's labels as further DATA. They replace a draw by --shots, and include it."""
    from selfjig_tf.data.sample import get_sample_directory
    from selfjig_tf.labeling.report import Refit

    context = click.get_current_context()
    values: dict[str, Any] = dict(context.params, classes=context.meta.get("classes"), extractor=estimator.extractor)
    values |= {"size": estimator.size, "data": context.params["data"] or [str(get_sample_directory())]}
    names = itertools.chain(["labels.csv"], (f"labels-{number}.csv" for number in itertools.count(2)))
    file_name = next(name for name in names if not os.path.exists(name))
    if is_drawn := bool(values.pop("shots")):
        values |= {"data": (), "unlabeled": values["unlabeled"] or list(filter(os.path.isdir, values["data"]))}
    arguments = ["selfjig", "fewshot", *values.pop("data"), file_name]
    given = {name for name in values if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    arguments += options.format_arguments(
        context.command, {name: values[name] for name in given | {"extractor", "size", "unlabeled"}}
    )
    return Refit(shlex.join(arguments), file_name, is_drawn)


def _build_json(result: FewShotResult) -> dict[str, Any]:
    estimator, metrics = result.estimator, result.metrics
    pool_counts = Counter(estimator.pool_labels_.tolist())
    return {
        "model": str(result.version_directory),
        "classes": estimator.classes_.tolist(),
        "method": estimator.method,
        "extractor": str(estimator.extractor),
        "size": estimator.extractor_.backbone.size,
        "adapted": bool(estimator.adaptation_ and estimator.adaptation_.is_adapted),
        "adapt_reason": estimator.adaptation_ and estimator.adaptation_.reason,
        "adapt_minutes": result.adapt_minutes,
        "name_weight": estimator.name_weight_,
        "accuracy": metrics and metrics.accuracy,
        "balanced_accuracy": metrics and metrics.balanced_accuracy,
        "baseline_accuracy": result.baseline_metrics and result.baseline_metrics.accuracy,
        "majority_accuracy": metrics and metrics.majority_accuracy,
        "weak_classes": result.weak_classes,
        "test_images": int(metrics.confusion.sum()) if metrics else 0,
        "pool": {name: pool_counts[index] for index, name in enumerate(estimator.classes_.tolist())},
        "skipped": [{"path": path, "reason": reason} for path, reason in estimator.skipped_],
        "left_out": result.leaked_images,
    }


def _print_summary(result: FewShotResult, output_paths: dict[str, Path | None]) -> None:
    estimator, metrics, baseline = result.estimator, result.metrics, result.baseline_metrics
    names, augmented = estimator.classes_.tolist(), estimator.result_.augmented
    augmented_text = f", {len(augmented.labels)} {'jigsaws' if augmented.jigsaw_specs else 'augmented'}"
    click.echo(
        f"Extractor {estimator.extractor} at {estimator.extractor_.backbone.size} px; method {estimator.method} "
        f"({estimator.method_.classifier}): {len(estimator.support_)} labeled images, "
        f"{len(estimator.pool_)} in the pool{augmented_text * bool(len(augmented.labels))}.\n"
    )
    counts = [Counter(labels.tolist()) for labels in (estimator.support_labels_, estimator.pool_labels_)]
    rates = {}
    if metrics and baseline:
        rates = {"precision": metrics.precisions, "recall": metrics.recalls, "baseline recall": baseline.recalls}
    table = [["class", "labeled", "pool", *rates]]
    for index, name in enumerate(names[:_MAX_TABLE_ROWS]):
        percentages = [f"{column[index]:.1%}".replace("nan%", "-") for column in rates.values()]
        table.append([name, *(str(column[index]) for column in counts), *percentages])
    terminal.print_table(table)
    if len(names) > _MAX_TABLE_ROWS:
        click.echo(f"... and {len(names) - _MAX_TABLE_ROWS} more classes, which --json lists.")
    lines = [""]
    if metrics and baseline:
        lines.append(
            f"Accuracy: {metrics.accuracy:.1%} on {metrics.confusion.sum()} test images "
            f"(baseline {baseline.accuracy:.1%}, always the largest class {metrics.majority_accuracy:.1%})."
        )
        if metrics.accuracy <= metrics.majority_accuracy:
            lines.append("Warning:  the model is no more accurate than always answering the largest class.")
    if estimator.adaptation_:
        lines.append(f"Adapting: {estimator.adaptation_.describe()}")
    if result.adapt_minutes:
        lines.append(
            f"Adapting: --adapt is likely to help here. It takes about {result.adapt_minutes} min on this CPU, once."
        )
    if (weight := estimator.name_weight_) is not None:
        advice = " They do not match the images; --descriptions can say more." * (weight < _MIN_USEFUL_NAME_WEIGHT)
        lines.append(f"Names:    the class names have {weight:.0%} of their full weight.{advice}")
    if weak_classes := result.weak_classes:
        listed = ", ".join(map(repr, weak_classes[:5])) + ", ..." * (len(weak_classes) > 5)
        symptom = "low recall" if metrics else "almost no pool images"
        lines.append(f"Warning:  {symptom} for {listed}, whose labeled images may be atypical.")
        lines.append("          Label one or two more of each. --report and `selfjig suggest` propose images.")
    if unknown_count := sum(bool(prediction.unknown) for prediction in estimator.pool_predictions_):
        lines.append(f"Unknown:  {unknown_count} pool images are flagged as belonging to no class.")
    if estimator.skipped_:
        lines.append(f"Skipped:  {len(estimator.skipped_)} pool images could not be read.")
    lines += [f"{title + ':':9} {path}" for title, path in output_paths.items() if path]
    example = str((estimator.pool_.sources or estimator.support_.sources)[0])
    example = f"./{example}" if example.startswith("-") else example
    lines.append("Next:     " + shlex.join(["selfjig", "predict", example, "--model", str(result.version_directory)]))
    click.echo(terminal.escape_control_characters("\n".join(lines)))
