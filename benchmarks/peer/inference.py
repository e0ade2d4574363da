"""Embedding with PyTorch and with OpenVINO, each in its fastest configuration. Prints images a second, as JSON.

usage: inference.py NETWORK DIRECTORY
"""

import copy
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import openvino
import torch
from timing import Photos, load_network

SINGLE_IMAGE_COUNT = 16
Forward = Callable[[torch.Tensor], object]


def measure_rate(function: Callable[[], object], image_count: int) -> float:
    start_time = time.perf_counter()
    function()
    return image_count / (time.perf_counter() - start_time)


def measure_single_rate(forward: Forward) -> float:
    forward(photos[0][None])
    return measure_rate(
        lambda: [forward(photos[index][None]) for index in range(SINGLE_IMAGE_COUNT)], SINGLE_IMAGE_COUNT
    )


def measure_loader_rate(forward: Forward, worker_count: int) -> float:
    # Unless they are forked, the workers import PyTorch anew, and those seconds would count against the peer.
    context = "fork" if worker_count else None
    loader = torch.utils.data.DataLoader(photos, 8, num_workers=worker_count, multiprocessing_context=context)
    return measure_rate(lambda: [forward(batch) for batch in loader], len(photos))


@torch.inference_mode()
def measure_pytorch() -> dict[str, float]:
    model = copy.deepcopy(network).to(memory_format=torch.channels_last)

    def forward(batch: torch.Tensor) -> object:
        return model(batch.contiguous(memory_format=torch.channels_last))

    return {
        "single": measure_single_rate(forward),
        "bulk": max(measure_loader_rate(forward, count) for count in (0, 1)),
    }


def measure_openvino() -> dict[str, float]:
    """For bulk work, one stream for each core, each fed by a thread that also decodes."""
    model = openvino.convert_model(torch.export.export(network, (photos[0][None],)))
    latency, throughput = (
        openvino.compile_model(model, "CPU", {"PERFORMANCE_HINT": hint}) for hint in ("LATENCY", "THROUGHPUT")
    )
    stream_count = throughput.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    requests = [throughput.create_infer_request() for _ in range(stream_count)]

    def run_stream(stream: int, stop: int = len(photos)) -> None:
        for index in range(stream, stop, stream_count):
            requests[stream].infer([photos[index][None].numpy()])

    single_rate = measure_single_rate(lambda batch: latency([batch.numpy()]))
    with ThreadPoolExecutor(stream_count) as executor:
        list(executor.map(run_stream, range(stream_count), [stream_count] * stream_count))
        bulk_rate = measure_rate(lambda: list(executor.map(run_stream, range(stream_count))), len(photos))
    return {"single": single_rate, "bulk": max(bulk_rate, single_rate)}


network, photos = load_network(sys.argv[1]), Photos(sys.argv[2])
rates = {"PyTorch": measure_pytorch()}
torch.set_num_threads(1)  # its idle threads would compete with OpenVINO's
print(json.dumps(rates | {"OpenVINO": measure_openvino()}))
