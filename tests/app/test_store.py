import json
import shutil
from pathlib import Path

import pytest

from selfjig_tf import SelfJigError, suggest
from selfjig_tf.app.store import ConflictError, Edit, LabelStore
from selfjig_tf.data.datasets import read_data
from selfjig_tf.data.label_table import Annotation

TABLE, NONE = Path("labels.csv"), Annotation()


@pytest.fixture
def paths(toy_directory):
    """24 blue images, and then green and red ones."""
    return sorted(map(str, Path(shutil.copytree(toy_directory, "pool")).glob("*/*.png")))


def test_the_file_resumes_and_is_data_without_its_check_labels_and_junk(paths, tiny_extractor, run_command):
    annotations = {
        0: Annotation('=a, "b"'),
        30: Annotation("<i>"),
        31: Annotation("<i>", is_check=True),
        50: Annotation(is_junk=True),
    }
    LabelStore(TABLE, paths, {}).apply_edits([Edit(index, NONE, value) for index, value in annotations.items()])
    assert LabelStore(TABLE, paths, {}).annotations == annotations
    assert sorted(read_data(TABLE).labels) == ["<i>", '=a, "b"']
    result = json.loads(
        run_command("fewshot", TABLE, "--unlabeled=pool", f"--extractor={tiny_extractor}", "--json").stdout
    )
    assert sum(result["pool"].values()) == 72 - 2 - 1


def test_an_edit_on_a_stale_label_changes_nothing(paths):
    store = LabelStore(TABLE, paths, {})
    store.apply_edits([Edit(0, NONE, Annotation("a"))])
    with pytest.raises(ConflictError):
        store.apply_edits([Edit(1, NONE, Annotation("b")), Edit(0, NONE, Annotation("b"))])
    assert LabelStore(TABLE, paths, {}).annotations == {0: Annotation("a")}


def test_an_outside_edit_is_kept_and_an_unreadable_file_is_not_overwritten(paths):
    store = LabelStore(TABLE, paths, {})
    store.apply_edits([Edit(0, NONE, Annotation("a"))])
    TABLE.write_text(f"My labels\n\nLabel;Path\nb;{paths[0]}\nc;{paths[1]}\n")
    with pytest.raises(ConflictError):
        store.apply_edits([Edit(0, Annotation("a"), NONE)])
    store.apply_edits([Edit(2, NONE, Annotation("d"))])
    assert read_data(TABLE).labels == ["b", "c", "d"]
    for text, cause in {
        f"path,label,notes\n{paths[0]},a,keep": "'notes'",
        "path,label\ngone.png,a": "line 2",
        f"path,label\n{paths[0]},a\n{paths[0]},b": "another label",
    }.items():
        TABLE.write_text(text)
        with pytest.raises(SelfJigError, match=cause):
            store.apply_edits([Edit(3, NONE, Annotation("e"))])
        assert TABLE.read_text() == text


def test_a_name_takes_an_existing_spelling_and_renaming_merges(paths):
    store = LabelStore(TABLE, paths, {paths[0]: Annotation("Sea Lake"), paths[1]: Annotation("river")})
    assert store.apply_edits([Edit(2, NONE, Annotation(" sea  LAKE"))])[0].after.label == "Sea Lake"
    store.rename_class("Sea Lake", "sea lake")
    store.rename_class("river", "SEA LAKE")
    assert {value.label for value in store.annotations.values()} == {"sea lake"}


def test_imported_labels_never_replace_later_edits(paths):
    imported = {paths[0]: Annotation("a"), paths[1]: Annotation("b")}
    LabelStore(TABLE, paths[2:], imported).apply_edits(
        [Edit(70, Annotation("a"), NONE), Edit(71, Annotation("b"), Annotation("c"))]
    )
    assert LabelStore(TABLE, paths[2:], imported).annotations == {70: NONE, 71: Annotation("c")}


def test_a_class_keeps_its_position_when_its_first_label_changes_or_it_is_renamed(paths):
    store = LabelStore(
        TABLE, paths, {path: Annotation(label) for path, label in zip(paths, ["cat", "dog", "cat"], strict=False)}
    )
    store.apply_edits([Edit(0, Annotation("cat"), NONE)])
    store.rename_class("cat", "lion")
    assert store.class_order == ["lion", "dog"]


def test_junk_stays_out_of_suggestions_when_the_file_has_a_further_column(paths, tiny_extractor):
    TABLE.write_text(f"path,label,check_label,junk,notes\n{paths[0]},a,,,x\n{paths[1]},,,yes,\n")
    assert suggest(paths[:3], TABLE, extractor=tiny_extractor) == [paths[2]]
