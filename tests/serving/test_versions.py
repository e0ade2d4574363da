import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from selfjig_tf import SelfJigError
from selfjig_tf.serving.versions import list_versions, publish_version

EXPORTER = """
import sys
from pathlib import Path
from selfjig_tf.serving.versions import publish_version

def write(directory):
    directory.mkdir()
    for name in "abcde":
        (directory / name).write_bytes(bytes(100_000))

while True:
    print(publish_version(Path(sys.argv[1]), write), flush=True)
"""


def create_writer(text):
    return lambda directory: (directory.mkdir(), (directory / "file").write_text(text))


def test_versions_count_on_from_the_highest(tmp_path):
    (tmp_path / "007").mkdir()
    (tmp_path / "notes").mkdir()
    assert publish_version(tmp_path, create_writer("x")).name == "8"


def test_exports_at_once_each_get_a_version_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(lambda index: publish_version(tmp_path, create_writer(str(index))), range(100)))
    assert [(version / "file").read_text() for version in versions] == list(map(str, range(100)))


def test_a_kill_at_any_moment_leaves_only_whole_versions(tmp_path):
    for delay in range(10):
        with subprocess.Popen([sys.executable, "-c", EXPORTER, tmp_path], stdout=subprocess.PIPE) as exporter:
            exporter.stdout.readline()
            time.sleep(delay / 2000)
            exporter.kill()
    sizes = [[path.stat().st_size for path in version.iterdir()] for version in list_versions(tmp_path).values()]
    assert len(sizes) >= 10
    assert all(each == [100_000] * 5 for each in sizes)


def test_a_disk_that_takes_no_more_leaves_no_version_behind(fitted_classifier, models):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(SelfJigError, match="Earlier versions are untouched"):
            fitted_classifier.export(models)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in models.iterdir()] == ["1"]
