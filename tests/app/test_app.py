import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from selfjig_tf import load
from selfjig_tf.data.datasets import read_data
from tests.factories import BROWSER, BROWSER_FLAGS, COMMAND

NAMES = {"blue": "<b>blue</b>", "green": "=green", "red": "red"}
expect.set_options(timeout=60_000)


@contextmanager
def run_app(*arguments):
    """The app's URL. The process is killed, not stopped."""
    with subprocess.Popen(
        [*COMMAND, "label", *map(str, arguments), "--no-browser"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def label_selected_image(page):
    """Types its true class, and waits until that is saved."""
    path, saved = (
        Path(page.locator("[aria-selected=true]").get_attribute("title")),
        page.locator("#views button", has_text="Labeled"),
    )
    count = int(saved.locator("small").inner_text())
    page.keyboard.type(NAMES[path.parent.name] + "\n")
    expect(saved.locator("small")).to_have_text(str(count + 1))
    expect(page.locator("body")).to_have_attribute("data-current", "true")


@pytest.mark.skipif(not BROWSER, reason="needs Chromium on PATH")
def test_from_no_labels_to_an_exported_model_across_a_restart(toy_directory, base_result):
    arguments, errors = [shutil.copytree(toy_directory, "pool"), f"--extractor={base_result.extractor}"], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=BROWSER_FLAGS).new_page()
        page.on("pageerror", errors.append)
        with run_app(*arguments) as url:
            page.goto(url)
            expect(page.locator("#tiles figure")).to_have_count(12)
            while page.locator("#class-buttons button").count() < 3:
                label_selected_image(page)
            page.get_by_text("Check sample", exact=True).click()
            expect(page.locator("#tiles figcaption", has_text="?")).to_have_count(0)
            for _ in range(3):
                label_selected_image(page)
            expect(page.locator("#estimate")).to_contain_text("from 3 check images")
            labeled_count = len(read_data("labels.csv").labels)
        with run_app(*arguments) as url:
            page.goto(url)
            expect(page.locator("#estimate")).to_contain_text("from 3 check images")
            assert page.locator("b").count() == 0
            page.locator("#classes button", has_text="red").click()
            expect(page.locator("#tiles figcaption:not(:has-text('red?'))")).to_have_count(0)
            page.locator("[data-position='0']").click()
            page.locator("[data-position='2']").click(modifiers=["Shift"])
            expect(page.locator("#apply")).to_have_text("Label 3")
            for key, count in [("Enter", 3), ("1", 4), ("Control+z", 3), ("Control+z", 0)]:
                with page.expect_response("**/edits"):
                    page.keyboard.press(key)
                assert len(read_data("labels.csv").labels) == labeled_count + count
            page.once("dialog", lambda dialog: dialog.accept("crimson"))
            page.get_by_text("Rename or merge").click()
            expect(page.locator("#tiles figcaption").first).to_contain_text("crimson?")
            page.keyboard.press(" ")
            expect(page.locator("#map")).to_have_js_property("naturalWidth", 32)
            page.keyboard.press("Escape")
            page.keyboard.press("Delete")
            expect(page.locator("#views button", has_text="Junk").locator("small")).to_have_text("1")
            page.get_by_text("Export…").click()
            for title, message in {
                "Export the model": "selfjig/1",
                "Save the pool's": "labels-pool.csv",
                "Sort the pool": "72 images",
            }.items():
                page.get_by_role("button", name=title).click()
                expect(page.locator("#action-status")).to_contain_text(message)
            page.set_viewport_size({"width": 375, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert not errors
    assert load("saved_models/selfjig").classes_.tolist() == ["<b>blue</b>", "=green", "crimson"]
    assert len(list(Path("labels-sorted").glob("*/*.png"))) == 72


def test_only_its_own_page_gets_answers_and_only_for_its_images(toy_directory, tiny_extractor, run_command):
    with (
        run_app(toy_directory, f"--extractor={tiny_extractor}") as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        assert url.startswith("http://127.0.0.1:")
        assert http.get("images/0/thumbnail").headers["content-type"] == "image/jpeg"
        assert http.get("../wrong/images/0/thumbnail").status_code == 403
        assert http.get("summary", headers={"Host": "rebound.test"}).status_code == 403
        assert http.post("edits", json={"edits": []}, headers={"Origin": "http://other.test"}).status_code == 403
        assert [http.get(path).status_code for path in ("images/72/full", "images/-1/full", "..%2Fweb.py")] == [
            400,
            404,
            404,
        ]
        assert "two classes" in http.post("action", json={"name": "export"}).json()["error"]
        assert "Another `selfjig label`" in run_command("label", toy_directory, "--no-browser", status=1).stderr
