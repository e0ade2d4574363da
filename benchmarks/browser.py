"""How soon `selfjig label` follows a label, and how it scrolls, in Chromium. Run it while nothing else does.

The pool is 10,000 miniImageNet images, or ten copies of each. DINOv2-small runs at 28 px, which gives
features of the usual length in minutes instead of hours.
"""

import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, expect, sync_playwright

from selfjig_tf.data.datasets import read_data

from .harness import COMMAND, DATA_DIRECTORY, print_header, print_row, run_sections
from .timing import SCRATCH_DIRECTORY

# Scrolls 60 px in each frame, and returns the milliseconds between frames.
SCROLL_SCRIPT = """async () => {
  const grid = document.getElementById("grid"), times = [];
  grid.scrollTop = grid.scrollHeight / 2;
  for (let frame = 0; frame < 240; frame++) {
    times.push(await new Promise(requestAnimationFrame));
    grid.scrollTop += 60;
  }
  return times.slice(1).map((time, index) => time - times[index]);
}"""
expect.set_options(timeout=900_000)


@contextmanager
def open_app(image_count: int) -> Iterator[tuple[Page, float]]:
    """The page, and the seconds until the command printed its URL."""
    paths, pool = (
        read_data(DATA_DIRECTORY / "miniimagenet/train").paths[:10_000],
        SCRATCH_DIRECTORY / f"pool-{image_count}",
    )
    for index in range(image_count):
        original = Path(paths[index % len(paths)])
        (pool / original.parent.name).mkdir(parents=True, exist_ok=True)
        (pool / original.parent.name / f"{index}.jpg").write_bytes(original.read_bytes())
    command, start_time = (
        [*COMMAND, "label", pool, "--size=28", "--no-browser", f"--output={pool}.csv"],
        time.perf_counter(),
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as app:
        try:
            url, seconds = app.stdout.readline(), time.perf_counter() - start_time
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
                page.goto(url)
                expect(page.locator("#tiles figure").first).to_be_visible()
                yield page, seconds
        finally:
            app.terminate()


def measure_label_seconds(page: Page, count: int) -> list[float]:
    """From Enter until the page shows the refitted model."""
    durations = []
    for number in range(1, count + 1):
        page.wait_for_timeout(1000)
        page.keyboard.type(Path(page.locator("[aria-selected=true]").get_attribute("title")).parent.name)
        start_time = time.perf_counter()
        page.keyboard.press("Enter")
        page.wait_for_function(
            """number => document.body.dataset.current === "true" &&
                [...document.querySelectorAll("#views button")].some(tab => tab.textContent === `Labeled${number}`)""",
            arg=number,
        )
        durations.append(time.perf_counter() - start_time)
    return durations


def report_pools() -> None:
    frame_title = "ms a frame while scrolling: median, 95th percentile"
    print_header("pool images", "seconds to the URL", "seconds to follow a label: median, slowest", frame_title)
    for image_count, label_count in {10_000: 20, 100_000: 4}.items():
        with open_app(image_count) as (page, start_seconds):
            seconds = measure_label_seconds(page, label_count)[2:]
            page.get_by_text("All images", exact=True).click()
            page.wait_for_timeout(5000)
            frames = np.percentile(page.evaluate(SCROLL_SCRIPT), [50, 95])
        print_row(
            f"{image_count:,}",
            f"{start_seconds:.1f}",
            f"{np.median(seconds):.2f}, {max(seconds):.2f}",
            "{:.0f}, {:.0f}".format(*frames),
        )


if __name__ == "__main__":
    run_sections([report_pools])
