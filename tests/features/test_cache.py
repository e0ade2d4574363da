import shutil
import subprocess
import sys

import numpy as np
import pytest

from selfjig_tf import SelfJigClassifier
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.features import runtimes
from selfjig_tf.features.cache import DiskCache, get_cache_path
from selfjig_tf.features.extractor import Extractor

WRITER = """
import itertools, numpy as np
from selfjig_tf.features.cache import DiskCache
cache = DiskCache()
for at in itertools.count():
    cache.update({b"%d" % key: np.full(500, key, np.float32) for key in range(at * 20, at * 20 + 20)})
    print(at, flush=True)
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFJIG_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def decode_calls(monkeypatch):
    """Grows by one for each image that goes to the network."""
    seen, load = [], runtimes.load_pixels_or_error
    monkeypatch.setattr(runtimes, "load_pixels_or_error", lambda *arguments: seen.append(1) or load(*arguments))
    return seen


def test_features_are_found_by_content_and_by_extractor(toy_directory, tiny_extractor, decode_calls):
    first = Extractor(load_backbone(tiny_extractor), cache=True).embed([toy_directory / "red/00.png"])
    renamed = Extractor(load_backbone(tiny_extractor), cache=True).embed(
        [shutil.copy(toy_directory / "red/00.png", "renamed.png")]
    )
    assert len(decode_calls) == 1
    np.testing.assert_array_equal(first.features, renamed.features)
    Extractor(load_backbone(tiny_extractor), cache=True).embed(
        [shutil.copy(toy_directory / "red/01.png", "renamed.png")]
    )
    Extractor(load_backbone(tiny_extractor, size=32), cache=True).embed(["renamed.png"])
    assert len(decode_calls) == 3


def test_a_refit_embeds_only_what_is_new(toy_directory, tiny_extractor, decode_calls):
    labeled = sorted(toy_directory.glob("*/00.png"))
    for _ in range(2):
        decode_calls.clear()
        SelfJigClassifier(tiny_extractor).fit(labeled, [0, 1, 2], toy_directory)
    assert not decode_calls


def test_the_least_recently_used_go_when_it_is_full(monkeypatch):
    monkeypatch.setenv("SELFJIG_CACHE_MB", "1")
    cache, value = DiskCache(), np.zeros(1000, np.float32)
    for index in range(100):
        cache.update({b"favourite": value, **{b"%d %d" % (index, key): value for key in range(10)}})
    assert get_cache_path().stat().st_size < 1.2 * 2**20
    assert [cache.get(key) is not None for key in (b"0 0", b"99 0", b"favourite")] == [False, True, True]


def test_two_writers_that_are_killed_leave_only_right_values():
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        for _ in range(2)
    ]
    for writer in writers:
        for _ in range(20):
            writer.stdout.readline()
        writer.kill()
        assert not writer.communicate()[1]
    cache = DiskCache()
    assert all((cache.get(b"%d" % key) == key).all() for key in range(400))


def test_a_damaged_cache_does_not_fail_the_run_and_can_be_cleared(toy_directory, tiny_extractor, caplog, run_command):
    get_cache_path().parent.mkdir()
    get_cache_path().write_text("corrupt" * 100)
    assert len(Extractor(load_backbone(tiny_extractor), cache=True).embed([toy_directory / "red/00.png"]).features) == 1
    assert "without the feature cache" in caplog.text
    run_command("cache", "--clear")
    assert not get_cache_path().exists()


def test_it_can_be_turned_off(toy_directory, tiny_extractor, monkeypatch, run_command):
    run_command("suggest", toy_directory, "--extractor", tiny_extractor, "--no-cache")
    monkeypatch.setenv("SELFJIG_CACHE_MB", "0")
    run_command("suggest", toy_directory, "--extractor", tiny_extractor)
    assert not get_cache_path().exists()


def test_predicting_uses_the_cache(toy_directory, tiny_extractor, decode_calls):
    model = SelfJigClassifier(tiny_extractor).fit(sorted(toy_directory.glob("*/00.png")), [0, 1, 2], toy_directory)
    decode_calls.clear()
    for predict in (model.predict, model.predict_proba, model.predict_unknown, model.transform):
        predict(toy_directory)
    assert not decode_calls


def test_an_unwritable_cache_directory_does_not_fail_a_run(tiny_extractor, monkeypatch, run_command, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SELFJIG_CACHE", str(tmp_path / "file/cache"))
    arguments = ["--shots=1", "--no-cache", "--jigsaws=0", "--extractor", tiny_extractor, "--pool-labels=pool.csv"]
    assert "Accuracy:" in run_command("fewshot", *arguments).stdout
