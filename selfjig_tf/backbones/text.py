"""SigLIP's text tower. It runs only while fitting, and is never exported."""

import json
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import tensorflow as tf

from .siglip import Checkpoint, read_tower_config
from .transformer import Transformer, fold_block, normalize_layer

_BATCH_SIZE = 16


def embed_texts(directory: Path, texts: Sequence[str]) -> Iterator[np.ndarray]:
    """One embedding [width] for each of `texts`, from the published model in `directory`."""
    config, checkpoint = read_tower_config(directory, "text"), Checkpoint(directory, "text_model.")
    block_count, head_count = config["num_hidden_layers"], config["num_attention_heads"]
    weights, folded = checkpoint.read_blocks(block_count), checkpoint.read_layer("head", "head")
    for block in range(block_count):
        folded |= fold_block(weights, block, head_count)
    gamma, beta = checkpoint.read_layer("norm", "final_layer_norm").values()
    positions = checkpoint.read_array("embeddings.position_embedding.weight")
    length, width = positions.shape
    transformer = Transformer(folded, head_count, length, approximate_gelu=True)
    for token_ids in batched(tokenize_texts(directory, texts, length), _BATCH_SIZE, strict=False):
        # The token table is most of the checkpoint, so only the rows in use are read.
        unique_ids, rows = np.unique(token_ids, return_inverse=True)
        table = np.concatenate(
            [
                checkpoint.read_array("embeddings.token_embedding.weight", slice(index, index + 1))
                for index in unique_ids.tolist()
            ]
        )
        tokens = tf.reshape(table[rows] + positions, [-1, width])
        for block in range(block_count):
            tokens = transformer.run_block(block, tokens, normalize_layer(tokens))
        yield from transformer.apply_dense(normalize_layer(tokens[length - 1 :: length]) * gamma + beta, "head").numpy()


def tokenize_texts(directory: Path, texts: Sequence[str], length: int) -> list[list[int]]:
    """Lowercased, then truncated or padded to `length` tokens, as in training."""
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json")).compile()
    pad_token = json.loads((directory / "tokenizer_config.json").read_bytes())["pad_token"]
    padding = Padding(pad_id=tokenizer.token_to_id(pad_token) or 0, pad_token=pad_token, length=length)
    return [
        tokenizer.encode(
            text.lower().encode(errors="replace").decode(), padding=padding, truncation=Truncation(length)
        ).ids
        for text in texts
    ]
