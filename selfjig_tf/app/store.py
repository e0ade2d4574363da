"""The images of the app and their labels, which are in the CSV file before any edit is acknowledged."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..data.label_table import Annotation, compute_file_digest, read_annotations, resolve_identity, write_annotations
from ..data.paths import normalize_spelling
from ..errors import SelfJigError

_MAX_LABEL_LENGTH = 200


class ConflictError(SelfJigError):
    """An edit was made on a label that has changed since the page showed it."""


@dataclass(frozen=True)
class Edit:
    index: int
    before: Annotation
    after: Annotation


class LabelStore:
    """An image is known by its index in `paths`, which only grows. `annotations` is replaced and never mutated.

    `revision` counts the changes. `changed` is notified of each. `class_order` keeps a class's position, and so
    its digit key, while the app runs.
    """

    def __init__(self, table: Path, pool_paths: Sequence[str], imported: Mapping[str, Annotation]) -> None:
        self.table, self.paths = table, list(dict.fromkeys(map(resolve_identity, pool_paths)))
        self.pool_count, self.revision, self.changed = len(self.paths), 0, threading.Condition()
        self.class_order: list[str] = []
        self.annotations: Mapping[int, Annotation] = {}
        self._indices, self._digest = {path: index for index, path in enumerate(self.paths)}, b""
        self.reload_table()
        labels = {self._register_path(resolve_identity(path)): value for path, value in imported.items()}
        if labels.keys() - self.annotations.keys():
            self._save_annotations(labels | dict(self.annotations))

    def get_annotation(self, index: int) -> Annotation:
        return self.annotations.get(index, Annotation())

    def reload_table(self) -> None:
        """Takes over an outside edit. While the file is unreadable this raises, and so nothing overwrites it."""
        with self.changed:
            if (digest := compute_file_digest(self.table)) == self._digest:
                return
            if not digest:  # an editor is replacing it, or it was deleted; the next edit writes every label again
                self._digest = digest
                return
            annotations = {self._register_path(path): value for path, value in read_annotations(self.table).items()}
            self._publish_annotations(annotations, digest)

    def apply_edits(self, edits: Sequence[Edit]) -> list[Edit]:
        """All or none of them. Returns them as stored, with the spelling of an existing class."""
        with self.changed:
            self.reload_table()
            if conflict_count := sum(self.get_annotation(edit.index) != edit.before for edit in edits):
                raise ConflictError(
                    f"{conflict_count} of these labels were changed elsewhere. Nothing was saved; look at them again."
                )
            edited = {edit.index for edit in edits}
            spellings = {
                normalize_spelling(value.label): value.label
                for index, value in self.annotations.items()
                if index not in edited
            }
            edits = [replace(edit, after=_normalize_annotation(edit.after, spellings)) for edit in edits]
            self._save_annotations({**self.annotations, **{edit.index: edit.after for edit in edits}})
            return edits

    def rename_class(self, old_name: str, new_name: str) -> list[Edit]:
        """Merges the two classes if `new_name` exists."""
        with self.changed:
            self.reload_table()
            members = [(index, value) for index, value in self.annotations.items() if value.label == old_name]
            if not old_name or not members or not new_name.strip():
                raise SelfJigError(
                    f"Renaming needs an existing class and a new name. Received: {old_name!r} and {new_name!r}"
                )
            known_names = self.class_order
            edits = self.apply_edits([Edit(index, value, replace(value, label=new_name)) for index, value in members])
            if edits[0].after.label not in known_names:
                self.class_order = [edits[0].after.label if name == old_name else name for name in known_names]
            return edits

    def _register_path(self, path: str) -> int:
        if path not in self._indices:
            self._indices[path] = len(self.paths)
            self.paths.append(path)
        return self._indices[path]

    def _save_annotations(self, annotations: Mapping[int, Annotation]) -> None:
        try:
            digest = write_annotations(self.table, {self.paths[index]: value for index, value in annotations.items()})
        except UnicodeEncodeError as error:
            raise SelfJigError("A file name or label is not valid Unicode, so the CSV file cannot hold it.") from error
        self._publish_annotations(annotations, digest)

    def _publish_annotations(self, annotations: Mapping[int, Annotation], digest: bytes) -> None:
        with self.changed:
            self.annotations, self._digest = annotations, digest
            self.class_order = list(
                dict.fromkeys([*self.class_order, *(value.label for value in annotations.values() if value.label)])
            )
            self.revision += 1
            self.changed.notify_all()


def _normalize_annotation(annotation: Annotation, spellings: Mapping[str, str]) -> Annotation:
    label = "" if annotation.is_junk else " ".join(annotation.label.split())
    if len(label) > _MAX_LABEL_LENGTH or any(ord(character) < 32 for character in label):
        raise SelfJigError(f"A class name must have at most {_MAX_LABEL_LENGTH} characters, and no control character.")
    return Annotation(
        spellings.get(normalize_spelling(label), label), annotation.is_check and bool(label), annotation.is_junk
    )
