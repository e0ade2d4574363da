import json
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf import SelfJigClassifier, SelfJigError, load
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.data.descriptions import read_descriptions, select_descriptions
from selfjig_tf.features.class_names import create_text_prior, format_class_name
from selfjig_tf.training import presets
from tests.factories import create_tiny_siglip, run_cpp_loader


def test_names_are_split_into_lowercase_words():
    assert list(map(format_class_name, ["SeaLake", "rolled-in_scale", " OK "])) == ["sea lake", "rolled-in scale", "ok"]


def test_a_description_replaces_the_name_and_the_cache_repeats_it(tiny_extractor):
    backbone = load_backbone(f"{tiny_extractor}+{create_tiny_siglip(Path('siglip'))}")
    named, described = (
        create_text_prior(backbone, *arguments, cache=True)
        for arguments in [(["red", "blue"], {}), ([0, 1], {"0": "red", "1": "blue"})]
    )
    np.testing.assert_array_equal(named.embeddings, described.embeddings)
    assert named.block == slice(backbone.feature_count - 16, backbone.feature_count)
    assert create_text_prior(load_backbone(tiny_extractor), ["red", "blue"], {}, cache=False) is None


@pytest.mark.parametrize(
    "text",
    [
        'label,description\na,"red, round"\nb,blue\n',
        "\ufeffOur classes\n\nDescription;Notes;LABEL\r\nred, round;x;a\r\n;;\r\nblue;;b\r\n;;c\r\n",
    ],
)
def test_descriptions_are_read_as_spreadsheets_save_them(text):
    Path("descriptions.csv").write_text(text, encoding="utf-8")
    assert read_descriptions("descriptions.csv") == {"a": "red, round", "b": "blue"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,red\nb,blue\n", "header row"),
        ("label,description\nred,x\nred,y\n", "line 3"),
        ("label,description\nRED,x\n", "text tower"),
    ],
)
def test_wrong_descriptions_are_refused_with_the_cause(toy_directory, tiny_extractor, run_command, text, cause):
    Path("descriptions.csv").write_text(text)
    arguments = [toy_directory, "--shots=1", f"--extractor={tiny_extractor}", "--descriptions=descriptions.csv"]
    assert cause in run_command("fewshot", *arguments, status=1).stderr


def test_a_description_must_match_a_class_in_any_letter_case():
    assert select_descriptions({"RED": "x"}, ["red", "blue"]) == {"red": "x"}
    with pytest.raises(SelfJigError, match="'rde' matches no class"):
        select_descriptions({"rde": "x"}, ["red", "blue"])


def test_the_best_preset_is_announced_joined_and_exported_without_its_text_tower(
    toy_directory, tiny_extractor, run_command, monkeypatch
):
    name = f"{tiny_extractor}+{create_tiny_siglip(Path('siglip'))}"
    monkeypatch.setattr(presets, "BEST_EXTRACTOR", name)
    monkeypatch.setattr(presets, "PRESETS", dict.fromkeys(name.split("+"), presets.PRESETS["siglip2-base"]))
    result = run_command("fewshot", toy_directory, "--shots=1", "--preset=best", "--report=report.html")
    assert result.stderr.startswith("Device: ")
    assert "downloads 3.1 GB" in result.stderr
    assert "Names:" in result.stdout
    assert "Not adapted, because the pool has" in result.stdout
    assert (
        json.loads(
            run_command("fewshot", toy_directory, "--shots=1", "--preset=best", "--no-class-names", "--json").stdout
        )["name_weight"]
        is None
    )

    labeled, queries = (sorted(toy_directory.glob(f"*/0{index}.png")) for index in (0, 1))
    model = SelfJigClassifier(preset="best").fit(labeled, ["blue", "green", "red"], toy_directory)
    version = model.export("models")
    assert load(version).record["extractor"] == f"{tiny_extractor.name}+siglip"
    for probabilities in (load(version).predict_proba(queries), run_cpp_loader(version, queries)):
        np.testing.assert_allclose(probabilities, model.predict_proba(queries), atol=1e-3)
    with pytest.raises(SelfJigError, match="preset must be"):
        SelfJigClassifier(preset="fast").fit(labeled, [0, 1, 2])
