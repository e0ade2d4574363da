"""Writes tiny random SigLIP and DINOv2-with-registers checkpoints, and transformers' outputs, for the tests.

usage: reference.py tests/backbones/reference
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
TOKEN_IDS = [[2, 3, 1, 0, 0, 0], [4, 2, 2, 3, 4, 1]]


@torch.no_grad()
def write_reference(directory: Path, model: transformers.PreTrainedModel, size: int) -> None:
    """The input is a seeded random image, scaled from -1 to 1."""
    for parameter in model.eval().parameters():  # fresh norms and biases would hide mistakes in folding them
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    pixels = np.random.default_rng(0).integers(256, size=(2, size, size, 3), dtype=np.uint8)
    images, is_siglip = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1, hasattr(model, "text_model")
    outputs = (model.vision_model if is_siglip else model)(images, output_hidden_states=True)
    patch_count = (size // 8) ** 2
    tokens = [torch.nn.functional.layer_norm(outputs.hidden_states[block], [16], eps=1e-6) for block in (1, 2)]
    expected = {
        "features": torch.hstack([*(each[:, -patch_count:].mean(1) for each in tokens), outputs.pooler_output]).tolist()
    }
    if is_siglip:
        expected["texts"] = model.text_model(torch.tensor(TOKEN_IDS)).pooler_output.tolist()
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")
    (directory / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}) + "\n"
    )


torch.manual_seed(0)
text_config = TOWER | {"vocab_size": 5, "max_position_embeddings": 6, "bos_token_id": None, "eos_token_id": 1}
siglip = transformers.SiglipConfig(text_config=text_config, vision_config=TOWER | {"image_size": 32, "patch_size": 8})
write_reference(Path(sys.argv[1], "siglip"), transformers.SiglipModel(siglip), 32)
# Run at another size than its own, so that the positions are resampled.
dinov2 = transformers.Dinov2WithRegistersConfig(**TOWER, image_size=56, patch_size=8)
write_reference(Path(sys.argv[1], "dinov2-registers"), transformers.Dinov2WithRegistersModel(dinov2), 32)
