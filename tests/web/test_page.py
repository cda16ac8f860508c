"""The status page, in Chromium."""

import os
import shutil
import sys

import pytest
from selenium import webdriver

import rdzv
from rendezvous.core.sessions.access import job_token
from tests.support.http import get, http_port_of
from tests.support.processes import BIN, ROOT
from tests.support.programs import need
from tests.support.waiting import join_all, wait_until

pytestmark = pytest.mark.long

QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)
MARKUP = '<img src=x onerror="document.title=1">'
COLOUR_OF_RANK = """
    const canvas = document.querySelector("canvas"), {columns, pitch} = canvas.dataset, rank = arguments[0];
    const [x, y] = [52 + (rank % columns + 0.5) * pitch, (Math.floor(rank / columns) + 0.5) * pitch];
    const [red, green, blue] = canvas.getContext("2d").getImageData(x, y, 1, 1).data;
    return [...document.querySelectorAll(".legend i")]
        .find((swatch) => getComputedStyle(swatch).backgroundColor === `rgb(${red}, ${green}, ${blue})`).className;
"""


@pytest.fixture(scope="module")
def chromium():
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*QUIET.split(), "--disable-sync", "--window-size=1200,1200", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@pytest.fixture
def served(processes, monkeypatch):
    def start(**variables):
        daemon = processes.server("--http-port=0", env=variables)
        daemon.url = f"http://127.0.0.1:{http_port_of(daemon)}/"
        for name, value in {"RDZV_ENDPOINT": daemon.endpoint, **variables}.items():
            monkeypatch.setenv(name, value)
        return daemon

    return start


def shows(browser, *texts):
    def look():
        text = browser.execute_script("return document.body.innerText")
        return all(each in text for each in texts) and text

    return wait_until(look)


def click(browser, selector):
    browser.execute_script("document.querySelector(arguments[0]).click()", selector)


def test_three_of_4000_are_named_by_the_page_and_the_command(chromium, served, processes):
    daemon = served()
    processes.start(sys.executable, ROOT / "examples/stuck_job.py", 4000)
    chromium.get(f"{daemon.url}#job=bert-7")
    named = ("600, 2280, 3280", "node600", "node2280", "node3280", "waiting for key 'shard-17'", "uncorrectable ECC")
    shows(chromium, "barrier 'checkpoint'", "arrived 3997", "awaited 3", "spare 6", *named)
    colours = [chromium.execute_script(COLOUR_OF_RANK, rank) for rank in (0, 599, 600, 2280, 3280, 3999, 4000)]
    assert colours == ["arrived", "arrived", "awaited", "awaited", "awaited", "arrived", "spare"]
    told = processes.start(BIN / "rdzv", "status", "bert-7").succeeds()
    assert [text for text in named if text not in told] == []

    assert len(get(http_port_of(daemon), "/api/v1/job", job="bert-7").text) < 10_000
    loaded = chromium.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert [url for url in loaded if not url.startswith(daemon.url)] == []
    assert daemon.stderr.count("\n") < 10


def test_it_follows_a_job_and_its_text_stays_text(chromium, served):
    daemon = served()
    chromium.get(daemon.url)
    shows(chromium, "0 jobs")
    groups = join_all(2, MARKUP, host=MARKUP)
    shows(chromium, "1 job", MARKUP)
    click(chromium, "td a")
    with pytest.raises(rdzv.Timeout):
        groups[0].barrier(MARKUP, timeout=0)
    shows(chromium, "Missing ranks: 1", "awaited 1")
    point = "new MouseEvent('mousemove', {clientX: box.left + 52 + 26 + 5, clientY: box.top + 5})"
    chromium.execute_script(
        f"const c = document.querySelector('canvas'), box = c.getBoundingClientRect(); c.dispatchEvent({point})"
    )
    shows(chromium, f"rank 1: m1 on {MARKUP}, awaited")

    groups[1].abort(MARKUP, detail=f"{MARKUP} in detail")
    groups[1].leave()
    shows(chromium, "recovering", f"aborted: {MARKUP}", "dead 1")
    click(chromium, "summary")
    shows(chromium, f"{MARKUP} in detail")
    assert chromium.execute_script("return [document.images.length, document.title]") == [0, f"{MARKUP} · rdzv"]
    groups[0].leave()
    daemon.end()
    shows(chromium, "The server does not answer.")


def test_it_asks_for_a_token_and_takes_a_jobs(chromium, served):
    daemon = served(RDZV_TOKEN="s3cret")

    def sign_in(token, job):
        wait_until(chromium.find_element("id", "token").is_displayed)
        for field, text in {"token": token, "job": job}.items():
            chromium.find_element("id", field).clear()
            chromium.find_element("id", field).send_keys(text)
        click(chromium, "button")

    with rdzv.join("private", size=1):
        chromium.get(daemon.url)
        sign_in("wrong", "")
        assert "private" not in shows(chromium, "needs the server's own token")
        sign_in(f" {job_token('s3cret', 'private')} ", "private")
        shows(chromium, "running · generation 1")
        assert "job." not in chromium.current_url
