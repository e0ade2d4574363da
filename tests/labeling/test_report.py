import csv
import html
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from selfjig_tf.data.csv_output import create_row_writer, escape_cell, unescape_cell
from selfjig_tf.data.datasets import read_data
from selfjig_tf.labeling.sorting import encode_directory_name
from tests.factories import BROWSER, BROWSER_FLAGS, write_classes

NAMES = ["<b>x</b>", "=1+1", "../up", "007", "NA", 'café, "x"']


@pytest.fixture
def special_name_arguments(base_result):
    """The arguments of a fewshot run whose class and file names are awkward."""
    directories = sorted(write_classes(Path("pool"), list("abcdef"), 8).iterdir())
    with Path("first.csv").open("w", encoding="utf-8", newline="") as file:
        write = create_row_writer(file, ["path", "label"])
        for directory, name in zip(directories, NAMES, strict=True):
            write([shutil.move(directory / "00.png", f"=@{directory.name}.png"), name])
            for index, path in enumerate(sorted(directory.iterdir())):
                path.rename(directory / f'"><img src=x onerror=alert({index})>, {name.replace("/", "")}.png')
    return ["first.csv", "--unlabeled=pool", "--extractor", base_result.extractor, "--json"]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium on PATH")
def test_labels_picked_in_the_browser_refit_the_model(special_name_arguments, run_command):
    run_command("fewshot", *special_name_arguments, "--report=report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=BROWSER_FLAGS).new_page(
            viewport={"width": 375, "height": 700}
        )
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(Path("report.html").resolve().as_uri())
        assert [text.split(" 1 labeled")[0] for text in page.locator("h3").all_inner_texts()] == sorted(NAMES)
        assert page.locator("b, [onerror]").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert [url for url in fetched if not url.startswith("data:")] == [page.url]
        selected = [*NAMES, "+new"]
        for index, name in enumerate(selected):
            page.locator("input").nth(index).fill(name)
        with page.expect_download() as download:
            page.get_by_text("Save labels").click()
        download.value.save_as("downloads/labels.csv")
    saved = read_data("downloads/labels.csv")
    assert saved.labels == selected
    assert '"\'=1+1"' in Path("downloads/labels.csv").read_text()
    assert json.loads(run_command("fewshot", "downloads/labels.csv", *special_name_arguments).stdout)[
        "classes"
    ] == sorted(selected)


def test_awkward_names_stay_text_in_csv_files_and_inside_the_sorted_directory(special_name_arguments, run_command):
    run_command("fewshot", *special_name_arguments, "--pool-labels=lists/pool.csv")
    run_command(
        "predict",
        *Path().glob("=*.png"),
        "--model=saved_models/selfjig",
        "--output=rows.csv",
        "--sort-into=deep/sorted",
    )
    for table in ("lists/pool.csv", "rows.csv"):
        with open(table, encoding="utf-8") as file:
            assert not any(cell.startswith(("=", "@")) for row in csv.reader(file) for cell in row)
        assert read_data(table).classes == sorted(NAMES)
    assert [path.name for path in Path("deep").iterdir()] == ["sorted"]
    assert len(list(Path("deep/sorted").glob("*/*.png"))) == 6


@pytest.mark.parametrize("method", ["selfjig-graph", "selfjig-base", "feature-noise"])
def test_a_report_is_made_for_any_method_with_or_without_a_pool(toy_directory, base_result, run_command, method):
    data = [toy_directory, "--extractor", base_result.extractor, "--method", method, "--report=report.html"]
    result = json.loads(run_command("fewshot", *data, "--shots=2", "--jigsaws=3", "--json").stdout)
    page = Path("report.html").read_text()
    assert len(re.findall(r"<title>\w+: (?:pool|gallery)</title>", page)) == 42
    assert len(re.findall(r"<title>\w+: probe</title>", page)) == 6
    cells = [int(cell or 0) for cell in re.findall(r"<td[^>]*>(\d*)</td>", page)]
    assert (sum(cells), sum(cells[::4])) == (result["test_images"], round(result["accuracy"] * result["test_images"]))
    assert (page.count('alt="jigsaw"') >= 12) == (method != "feature-noise")
    run_command("fewshot", *data)
    assert "Label these next" not in Path("report.html").read_text()


@given(st.text("='+-@\ta1", max_size=5))
def test_escaping_a_cell_can_be_undone(text):
    assert unescape_cell(escape_cell(text)) == text
    assert not escape_cell(text).startswith(tuple("=+-@\t"))


@given(st.lists(st.text("./\\%2Ea \0:", max_size=4), min_size=2, max_size=2, unique=True))
def test_two_classes_never_share_a_directory_and_none_leads_out(labels):
    one, other = map(encode_directory_name, labels)
    assert len({one, other, "%unknown"}) == 3
    assert Path("root", one).resolve().parent == Path("root").resolve()


def test_the_refit_command_keeps_the_paths_and_options(toy_directory, tiny_extractor, run_command):
    shutil.copytree(toy_directory, "my pool")
    Path("labels.csv").write_text("path,label\nmy pool/red/00.png,red\nmy pool/blue/00.png,blue\n")
    options = ["--unlabeled=my pool", f"--extractor={tiny_extractor}", "--no-cache", "--jigsaws=0", "--report=r.html"]
    run_command("fewshot", "labels.csv", *options)
    (command,) = re.findall(r'id="refit">(.*?)</code>', Path("r.html").read_text())
    assert shlex.split(html.unescape(command)) == ["selfjig", "fewshot", "labels.csv", "labels-2.csv", *options]
