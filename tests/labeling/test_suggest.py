import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf.labeling.suggest import select_informative
from tests.factories import GaussianClasses


def test_the_first_labels_cover_every_class_even_small_ones():
    pool, kinds = GaussianClasses(6, noise=0.8).sample([200, 100, 30, 30, 20, 20])
    assert set(kinds[select_informative(pool, pool[:0], (64,), 8)]) == set(range(6))


def test_classes_that_have_no_label_come_next():
    generator = GaussianClasses(5, noise=0.8)
    pool, kinds = generator.sample([40] * 5)
    assert set(kinds[select_informative(pool, generator.sample([2, 2, 2])[0], (64,), 2)]) == {3, 4}


def test_as_many_as_asked_are_given_even_from_few_scenes():
    pool = GaussianClasses(2).sample([1, 1])[0].repeat(9, axis=0)
    assert [len(np.unique(select_informative(pool, pool[:0], (64,), count))) for count in (5, 99)] == [5, 18]


def test_the_filled_in_file_is_data_and_is_never_replaced(toy_directory, base_result, run_command):
    shutil.copytree(toy_directory, "pool")
    extractor = ["--extractor", base_result.extractor]
    run_command("suggest", "pool", "-n", 6, "--output", "lists/first.csv", *extractor)
    header, *lines = Path("lists/first.csv").read_text().splitlines()
    Path("lists/first.csv").write_text("\n".join([header, *(line + line.split("/")[-2] for line in lines)]))
    assert "not replaced" in run_command("suggest", "pool", "--output", "lists/first.csv", status=1).stderr
    second = json.loads(run_command("suggest", "pool", "--labeled", "lists/first.csv", "--json", *extractor).stdout)[
        "paths"
    ]
    assert len({*second, *(line[3:-1] for line in lines)}) == 16
    Path("second.csv").write_text("path,label\n" + "".join(f"{path},{Path(path).parent.name}\n" for path in second))
    assert (
        "16 labeled images, 56 in the pool"
        in run_command("fewshot", "lists/first.csv", "second.csv", "--unlabeled", "pool", *extractor).stdout
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_ten_image_class_is_found_in_a_pool_of_60_000(seed):
    generator = GaussianClasses(6, seed, noise=0.8)
    pool = generator.sample([12_000] * 5)[0]
    pool[1:11] = generator.sample([0] * 5 + [10])[0]  # between two images of a uniform sample
    assert set(select_informative(pool, generator.sample([1] * 5)[0], (64,), 10)) & set(range(1, 11))
