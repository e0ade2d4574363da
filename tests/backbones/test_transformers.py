import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf import SelfJigError
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.backbones.text import embed_texts, tokenize_texts
from selfjig_tf.features.extractor import Extractor
from tests.factories import REFERENCE_DIRECTORY, create_tiny_siglip

PIXELS = list(np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8))


def read_expected(name):
    """transformers' outputs, from benchmarks/peer/reference.py."""
    return json.loads((REFERENCE_DIRECTORY / name / "expected.json").read_text())


@pytest.mark.parametrize("name", ["siglip", "dinov2-registers"])
def test_every_feature_block_equals_that_of_transformers(name):
    backbone = load_backbone(REFERENCE_DIRECTORY / name, 32)
    np.testing.assert_allclose(Extractor(backbone).embed(PIXELS).features, read_expected(name)["features"], atol=2e-4)
    maps = backbone.compute_attribution_maps(backbone.folded_weights, np.stack(PIXELS))
    assert [tuple(each.shape) for each in maps] == [(2, 4, 4, 16)] * 3


def test_the_text_tower_equals_that_of_transformers_and_is_found_after_saving():
    backbone, texts = (
        load_backbone(create_tiny_siglip(Path("siglip"))),
        ["Red GREEN", "blue red red green blue red red"],
    )
    assert tokenize_texts(backbone.text_directory, texts, 6) == [[2, 3, 1, 0, 0, 0], [4, 2, 2, 3, 4, 1]]
    np.testing.assert_allclose(
        list(embed_texts(backbone.text_directory, texts)), read_expected("siglip")["texts"], atol=2e-4
    )
    backbone.save(Path("saved"))
    assert load_backbone("saved").text_directory == backbone.text_directory
    shutil.rmtree("siglip")
    assert load_backbone("saved").text_directory is None


def test_joined_features_are_the_members_own_and_survive_saving(tiny_extractor):
    members = [load_backbone(REFERENCE_DIRECTORY / "siglip"), load_backbone(tiny_extractor)]
    joined = load_backbone(f"{REFERENCE_DIRECTORY / 'siglip'}+{tiny_extractor}")
    assert (joined.size, joined.feature_dims) == (32, tuple(member.feature_dims for member in members))
    features = Extractor(joined).embed([*PIXELS, b"broken"])
    assert len(features.skipped) == 1
    # The second member's input is resampled from 32 to 24 px without rounding.
    np.testing.assert_allclose(
        features.features, np.hstack([Extractor(member).embed(PIXELS).features for member in members]), atol=0.02
    )
    np.testing.assert_allclose(
        joined.compute_features(joined.folded_weights, np.stack(PIXELS)), features.features, atol=1e-4
    )
    joined.save(Path("saved"))
    assert (
        load_backbone("saved").fingerprint
        == joined.fingerprint
        != replace(joined, members=joined.members[::-1]).fingerprint
    )


def test_a_plus_in_an_existing_path_is_not_a_join(tiny_extractor):
    assert len(load_backbone(shutil.copytree(tiny_extractor, "c++ v1+2")).list_members()) == 1
    with pytest.raises(SelfJigError, match="Received: missing"):
        load_backbone(f"{tiny_extractor}+missing")
