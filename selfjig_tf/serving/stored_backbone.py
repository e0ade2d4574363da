"""The extractor inside an exported version, rebuilt from its variables so that it can run in 16 bits on every GPU."""

import re
from pathlib import Path

import tensorflow as tf

from ..backbones.base import Backbone
from ..backbones.registry import create_folded_backbone
from ..litert import FORWARD_VERSION
from ..storage import read_record, write_record
from .versions import FORMAT, VARIABLES_PATH

_RECORD_PATH = Path("assets.extra", "extractor.json")
_WEIGHT_KEY = re.compile(r"weights/([^/]+)/\.ATTRIBUTES/VARIABLE_VALUE")  # of `create_weight_module`


def write_backbone_record(backbone: Backbone, directory: Path) -> None:
    members = [member.to_record() for member in backbone.list_members()]
    write_record(directory / _RECORD_PATH, FORMAT, {"forward_version": FORWARD_VERSION, "members": members})


def read_stored_backbone(directory: Path) -> Backbone | None:
    """None unless the version was exported with this release's forward pass. Its own graph always runs."""
    record = read_record(directory / _RECORD_PATH, FORMAT) if (directory / _RECORD_PATH).exists() else {}
    if record.get("forward_version") != FORWARD_VERSION:
        return None
    reader = tf.train.load_checkpoint(str(directory / VARIABLES_PATH))
    matches = filter(None, map(_WEIGHT_KEY.fullmatch, reader.get_variable_to_shape_map()))
    # A checkpoint key escapes the slashes in a name.
    weights = {match[1].replace(".S", "/"): reader.get_tensor(match[0]) for match in matches}
    return create_folded_backbone(record["members"], weights)
