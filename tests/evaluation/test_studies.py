import json
from pathlib import Path

import pytest

from selfjig_tf import evaluate
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.backbones.resnet import RMS_POOLING
from selfjig_tf.config import STUDY_NAMES
from selfjig_tf.evaluation import studies
from selfjig_tf.evaluation.runner import EpisodeRunner
from selfjig_tf.features import extractor
from tests.factories import write_classes


@pytest.fixture(scope="module")
def novel(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("novel"), list("abcde"), 67, seed=2)


@pytest.mark.parametrize("name", STUDY_NAMES)
def test_each_study_gives_a_table_and_a_plot(name, novel, toy_directory, base_result, run_command):
    training = ["--base-data", toy_directory, "--robust-epochs=1"]
    options = {
        "semi-supervised": [*training, "--values=50", "--size=24", "--epochs=1"],
        "m-grid": [*training, "--values=2"],
    }.get(name, ["--values=2"])
    result = run_command("study", name, novel, "--extractor", base_result.extractor, "--episodes=2", *options)
    assert Path("studies", name, "table.md").read_text() in result.stdout
    results = json.loads(Path("studies", name, "results.json").read_text())["results"]
    accuracies = [accuracy for row in results.values() for accuracy, _ in row.values()]
    assert all(f"{100 * accuracy:.1f} ±" in result.stdout for accuracy in accuracies)
    assert name == "semi-supervised" or min(accuracies) > 0.4  # chance is 0.2
    assert Path("studies", name, "plot.png").stat().st_size > 5000


def test_a_study_goes_on_where_it_stopped_and_refuses_other_settings(novel, base_result, run_command, monkeypatch):
    command = ["study", "jigsaws", novel, "--extractor", base_result.extractor, "--episodes=2", "--json"]
    run_command(*command, "--values=0,1")
    measured, score = [], EpisodeRunner.score_method
    monkeypatch.setattr(
        EpisodeRunner,
        "score_method",
        lambda runner, settings: measured.append(settings.jigsaws) or score(runner, settings),
    )
    assert list(json.loads(run_command(*command, "--values=0,1,2").stdout)["results"]) == ["0", "1", "2"]
    assert measured == [2]
    assert "episodes was 2 and is 3" in run_command(*command, "--episodes=3", status=1).stderr


def test_cells_share_their_jigsaws_without_changing_a_result(novel, base_result, monkeypatch):
    embedded, complete = [], extractor._embed_batch

    def count_batch(batch, forward):
        embedded.extend(pixels for _, pixels in batch if pixels is not None)
        return complete(batch, forward)

    def run_ablations(out):
        embedded.clear()
        settings = studies.StudySettings(novel, base_result.extractor, episodes=2, values=(1,))
        return studies.run_study("ablations", settings, out).results, len(embedded)

    monkeypatch.setenv("SELFJIG_CACHE_MB", "0")
    monkeypatch.setattr(extractor, "_embed_batch", count_batch)
    cached_results, cached_batch_count = run_ablations("shared")
    monkeypatch.setattr(studies, "MemoryCache", lambda _: None)
    uncached_results, uncached_batch_count = run_ablations("apart")
    assert cached_results == uncached_results
    assert cached_batch_count < uncached_batch_count


@pytest.mark.parametrize("name", ["shots", "m-grid"])
def test_studies_pool_as_the_paper_does(name, novel, toy_directory, cpu_recipe_result, monkeypatch):
    used, score = [], EpisodeRunner.score_method
    monkeypatch.setattr(
        EpisodeRunner,
        "score_method",
        lambda runner, settings: used.append(runner.extractor.backbone) or score(runner, settings),
    )
    settings = studies.StudySettings(
        novel, cpu_recipe_result.extractor, base_data=toy_directory, episodes=2, values=(1,)
    )
    studies.run_study(name, settings)
    saved = load_backbone(cpu_recipe_result.extractor)
    assert (saved.size, RMS_POOLING in saved.layout) == (28, True)
    assert {(network.size, RMS_POOLING in network.layout) for network in used} == {(24, False)}


def test_only_the_rows_with_rob_use_the_robust_extractor(novel, base_result, monkeypatch):
    monkeypatch.setattr(
        studies.StudyRunner,
        "measure_accuracy",
        lambda _, extractor, *rest: (float(extractor == base_result.extractor), 0.0),
    )
    table = studies.run_study("ablations", studies.StudySettings(novel, base_result.extractor))
    assert [row for row, cells in table.results.items() if cells["LR, 1-shot"][0]] == [
        "Rob",
        "Rob + Self-T",
        "Rob + Jigsaw",
        "Self-Jig",
    ]


def test_a_cell_equals_evaluate_with_the_papers_extractor_and_method(novel, base_result):
    table = studies.run_study("shots", studies.StudySettings(novel, base_result.extractor, episodes=3, values=(2,)))
    for column, method, directory in [
        ("baseline", "baseline", base_result.plain),
        ("Self-Jig", "selfjig", base_result.extractor),
    ]:
        expected = evaluate(novel, methods=[method], extractor=directory, shots=2, episodes=3).results[method]
        assert table.results["2"][column] == pytest.approx([expected.accuracy, expected.ci95], abs=1e-6)
