"""`--descriptions`: a table of what each class looks like, for classes whose names say little."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import SelfJigError
from .tables import read_columns

# A table with the columns `label` and `description`, or the same as a mapping.
Descriptions = str | os.PathLike[str] | Mapping[object, str] | None


def read_descriptions(descriptions: Descriptions) -> dict[str, str]:
    """The description of each label that has one."""
    if descriptions is None or isinstance(descriptions, Mapping):
        return {str(label): text for label, text in (descriptions or {}).items()}
    result: dict[str, str] = {}
    for line, (label, text) in read_columns(Path(descriptions), "label", "description"):
        if text and not label:
            raise SelfJigError(f"{descriptions}, line {line}: the description has no label.")
        if text and result.setdefault(label, " ".join(text.split())) != " ".join(text.split()):
            raise SelfJigError(f"{descriptions}, line {line}: {label!r} already has another description.")
    if not result:
        raise SelfJigError(f"{descriptions} has no row with a label and a description.")
    return result


def select_descriptions(
    descriptions: Mapping[str, str], classes: Sequence[object], is_strict: bool = True
) -> dict[str, str]:
    """`descriptions` by the names of `classes`, matched in any letter case. With `is_strict`, each must match."""
    names = list(map(str, classes))
    by_folded_name = {name.casefold(): name for name in names}
    selected = {}
    for label, text in descriptions.items():
        if (name := label if label in names else by_folded_name.get(label.casefold())) is not None:
            selected[name] = text
        elif is_strict:
            raise SelfJigError(
                f"The description of {label!r} matches no class. The classes are {', '.join(names[:30])}."
            )
    return selected
