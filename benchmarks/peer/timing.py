"""What a PyTorch user would write. Prints images a second.

usage: timing.py train BATCHES | jigsaw
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import models, transforms

STATISTICS = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Photos(torch.utils.data.Dataset):
    def __init__(self, directory: str) -> None:
        self.paths = sorted(Path(directory).glob("*.jpg"))
        self.prepare = transforms.Compose(
            [transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize(*STATISTICS)]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.prepare(Image.open(self.paths[index]).convert("RGB"))


def load_network(name: str) -> nn.Module:
    if name != "resnet18":
        from transformers import AutoModel

        return AutoModel.from_pretrained("facebook/dinov2-small").eval()
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")))
    model.fc = nn.Identity()
    return model.eval()


def measure_training(batches: str, size: str = "84", batch_size: str = "128") -> float:
    """ResNet-10 at 84 px on batches that are ready in memory, so the peer pays for no augmentation."""
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=64)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    images, labels, ends = torch.randn(int(batch_size), 3, int(size), int(size)), torch.arange(int(batch_size)) % 64, []
    for _ in range(int(batches) + 2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return int(batch_size) / float(np.median(np.diff(ends[1:])))


def measure_jigsaw() -> float:
    """The faster of a NumPy and a PyTorch slicing loop, on 128 images of 84 px."""
    rng, durations = np.random.default_rng(0), []
    arrays = rng.integers(256, size=(2, 128, 84, 84, 3), dtype=np.uint8)
    for (probes, galleries), copy in [(arrays, np.copy), (torch.from_numpy(arrays), torch.clone)]:
        start_time = time.perf_counter()
        for _ in range(50):
            mixed = copy(probes)
            for index in range(128):
                for block in rng.permutation(9)[: rng.integers(1, 5)]:
                    top, left = block // 3 * 28, block % 3 * 28
                    mixed[index, top : top + 28, left : left + 28] = galleries[index, top : top + 28, left : left + 28]
        durations.append(time.perf_counter() - start_time)
    return 50 * 128 / min(durations)


if __name__ == "__main__":
    print({"train": measure_training, "jigsaw": measure_jigsaw}[sys.argv[1]](*sys.argv[2:]))
