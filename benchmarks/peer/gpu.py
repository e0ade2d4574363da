"""PyTorch on the GPU if there is one: 16 bits, channels-last, and a loader with all cores. Prints images a second.

usage: gpu.py train|adapt|embed usual|tuned|none DIRECTORY BATCH_SIZE WARMUP_STEPS STEPS

The usual loader decodes with Pillow and sends floats. The tuned one stays in torchvision's uint8 kernels, and the GPU
normalizes. With none, one batch stays on the GPU.
"""

import itertools
import os
import sys
import time

import torch
from PIL import Image
from timing import STATISTICS, Photos, load_network
from torch.nn import functional
from torchvision import io, models
from torchvision.transforms import v2

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
(work, loader, directory), (batch_size, warmup_steps, step_count) = sys.argv[1:4], map(int, sys.argv[4:])
torch.backends.cudnn.benchmark = True
normalize = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATISTICS)])

if work == "train":
    model, transform = (
        models.resnet18(num_classes=64),
        v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
else:
    model, transform = load_network("dinov2-small"), v2.Resize((224, 224))
if work == "adapt":
    transform = v2.RandomResizedCrop(112, (0.3, 1))
    model.requires_grad_(False).encoder.layer[6:].requires_grad_(True)
    optimizer = torch.optim.AdamW(model.encoder.layer[6:].parameters(), 5e-5, fused=True)
model.to(DEVICE, memory_format=torch.channels_last)


class Views(Photos):
    def __getitem__(self, index: int) -> torch.Tensor:
        path = self.paths[index % len(self.paths)]
        image = Image.open(path).convert("RGB") if loader == "usual" else io.decode_image(str(path), "RGB")
        views = [transform(image) for _ in range(2 if work == "adapt" else 1)]
        return torch.stack(
            [normalize(v2.functional.pil_to_tensor(view)) if loader == "usual" else view for view in views]
        )


options = {"num_workers": os.cpu_count(), "multiprocessing_context": "fork", "pin_memory": DEVICE == "cuda"}
indices = range(batch_size * (1 if loader == "none" else warmup_steps + step_count))
batches = torch.utils.data.DataLoader(Views(directory), batch_size, sampler=indices, **options)
if loader == "none":
    batches = itertools.repeat(normalize(next(iter(batches)).to(DEVICE)), warmup_steps + step_count)
end_time = 0.0
for step, batch in enumerate(batches):
    images = batch.to(DEVICE, non_blocking=True).flatten(0, 1)
    images = (normalize(images) if loader == "tuned" else images).contiguous(memory_format=torch.channels_last)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"), torch.set_grad_enabled(work != "embed"):
        outputs = model(images) if work == "train" else model(images).pooler_output
    if work != "embed":
        targets = torch.arange(len(images), device=DEVICE)
        if work == "adapt":
            vectors = functional.normalize(outputs.float())
            outputs, targets = vectors @ vectors.T / 0.2 - 1e4 * torch.eye(len(images), device=DEVICE), targets ^ 1
        optimizer.zero_grad()
        functional.cross_entropy(outputs, targets % outputs.shape[1]).backward()
        optimizer.step()
    if step in (warmup_steps - 1, warmup_steps + step_count - 1):
        outputs.sum().item()  # waits for the GPU
        start_time, end_time = end_time, time.perf_counter()
print(batch_size * step_count / (end_time - start_time))
