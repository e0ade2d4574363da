"""Lists of class names, which pick the base or the novel classes out of a larger set."""

import json
import re
from pathlib import Path

from ..errors import SelfJigError
from .tables import read_text


def read_class_list(spec: str) -> list[str]:
    """The names in a text file with one on each line, or under one key of a JSON split, given as `FILE.json:KEY`.

    A split lists names, or indices in its `label_names`, as Hariharan and Girshick's does.
    """
    split = re.fullmatch(r"(.*\.json)(?::(.*))?", spec, re.IGNORECASE)
    path = Path(split[1] if split else spec)
    if not path.is_file():
        raise SelfJigError(f"There is no class list {path}.")
    names = _read_split_list(path, split[2]) if split else [line.strip() for line in read_text(path).splitlines()]
    if not any(names):
        raise SelfJigError(f"The class list {spec} is empty.")
    return list(filter(None, names))


def _read_split_list(path: Path, key: str | None) -> list[str]:
    text = read_text(path)
    try:
        split = json.loads(text)
        names = split.pop("label_names", None)
        if key in split:
            return [names[int(entry)] if names else str(entry) for entry in split[key]]
    except (ValueError, AttributeError, LookupError, TypeError, OverflowError) as error:
        raise SelfJigError(
            f"{path} must be JSON that maps each key to class names, or to indices in 'label_names': {error}"
        ) from error
    raise SelfJigError(f"Name one list of the split, as {path}:KEY. Its keys are: {', '.join(sorted(split))}")
