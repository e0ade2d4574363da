import shutil

import pytest

from selfjig_tf.config import ServerSettings
from selfjig_tf.serving.server import Server


@pytest.fixture
def models(exported_version, tmp_path):
    """A directory of this test's own, with version 1 in it."""
    return shutil.copytree(exported_version, tmp_path / "models/1").parent


@pytest.fixture(scope="module")
def server(exported_version):
    with Server(exported_version.parent, ServerSettings(port=0, rest_port=0)) as running:
        yield running


@pytest.fixture(scope="session")
def red_png(toy_directory):
    return (toy_directory / "red/05.png").read_bytes()
