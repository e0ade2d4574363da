import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from selfjig_tf import Client, SelfJigClassifier, SelfJigError, load
from selfjig_tf.config import ServerSettings
from selfjig_tf.serving.saved_model import Session
from selfjig_tf.serving.server import Server
from tests.factories import encode_image, run_cpp_loader

ROOT = Path(__file__).parents[2]


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("extractor", ["resnet18", "dinov2-small"])
def test_every_way_to_predict_agrees_on_real_photos(unpack_real_data, load_published, run_command, extractor):
    load_published(extractor)
    classes = [
        sorted(directory.iterdir()) for directory in sorted(unpack_real_data("flowers").iterdir()) if directory.is_dir()
    ]
    pool, photos = ([path for images in classes for path in images[part]] for part in (np.s_[1:9], np.s_[9:11]))
    model = SelfJigClassifier(extractor, jigsaws=2).fit([images[0] for images in classes], list("abcde"), pool)
    version = model.export("models")
    results = {}
    with Server(version.parent, ServerSettings(port=0)) as server:
        for name, where in {"--model": version, "--server": server.address}.items():
            run_command("predict", *photos, name, where, "--output", "rows.jsonl")
            results[name] = [
                {**row, "probabilities": list(row["probabilities"].values())}
                for row in parse_json_lines(Path("rows.jsonl").read_text())
            ]
        results["official client"] = parse_json_lines(
            run_python(ROOT / "serving/grpc_client.py", server.address, *photos)
        )
        with Client(server.address) as client:
            assert client.classes_.tolist() == model.classes_.tolist()
    labels, probabilities, unknown = model.predict(photos), model.predict_proba(photos), model.predict_unknown(photos)
    for name, rows in results.items():
        assert [(row["label"], row["unknown"]) for row in rows] == list(zip(labels, unknown, strict=True)), name
        np.testing.assert_allclose([row["probabilities"] for row in rows], probabilities, atol=1e-3, err_msg=name)
    scores = model.predict_unknown_score(photos)
    np.testing.assert_allclose([row["unknown_score"] for row in results["--server"]], scores, atol=1e-3)
    np.testing.assert_allclose(load(version).predict_unknown_score(photos), scores, atol=1e-3)
    if sys.platform == "linux":
        from_cpp = run_cpp_loader(version, photos)
        np.testing.assert_allclose(from_cpp, probabilities, atol=1e-3)
        assert (model.classes_[from_cpp.argmax(axis=1)] == labels).all()


def test_the_three_signatures_keep_their_contract(exported_version, fitted_classifier, toy_directory):
    signatures = tf.saved_model.load(str(exported_version)).signatures
    paths = [toy_directory / "red/05.png", toy_directory / "blue/05.png"]
    files = tf.constant([path.read_bytes() for path in paths])
    by_file = signatures["serving_default"](images=files)
    assert {name: (value.dtype, tuple(value.shape)) for name, value in by_file.items()} == {
        "label": (tf.string, (2,)),
        "confidence": (tf.float32, (2,)),
        "unknown": (tf.bool, (2,)),
        "unknown_score": (tf.float32, (2,)),
        "classes": (tf.string, (2, 3)),
        "probabilities": (tf.float32, (2, 3)),
    }
    by_pixels = signatures["predict_pixels"](images=tf.constant(np.stack([Image.open(path) for path in paths])))
    np.testing.assert_allclose(by_pixels["probabilities"], by_file["probabilities"], atol=1e-5)
    np.testing.assert_allclose(by_file["probabilities"], fitted_classifier.predict_proba(paths), atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(signatures["embed"](images=files)["features"], axis=1), 1, atol=1e-5)


def test_the_export_turns_photos_upright(exported_version, toy_directory):
    photo, exif = Image.open(toy_directory / "red/05.png").resize((96, 64)), Image.Exif()
    exif[0x0112] = 6
    files = [
        encode_image(photo, "PNG"),
        *(encode_image(photo.rotate(90, expand=True), image_format, exif=exif) for image_format in ("PNG", "JPEG")),
    ]
    features = Session(exported_version).run_signature("embed", files, ["features"])["features"]
    assert (features @ features[0]).min() > 0.999


def test_a_version_records_how_it_was_made_but_not_where(exported_version, tiny_extractor):
    record = load(exported_version).record
    assert (record["method"], record["seed"], record["images"]) == (
        "selfjig-graph",
        0,
        {"labelled": 3, "pool": 69, "made": 0},
    )
    assert str(tiny_extractor.parent) not in json.dumps(record)


def test_a_damaged_model_is_refused_in_one_line(models):
    next(models.glob("1/variables/*.data*")).write_bytes(b"short")
    with pytest.raises(SelfJigError, match=r"^Cannot load the model in [^\n]*$"):
        load(models)
