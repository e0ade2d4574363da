import gc
import json
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import settings

from selfjig_cli.main import selfjig
from selfjig_tf.errors import SelfJigError
from tests.factories import write_classes

SHARED = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# The test networks take far longer to trace and compile than to run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
gc.set_threshold(100_000)


@pytest.fixture(scope="module", autouse=True)
def _freeze_surviving_objects():
    """So that each collection does not scan the graphs of all earlier modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["SELFJIG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def unpack_real_data(tmp_path_factory):
    """Gives the directory of a real image set."""
    target = tmp_path_factory.mktemp("real")

    def unpack(name):
        if not (SHARED / "unpack").exists():
            pytest.skip("needs the real image sets in ../shared/data")
        if not (target / name).exists():
            subprocess.run(["bash", SHARED / "unpack", target, name], check=True)
        return target / name

    return unpack


@pytest.fixture(scope="session")
def load_published():
    """Gives a published network."""
    from selfjig_tf.backbones.registry import load_backbone

    def find(name, size=None):
        try:
            return load_backbone(name, size)
        except SelfJigError as error:
            if "Cannot download" not in str(error) or os.environ.get("CI"):
                raise
            pytest.skip(f"needs the weights of {name}, which cannot be downloaded here")

    return find


@pytest.fixture(scope="session")
def toy_directory(tmp_path_factory):
    """Three classes of 24 images."""
    return write_classes(tmp_path_factory.mktemp("toys"), ["blue", "green", "red"], 24)


@pytest.fixture(scope="session")
def tiny_extractor(tmp_path_factory):
    """The directory of a small extractor with random weights."""
    from selfjig_tf.training.distribution import use_default_device
    from selfjig_tf.training.train_base import create_trainer
    from tests.factories import RECIPE

    directory = tmp_path_factory.mktemp("tiny")
    create_trainer(RECIPE, 2, use_default_device(), seed=0).model.backbone.to_backbone().save(directory)
    return directory


def train_once(name, toy_directory, tmp_path_factory, **settings):
    """One run for all pytest-xdist workers."""
    from selfjig_tf.training.train_base import BaseResult, train_base
    from tests.factories import TRAINING

    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    result_path = directory.with_suffix(".json")
    with FileLock(directory.with_suffix(".lock")):
        if not result_path.exists():
            result = train_base(toy_directory, directory, **TRAINING | settings)
            result_path.write_text(json.dumps(asdict(result), default=str))
    fields = json.loads(result_path.read_text())
    return BaseResult(**fields | {name: Path(fields[name]) for name in ("extractor", "plain")})


@pytest.fixture(scope="session")
def base_result(toy_directory, tmp_path_factory):
    """The result of both stages on the toy classes."""
    return train_once("base", toy_directory, tmp_path_factory)


@pytest.fixture(scope="session")
def cpu_recipe_result(toy_directory, tmp_path_factory):
    settings = {"recipe": "cpu", "epochs": 4, "rate": 0.01, "low_resolution_fraction": 0.7}
    return train_once("cpu", toy_directory, tmp_path_factory, **settings)


@pytest.fixture(scope="session")
def fitted_classifier(toy_directory, tiny_extractor):
    from selfjig_tf import SelfJigClassifier

    labeled = sorted(toy_directory.glob("*/00.png"))
    return SelfJigClassifier(tiny_extractor).fit(
        labeled, [path.parent.name for path in labeled], unlabeled=toy_directory
    )


@pytest.fixture(scope="session")
def exported_version(fitted_classifier, tmp_path_factory):
    """Version 1 of `fitted`."""
    return fitted_classifier.export(tmp_path_factory.mktemp("models"))


@pytest.fixture
def run_command():
    """Runs a command in this process, and checks its exit status."""

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(selfjig, list(map(str, arguments)))
        if result.exit_code != status and result.exception:
            raise AssertionError(result.output) from result.exception
        assert result.exit_code == status, result.output
        return result

    return invoke
