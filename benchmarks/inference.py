"""Inference through each interface, as ratios with both sides measured in this run. Run it while nothing else does."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from selfjig_tf import Client, export_tflite, load
from selfjig_tf.arrays import group_indices_by_class
from selfjig_tf.data.datasets import read_data
from selfjig_tf.images.loading import stream_pixels

from .harness import (
    COMMAND,
    DATA_DIRECTORY,
    build_peer_command,
    load_extractor,
    measure_seconds,
    print_header,
    print_ratio,
    print_row,
    run_sections,
)
from .timing import (
    SCRATCH_DIRECTORY,
    RestClient,
    create_photos,
    export_model,
    export_plain_keras,
    measure_command,
    run_server,
    write_table,
)

IMAGE_COUNTS = {"resnet18": 144, "dinov2-small": 48}  # enough for a run of a few seconds
SINGLE_IMAGE_COUNT = 16


@cache
def measure_peers(name: str, directory: Path) -> dict[str, tuple[float, str]]:
    """For "single" and "bulk", the rate and the name of the faster peer."""
    rates = json.loads(subprocess.check_output(build_peer_command("inference.py", name, directory)).splitlines()[-1])
    return {kind: max((rates[peer][kind], peer) for peer in rates) for kind in ("single", "bulk")}


def compare_with_peer(title: str, function: object, paths: list[Path], peer: tuple[float, str]) -> None:
    function(paths[:8])
    print_ratio(title, len(paths) / measure_seconds(function, paths), peer[0], "images/s", peer[1])


def report_embedding() -> None:
    for name, count in IMAGE_COUNTS.items():
        paths, model, extractor = create_photos(count), load(export_model(name)), load_extractor(name)
        peers = measure_peers(name, paths[0].parent)
        compare_with_peer(
            f"embed in bulk, {name}",
            lambda each, embed=extractor.embed: embed(each, persist=False),
            paths,
            peers["bulk"],
        )
        compare_with_peer(f"predict in bulk, {name}", model.predict, paths, peers["bulk"])
        compare_with_peer(
            f"predict one image, {name}",
            lambda each, predict=model.predict: [predict([path]) for path in each],
            paths[:SINGLE_IMAGE_COUNT],
            peers["single"],
        )
    # Adapting changes the weights and not the arithmetic, so the frozen network at 112 px stands in for it.
    model = load(export_model("dinov2-small", 112))
    compare_with_peer(
        "predict in bulk at 112 px, as after adapting; the peer at 224 px", model.predict, paths * 3, peers["bulk"]
    )


def report_profile() -> None:
    """The forward pass alone against the whole of embedding, in bulk."""
    for name, count in IMAGE_COUNTS.items():
        paths, extractor = create_photos(count), load_extractor(name)
        pixels = list(stream_pixels(paths, extractor.backbone.decode_spec))
        extractor.embed(pixels[:8], persist=False)
        seconds = (measure_seconds(extractor.embed, images, None, False) for images in (pixels, paths))
        print_ratio(f"embed decoded pixels, {name}", *(1000 * each / count for each in seconds), "ms", "files")


def report_large_photos() -> None:
    paths = create_photos(32, is_large=True)
    peer = measure_peers("resnet18", paths[0].parent)["bulk"]
    compare_with_peer("predict 12-megapixel JPEGs, resnet18", load(export_model("resnet18")).predict, paths, peer)


def measure_request_rate(protocol: str, address: str, files: list[bytes], client_count: int) -> float:
    def send_singly(shard: list[bytes]) -> None:
        with Client(address, batch_images=1, in_flight=1) if protocol == "gRPC" else RestClient(address) as client:
            list(client.stream(shard))

    with ThreadPoolExecutor(client_count) as executor:
        list(executor.map(send_singly, [files[:2]] * min(client_count, 3)))
        shards = [files[index::client_count] for index in range(client_count)]
        return len(files) / measure_seconds(lambda: list(executor.map(send_singly, shards)))


def report_serving() -> None:
    for name, count in IMAGE_COUNTS.items():
        files = [path.read_bytes() for path in create_photos(count)][: count * 2 // 3]
        with run_server(export_model(name)) as (ours, _), run_server(export_plain_keras(name)) as (plain, _):
            for protocol in ours:
                for client_count in (1, 16):
                    rates = (
                        measure_request_rate(protocol, each[protocol], files, client_count) for each in (ours, plain)
                    )
                    print_ratio(
                        f"serve {name}, {protocol}, {client_count} at once", *rates, "images/s", "plain Keras export"
                    )


def report_commands() -> None:
    import_seconds = min(measure_command(sys.executable, "-c", "import tensorflow")[0] for _ in range(2))
    flowers, model, photo = read_data(DATA_DIRECTORY / "flowers"), export_model("dinov2-small"), create_photos(1)[0]
    data = flowers.select(np.concatenate([group[:31] for group in group_indices_by_class(flowers.targets)]))
    table = write_table("small.csv", data.paths, [label * (index % 31 == 0) for index, label in enumerate(data.labels)])
    with run_server(model) as (addresses, _):
        commands = {
            "--help": ["--help"],
            "predict --server": ["predict", photo, "--server", addresses["gRPC"]],
            "predict --model FILE.tflite": [
                "predict",
                photo,
                "--model",
                export_tflite(model, SCRATCH_DIRECTORY / "model.tflite"),
            ],
            "predict --model DIR": ["predict", photo, "--model", model],
            "fewshot`, a refit on 5 + 150 cached images, `dinov2-small": [
                "fewshot",
                table,
                "--out",
                SCRATCH_DIRECTORY / "small",
            ],
        }
        for title, arguments in commands.items():
            seconds = min(measure_command(*COMMAND, *arguments)[0] for _ in range(3))
            print_ratio(f"`selfjig {title}`", seconds, import_seconds, "s", "`import tensorflow`")


def report_tflite() -> None:
    """How often the .tflite file gives the SavedModel's label, on photos of the model's classes."""
    data, directory = read_data(DATA_DIRECTORY / "trash"), export_model("dinov2-small")
    paths, labels = data.paths[::2], np.array(data.labels[::2])
    expected = load(directory).predict(paths)
    for is_int8 in (False, True):
        path = export_tflite(directory, SCRATCH_DIRECTORY / "model.tflite", is_int8)
        predicted, title = (
            load(path).predict(paths),
            f".tflite, {'int8' if is_int8 else 'float32'}, {path.stat().st_size / 1e6:.0f} MB",
        )
        accuracies = f"accuracy {np.mean(predicted == labels):.1%} against {np.mean(expected == labels):.1%}"
        print_row(title, f"the same label on {np.mean(predicted == expected):.1%} of {len(paths)}", accuracies, "")


if __name__ == "__main__":
    print_header("work", "measured", "against", "ratio")
    run_sections(
        [report_embedding, report_profile, report_large_photos, report_serving, report_commands, report_tflite]
    )
