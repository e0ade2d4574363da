import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

WORKER = """
import sys, numpy as np
from selfjig_tf.training import train_base as base
from tests.factories import TRAINING

trainers, create = [], base.create_trainer
base.create_trainer = lambda *arguments: trainers.append(create(*arguments)) or trainers[0]
base.train_base(sys.argv[1], "out" + sys.argv[2], **{**TRAINING, "epochs": 1})
np.save("weights" + sys.argv[2], np.concatenate([weight.numpy().ravel() for weight in trainers[0].model.variables]))
"""
UNEQUAL_WORKER = """
import sys
from pathlib import Path
from selfjig_tf import SelfJigError
from selfjig_tf.training import distribution

distribution.list_gpus = lambda: ("GPU:0",) * int(sys.argv[1])
try:
    distribution.detect_distribution()
except SelfJigError as error:
    Path("error" + sys.argv[1]).write_text(str(error))
"""
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture(scope="module")
def two_replicas():
    script = Path(__file__).with_name("replica_checks.py")
    return json.loads(subprocess.check_output([sys.executable, script], env=os.environ | ENVIRONMENT))


def test_two_replicas_give_the_same_update_as_one(two_replicas):
    assert two_replicas["difference"] < 1e-3
    assert two_replicas["muon_difference"] < 1e-3


def test_two_replicas_adapt_as_one_does(two_replicas):
    assert two_replicas["adaptation_difference"] < 0.05


def test_each_replica_fetches_crops_jitters_and_makes_jigsaws_on_its_own_device(two_replicas):
    assert two_replicas["op_devices"] == {name: [0, 1] for name in ("gather", "crop", "BatchMatMulV2", "SelectV2")}


def test_float16_embedding_uses_each_device_and_agrees_with_float32(two_replicas):
    # The first full batch and the single image run without XLA.
    expected = [[0, "float16", False], [1, "float16", True], [0, "float16", True], [1, "float16", False]]
    assert two_replicas["embedding_devices"] == expected
    assert two_replicas["embedding_cosine"] > 0.999


def test_one_image_left_over_from_the_batches_does_no_harm(two_replicas):
    assert two_replicas["finite"]


def run_two_workers(program, *arguments):
    """Each worker gets its index as its last argument."""
    # Workers listen on every interface, so they get a network that has only loopback.
    isolated = ["unshare", "--map-root-user", "--net", "bash", "-ec"]
    if (
        not (shutil.which("unshare") and shutil.which("ip"))
        or subprocess.run([*isolated, "ip link set lo up"]).returncode
    ):
        pytest.skip("needs unshare and ip, for a network namespace")
    script = ["ip link set lo up"]
    for index in range(2):
        config = {
            "cluster": {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]},
            "task": {"type": "worker", "index": index},
        }
        command = [
            "env",
            f"TF_CONFIG={json.dumps(config)}",
            "timeout",
            "200",
            sys.executable,
            "-c",
            program,
            *map(str, arguments),
            str(index),
        ]
        script.append(f"{shlex.join(command)} & worker{index}=$!")
    subprocess.run(
        [*isolated, "\n".join([*script, "wait $worker0", "wait $worker1"])], check=True, env=os.environ | ENVIRONMENT
    )


def test_two_workers_agree_and_only_the_chief_writes(toy_directory):
    run_two_workers(WORKER, toy_directory)
    np.testing.assert_array_equal(np.load("weights0.npy"), np.load("weights1.npy"))
    assert Path("out0/extractor.json").exists()
    assert not Path("out1").exists()


def test_workers_with_unequal_gpu_counts_all_stop():
    run_two_workers(UNEQUAL_WORKER)
    assert Path("error0").read_text() == Path("error1").read_text()
    assert "same number of GPUs" in Path("error0").read_text()
