import numpy as np

from selfjig_tf.app.preview import Preview, PreviewFitter, estimate_accuracy
from selfjig_tf.data.label_table import Annotation
from tests.factories import GaussianClasses, wrap_features


def test_a_wrong_label_is_found_and_check_labels_reach_neither_fit_nor_suggestions():
    features, labels = GaussianClasses(3, noise=0.8).sample([600] * 3)
    fitter = PreviewFitter(wrap_features(features), len(features), (64,), seed=0)
    annotations = {row: Annotation(str(labels[row])) for row in range(0, 1800, 150)} | {7: Annotation("2")}
    preview = fitter.fit_preview(annotations, None, Preview())
    assert preview.mistakes == {7: "0"}
    assert np.mean(preview.predicted == labels) > 0.95
    assert len(preview.suggestions) == 12
    assert not set(preview.suggestions) & {*annotations, *fitter.check_order}
    checks = {
        row: Annotation("other", is_check=True) for row in fitter.check_order[:20].tolist() if row not in annotations
    }
    np.testing.assert_array_equal(
        fitter.fit_preview(annotations | checks, None, preview).confidence, preview.confidence
    )


def test_the_interval_covers_the_true_accuracy():
    rng = np.random.default_rng(0)
    estimates = [
        (accuracy, estimate_accuracy((rng.random(40) < accuracy).tolist())) for accuracy in rng.uniform(0.3, 0.99, 400)
    ]
    assert 0.92 < np.mean([each["low"] <= accuracy <= each["high"] for accuracy, each in estimates]) < 0.98
