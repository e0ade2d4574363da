"""The order and the accuracy estimate of `selfjig label`, with simulated correct labels. Every class takes part."""

import numpy as np

from selfjig_tf.app.preview import Preview, PreviewFitter, estimate_accuracy
from selfjig_tf.arrays import group_indices_by_class
from selfjig_tf.data.label_table import Annotation
from selfjig_tf.labeling.suggest import suggest_indices
from selfjig_tf.methods.graph import SelfJigGraph
from selfjig_tf.methods.task import FewShotTask

from .episodes import embed_image_set
from .harness import DEVELOPMENT_SETS, SEED, format_percentages, load_extractor, print_header, print_row, run_sections

TRIAL_COUNT, LABELS_PER_ROUND = 12, 10
SUGGESTED_COUNTS, RANDOM_COUNTS = (10, 20, 30, 40), (10, 20, 40, 60, 80)
CHECK_COUNT = 30


def run_trial(name: str, rng: np.random.Generator) -> list[float]:
    """Accuracy on 20 held-out images a class. The rest are the pool. A class that gets no label is all wrong."""
    (data, images), feature_dims = embed_image_set(name), load_extractor().backbone.feature_dims
    shuffled = [rng.permutation(rows) for rows in group_indices_by_class(data.targets)]
    test, pool = (
        np.concatenate([rows[:20] for rows in shuffled]),
        rng.permutation(np.concatenate([rows[20:] for rows in shuffled])),
    )

    def measure_accuracy(labeled: np.ndarray) -> float:
        classes, labels = np.unique(data.targets[labeled], return_inverse=True)
        task = FewShotTask(images.select(labeled), labels, images.select(pool[~np.isin(pool, labeled)]), feature_dims)
        scores = SelfJigGraph().fit(task, None).compute_scores(images.features[test])
        return float(np.mean(classes[scores.argmax(axis=1)] == data.targets[test]))

    # The selection is greedy and does not read the labels, so one call gives the order of several rounds.
    suggested = pool[suggest_indices(images.select(pool), images.select([]), feature_dims, max(SUGGESTED_COUNTS))]
    return [
        measure_accuracy(order[:count])
        for order, counts in [(suggested, SUGGESTED_COUNTS), (pool, RANDOM_COUNTS)]
        for count in counts
    ]


def report_order() -> None:
    print_header(
        "set", *(f"{count} suggested" for count in SUGGESTED_COUNTS), *(f"{count} random" for count in RANDOM_COUNTS)
    )
    means = [
        np.mean([run_trial(name, np.random.default_rng([SEED, index])) for index in range(TRIAL_COUNT)], axis=0)
        for name in DEVELOPMENT_SETS
    ]
    for title, values in zip((*DEVELOPMENT_SETS, "mean"), [*means, np.mean(means, axis=0)], strict=True):
        print_row(title, *format_percentages(values))


def report_interval() -> None:
    """The true accuracy is that on the whole unlabeled pool, after two rounds of suggestions."""
    print_header("runs", f"the interval from {CHECK_COUNT} check images covers the accuracy")
    is_covered = []
    for name in DEVELOPMENT_SETS:
        data, images = embed_image_set(name)
        for seed in range(TRIAL_COUNT):
            fitter, annotations = PreviewFitter(images, len(images), load_extractor().backbone.feature_dims, seed), {}
            preview = fitter.fit_preview(annotations, None, Preview())
            for _ in range(2):
                annotations |= {row: Annotation(data.labels[row]) for row in preview.suggestions}
                preview = fitter.fit_preview(annotations, None, preview)
            is_correct = np.array(preview.classes)[preview.predicted] == data.labels
            estimate = estimate_accuracy(is_correct[fitter.check_order[:CHECK_COUNT]].tolist())
            is_covered.append(estimate["low"] <= np.delete(is_correct, list(annotations)).mean() <= estimate["high"])
    print_row(len(is_covered), f"{np.mean(is_covered):.1%}")


if __name__ == "__main__":
    run_sections([report_order, report_interval])
