"""The status page, in Chromium."""

# ruff: noqa: RUF001 (the page writes ranges with an en dash)

import os
import shutil
import signal
import sys

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

import rdzv
from rdzv.protocol.tokens import job_token
from rendezvous import saved_jobs
from rendezvous.core.jobs.hangs.stragglers import Straggler
from tests.support.certificates import Certificates
from tests.support.http import get, http_port_of
from tests.support.processes import BIN, ROOT, python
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
CHOPPED_WORDS = """
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), chopped = [];
    while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/\\w{2,30}/g)) {
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        const boxes = [...range.getClientRects()];
        if (boxes.length > 1 || boxes[0]?.right > innerWidth) chopped.push(word[0]);
    }
    return chopped;
"""
HANGING = """
    import time, rdzv

    def load_batch():
        time.sleep(600)

    group = rdzv.join()
    if group.rank == 3:
        load_batch()
    elif group.rank == 2:
        group.store.get("shard-17")
    group.barrier("step")
"""


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.open = browser.get
        self.run = browser.execute_script

    def find(self, selector):
        return wait_until(lambda: self.browser.find_elements("css selector", selector))[0]

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)", selector)

    def shows(self, *texts, within="body"):
        """Waits until all of them are visible at once, and returns all that is."""
        seen = ""

        def look():
            nonlocal seen
            seen = "\n".join(self.texts(within))
            return all(each in seen for each in texts)

        try:
            wait_until(look, pause=0.05)
        except AssertionError:
            pytest.fail(f"{[each for each in texts if each not in seen]} never showed in:\n{seen}")
        return seen

    def lists(self, selector, expected):
        wait_until(lambda: self.texts(selector) == expected, pause=0.05)

    def click(self, text, within="body"):
        path = f".//*[self::a or self::button or self::summary][contains(., '{text}')]"
        wait_until(lambda: self.find(within).find_elements("xpath", path))[0].click()

    def type(self, selector, text):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.BACKSPACE, text)

    def await_update(self):
        before = self.texts("#updated")
        wait_until(lambda: self.texts("#updated") != before, pause=0.05)

    def point_at_rank(self, rank):
        canvas = self.find("canvas")
        x, y = 52 + 26 * rank + 13 - canvas.size["width"] // 2, 13 - canvas.size["height"] // 2
        ActionChains(self.browser, duration=0).move_to_element_with_offset(canvas, x, y).perform()

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    @property
    def focus(self):
        return self.run("return document.activeElement.id")


@pytest.fixture(scope="module")
def chromium():
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*QUIET.split(), "--disable-sync", "--window-size=1200,1200", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    options.accept_insecure_certs = True  # The tests' CA is their own.
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@pytest.fixture
def page(chromium):
    yield Page(chromium)
    chromium.get("about:blank")
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert [entry["message"] for entry in chromium.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def served(processes, monkeypatch):
    def start(**variables):
        daemon = processes.server("--http-port=0", *["--insecure"] * (not variables), env=variables)
        variables = variables or {"RDZV_INSECURE": "1"}
        daemon.url = f"http://127.0.0.1:{http_port_of(daemon)}/"
        for name, value in {"RDZV_ENDPOINT": daemon.endpoint, **variables}.items():
            monkeypatch.setenv(name, value)
        return daemon

    return start


def arrive(group, name="step"):
    """The arrival stands after the call has timed out."""
    with pytest.raises(rdzv.Timeout):
        group.barrier(name, timeout=0)


def fail(processes, job, reason):
    processes.start(BIN / "rdzv", "abort", job, "--reason", reason).succeeds()


def test_three_of_4000_are_named_and_any_host_or_rank_is_found(page, served, processes):
    daemon = served()
    processes.start(sys.executable, ROOT / "examples/stuck_job.py", 4000)
    page.open(f"{daemon.url}#job=bert-7")
    named = ("600, 2280, 3280", "node600", "node2280", "node3280", "waiting for key 'shard-17'", "uncorrectable ECC")
    page.shows("barrier 'checkpoint'", "Missing node ranks", "arrived 3997", "awaited 3", "spare 6", *named)
    colours = [page.run(COLOUR_OF_RANK, rank) for rank in (0, 599, 600, 2280, 3280, 3999, 4000)]
    assert colours == ["arrived", "arrived", "awaited", "awaited", "awaited", "arrived", "spare"]
    told = processes.start(BIN / "rdzv", "status", "bert-7").succeeds()
    assert [text for text in named if text not in told] == []

    page.click("Next", "#members")
    page.shows("21–40 of 4006", "node39", within="#members")
    for words, host in {"18243": "node2280", "NODE3999": "node3999"}.items():
        page.type("#find", words)
        page.lists("#members td:first-child", [host])
    page.shows("31992–31999", within="#members")

    assert len(get(http_port_of(daemon), "/api/v1/job", job="bert-7").text) < 10_000
    loaded = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert [url for url in loaded if not url.startswith(daemon.url)] == []
    assert daemon.stderr.count("\n") < 10


def test_it_follows_a_job_and_its_text_stays_text(page, served):
    page.open(served().url)
    page.shows("0 jobs")
    groups = join_all(2, MARKUP, host=MARKUP)
    page.shows("1 job", MARKUP)
    page.find("td a").click()
    arrive(groups[0], MARKUP)
    page.shows("Missing ranks: 1", "awaited 1")
    page.point_at_rank(1)
    page.shows(f"rank 1: m1 on {MARKUP}, awaited")

    groups[1].abort(MARKUP, detail=f"{MARKUP} in detail")
    groups[1].leave()
    page.shows("recovering", f"aborted: {MARKUP}", "dead 1")
    page.click("Detail")
    page.shows(f"{MARKUP} in detail")
    assert page.run("return [document.images.length, document.title]") == [0, f"recovering · {MARKUP} · rdzv"]
    groups[0].leave()


def test_a_selection_survives_updates_and_does_not_stop_them(page, served, processes):
    daemon = served()
    alpha = rdzv.join("alpha", size=1)
    with rdzv.join("beta", size=1):
        page.open(daemon.url)
        page.lists("td a", ["alpha", "beta"])
        page.run("getSelection().selectAllChildren(document.querySelector('td a'))")
        fail(processes, "alpha", "out of budget")
        page.shows("failed", "out of budget")
        page.lists("td a", ["beta", "alpha"])
        assert page.run("return getSelection().toString()") == "alpha"
    alpha.leave()


def test_updates_keep_focus_scroll_folds_and_the_tooltip(page, served):
    daemon = served()
    with rdzv.join("job", size=1, host="gpu-1") as first:
        first.abort("broken", kind="raised", detail="a line of a traceback\n" * 100)
        group = first.rejoin()
        page.resize(1200, 600)
        page.open(f"{daemon.url}#job=job")
        page.click("Traceback", "#generations")
        page.type("#find", "gpu" + Keys.LEFT)
        page.run("document.querySelector('pre').scrollTop = 300; scrollTo(0, 100)")
        page.point_at_rank(0)
        page.shows("on gpu-1", within="#tip")
        page.await_update()
        page.await_update()
        kept = "return [scrollY, document.querySelector('pre').scrollTop, document.activeElement.selectionStart]"
        assert (page.run(kept), page.focus) == ([100, 300, 2], "find")
        assert page.find("#tip").is_displayed()
        assert page.find("pre").is_displayed()
        group.leave()


def test_a_click_that_spans_an_update_counts(page, served):
    daemon = served()
    with rdzv.join("job", size=1):
        page.open(daemon.url)
        ActionChains(page.browser, duration=0).click_and_hold(page.find("td a")).perform()
        page.await_update()
        ActionChains(page.browser, duration=0).release().perform()
        page.lists("main h1", ["job"])


def test_a_hang_is_named_first_and_stays_in_the_story(page, served, processes):
    daemon = served()
    (script := processes.folder / "train.py").write_text(python(HANGING)[-1])
    for host in ("gpu-a", "gpu-b"):
        options = ("--job=llm", "--nnodes=2", "--nproc-per-node=2", "--hang-warning=1", f"--host={host}")
        processes.agent(*options, worker=[sys.executable, script])
    page.open(daemon.url)
    page.shows("hung for", "rank 3 on gpu-b", "train.py:5", within="#jobs")
    page.click("llm")
    waiting = ("0–1", "barrier 'step'", "key 'shard-17'")
    top = page.shows("rank 3 on gpu-b", "train.py:5", "Hung since 20", *waiting, within="main section:first-of-type")
    assert "Rank 3 on gpu-b" not in top
    page.click("stacks", "#hang")
    page.shows("Rank 3 on gpu-b", "load_batch", within="#hang details")
    page.shows("Workers: barrier 'step'", "Missing ranks: 2–3", "1 waits for key 'shard-17'", within="#waits")
    page.lists("#members .state", ["running", "suspect"])
    assert [page.run(COLOUR_OF_RANK, rank) for rank in (0, 1)] == ["running", "suspect"]

    fail(processes, "llm", "it hung")
    page.shows("The job failed", "it hung", "Hosts of generation 1")
    page.click("The hang", "#generations")
    page.click("stacks", "#generations")
    page.shows("Hung from 20", "rank 3 on gpu-b", "Rank 3 on gpu-b", "load_batch", within="#generations")


def test_a_straggler_and_a_deadlock_are_put_in_words(page, served):
    """Real ones take PyTorch and many seconds, so the server's answer is changed on its way."""
    daemon = served()
    waiting = [{"count": 1, "ranks": [[rank, rank]], "title": "in recv", "where": MARKUP} for rank in (0, 1)]
    hang = {"since": 1e9, "seconds": 75, "verdict": "deadlock", "suspects": [], "suspect_count": 0, "unseen": []}
    changes = {
        "hang": hang | {"waiting": waiting, "stacks": [], "stacks_left_out": 0},
        "slow": [Straggler(5, "gpu-slow", 0.4, 12.0, 30.0)._asdict()],
    }
    with rdzv.join("job", size=1):
        page.open(f"{daemon.url}#job=job")
        page.run(
            "const real = fetch; window.fetch = async (...request) =>"
            " Response.json({...await (await real(...request)).json(), ...arguments[0]})",
            changes,
        )
        page.shows("The ranks wait for each other", "1 min 15 s", MARKUP, within="#hang")
        page.shows("gpu-slow", "40% of the time", "12 s of 30 s", within="#slow")


def test_a_silent_host_is_named(page, served, processes):
    daemon = served()
    source = "import rdzv; g = rdzv.join('job', size=1, host='gpu-9', reconnect_grace=600, ttl=600); print(1); input()"
    member = processes.python(source)
    member.expect("1")
    page.open(f"{daemon.url}#job=job")
    page.shows("running 1")
    member.end()
    page.shows("gpu-9 is silent", "disconnected", within="main section:first-of-type")


def test_jobs_are_sorted_and_filtered_past_the_first_1000(page, served):
    daemon = served()
    for number in range(1001):
        rdzv.join(f"old-{number}", size=1).close()
    groups = [*join_all(2, "wide"), *join_all(1, "narrow")]
    page.open(daemon.url)
    page.shows("1003 jobs", "1–100 of 1003")
    assert page.texts("td a")[:2] == ["narrow", "wide"]
    page.click("Members", "thead")
    assert page.texts("td a")[:2] == ["wide", "narrow"]
    page.click("running 2")
    page.click("Members", "thead")
    page.lists("td a", ["narrow", "wide"])
    page.click("all", ".filters")
    page.type("#find", "OLD-999")
    page.browser.refresh()
    page.lists("td a", ["old-999"])
    page.shows("1 of 1003 jobs")
    for group in groups:
        group.leave()


def test_a_cut_list_says_so_and_leads_to_the_rest(page, served):
    daemon = served()
    groups = join_all(40, host="gpu")
    for number in range(12):
        arrive(groups[0], f"b{number}")
    page.open(f"{daemon.url}#job=job")
    page.shows("Missing ranks: 1–39", "and 7 more", "1–10 of 12", within="#waits")
    page.click("Next", "#waits")
    page.lists("#waits strong", ["barrier 'b10'", "barrier 'b11'"])
    page.click("40 hosts")
    page.shows("These are the first 16")
    page.click("Show all 40")
    page.shows("gpu rank 39", within="#generations")
    assert page.run("return document.activeElement.className") == "hosts"
    for group in groups:
        group.leave()


def test_an_ended_job_keeps_its_story(page, served):
    daemon = served()
    group = rdzv.join("job", size=1, host="gpu-7", max_restarts=20)
    for number in range(1, 12):
        group.abort(f"fault {number}", kind="raised", detail=f"Traceback of fault {number}")
        group = group.rejoin()
    group.close()
    page.open(f"{daemon.url}#job=job")
    page.shows("finished", "lost, with 11 failures", "1–10 of 12")
    page.type("#find", "0")
    page.lists("#members td:first-child", ["gpu-7"])
    page.click("Next", "#generations")
    oldest = "[data-generation='1']"
    page.click("Traceback", oldest)
    page.click("1 host", oldest)
    page.shows("started 20", "ended 20", "Traceback of fault 1", "gpu-7 rank 0", within=oldest)


def test_the_step_a_stall_and_the_lost_time_are_shown(page, served, processes):
    daemon = served()
    worker = python("""
        import os, time, rdzv
        group, is_first = rdzv.join(), os.environ["RDZV_GENERATION"] == "1"
        for step in range(0, 8) if is_first else range(5, 10):
            time.sleep(0.05)
            group.should_stop(step)
        assert not is_first
        time.sleep(600)
    """)
    processes.agent("--job=job", "--hang-warning=1", worker=worker)
    page.open(f"{daemon.url}#job=job")
    page.shows("No rank waits for another, and none is working", "<string>:8", within="#hang")
    page.shows("step 9 at", "s a step", "steps 0 to 7", "steps 5 to 9")
    page.shows("lost, with 1 failure", "% of the time was useful", "Steps done twice (3)", within="#lost")


def test_a_server_that_is_away_cannot_be_missed_and_no_job_shows_under_another(page, served):
    daemon = served()
    with rdzv.join("first", size=1, host="gpu-1", ttl=600), rdzv.join("second", size=1, host="gpu-2", ttl=600):
        page.resize(1200, 300)
        page.open(f"{daemon.url}#job=first")
        page.shows("gpu-1")
        page.run("scrollTo(0, 9999)")
        daemon.signal(signal.SIGSTOP)
        page.shows("The server does not answer. What you see is from", within="#trouble")
        assert page.run("return [scrollY > 100, trouble.getBoundingClientRect().top]") == [True, 0]
        assert page.browser.title == "not live · first · rdzv"
        page.run("location.hash = 'job=second'")
        text = page.shows("second", "The server does not answer.")
        assert "first" not in text
        assert "gpu-1" not in text
        daemon.signal(signal.SIGCONT)
        assert "does not answer" not in page.shows("gpu-2")
        page.run("location.hash = 'job=third'")
        assert "gpu-2" not in page.shows("does not know job 'third'")
    daemon.end()
    page.shows("The server does not answer.")


def test_it_signs_in_and_out(page, served):
    daemon = served(RDZV_TOKEN="s3cret")

    def enter(field, text):
        wait_until(lambda: page.focus == field)
        page.browser.switch_to.active_element.send_keys(text, Keys.ENTER)

    with rdzv.join("private", size=1):
        page.open(daemon.url)
        enter("token", "wrong")
        page.lists("#trouble", ["The server did not accept the token."])
        enter("token", f" {job_token('s3cret', 'private')} ")
        page.shows("a job's token opens only its job")
        enter("job", "private")
        page.shows("generation 1")
        assert "job." not in page.browser.current_url

        page.click("Sign out")
        assert "generation 1" not in page.shows("needs a token")
        assert page.run("return [sessionStorage.length, document.getElementById('token').value]") == [0, ""]
        enter("token", "s3cret")
        page.shows("generation 1")


def test_names_stay_whole_on_a_phone(page, served):
    daemon = served()
    name = "llama_pretraining_run_0042"
    groups = join_all(2, name, host="gpu_h100_rack12_node0345.cluster.example")
    arrive(groups[0], "checkpoint")
    page.resize(390, 800)
    for address, text in {"": name, f"#job={name}": "Missing ranks"}.items():
        page.open(daemon.url + address)
        page.shows(text)
        assert page.run(CHOPPED_WORDS) == []
        assert page.run("return document.documentElement.scrollWidth <= innerWidth")
    for group in groups:
        group.leave()


def test_benched_cordoned_and_unfit_hosts_and_a_planned_stop(page, served, processes):
    daemon, flags = served(), ("--job", "job", "--nnodes", "1:2", "--stop-timeout", 600)
    stepper = python(
        "import os, time, rdzv; assert os.environ['RDZV_HOST'] == 'a'; rdzv.join().should_stop(7); time.sleep(600)"
    )
    for host in "ab":
        processes.agent(*flags, "--host", host, "--last-call", 600, worker=stepper)
    processes.agent(*flags, "--host", "c", "--check", f"echo '{MARKUP}'; false", worker="true")
    page.open(f"{daemon.url}#job=job")
    page.shows("benched", "first cause twice in a row", "unfit", MARKUP, within="#standing")
    page.shows("benched", within="#members")
    page.shows("spare 0", "benched 1")
    page.shows("The workers that use rdzv", "generation 3")
    wait_until(lambda: get(http_port_of(daemon), "/api/v1/job", job="job").json["workers"]["state"] == "running")
    processes.start(BIN / "rdzv", "cordon", "job", "a", "--reason", "new fans").succeeds()
    page.shows("Stopping after step 7", "An operator cordoned a: new fans", within="#planned-stop")
    page.shows("cordoned with a seat", within="#standing")
    assert page.run("return document.title") != "1"


RESTARTING = python("""
    import os, time, rdzv
    group, is_first = rdzv.join(), os.environ["RDZV_GENERATION"] == "1"
    for step in range(0, 8) if is_first else range(5, 10):
        group.should_stop(step)
        print("step", step)
    assert not is_first, "<b>bad</b> batch"
    print("<i>done</i> on", group.rank)
    input()
""")


def test_rdzv_page_shows_the_steps_restarts_and_logs_of_a_job_with_no_server(page, processes):
    agent = processes.agent("--job=bert-7", "--nproc-per-node=2", worker=RESTARTING)
    agent.expect("(?s)done.*done")
    wait_until(saved_jobs.entries)
    page.open(processes.start(BIN / "rdzv", "page", "bert", "--no-browser").expect(r"^http\S+\n")[0].strip())
    page.shows("running", "generation 2", "step 9", str(processes.folder))
    page.shows("<b>bad</b> batch", within="#timeline")
    assert [len(page.texts(f"#timeline {each}")) for each in ("polyline", ".restart")] == [2, 1]
    page.click("Show the output")
    page.shows("[0–1] step 9", "[1] <i>done</i> on 1", within="#logs")
    page.type("#logs [name=generation]", "1")
    page.shows("step 0", "AssertionError", within="#logs")

    agent.end()
    page.shows("The job was lost", "without a word")
    page.run("location.hash = ''")
    page.shows("bert-7", "lost", within="#jobs")


def test_the_page_works_over_tls_and_rdzv_page_reaches_such_a_server(page, processes, tmp_path):
    files = Certificates(tmp_path / "tls")
    daemon = processes.server("--http-port=0", "--tls-cert", files.server, env={"RDZV_TOKEN": "s3cret"})
    (tmp_path / "secret").write_text("s3cret")
    flags = "--job=job", "--endpoint", daemon.endpoint, "--tls-ca", files.ca, "--token-file=secret"
    processes.agent(*flags, worker="echo over TLS; sleep 600").expect("over TLS")
    page.open(f"https://127.0.0.1:{http_port_of(daemon)}/#job=job&logs=1")
    wait_until(lambda: page.focus == "token")
    page.browser.switch_to.active_element.send_keys("s3cret", Keys.ENTER)
    page.shows("generation 1", "[0] over TLS")

    wait_until(saved_jobs.entries)
    address = processes.start(BIN / "rdzv", "page", "job", "--no-browser", cwd="/").expect(r"^(http\S+)\n")[1]
    page.open(f"{address}&logs=1")
    assert "from the files" not in page.shows("generation 1", "[0] over TLS")


def test_signing_in_opens_the_job_of_the_link(page, served):
    daemon = served(RDZV_TOKEN="s3cret")
    with rdzv.join("first", size=1), rdzv.join("second", size=1):
        page.open(f"{daemon.url}#job=first")
        wait_until(lambda: page.focus == "token")
        page.run("location.hash = 'job=second'")
        wait_until(lambda: page.find("#job").get_property("value") == "second")
        page.find("#token").send_keys("s3cret", Keys.ENTER)
        page.shows("generation 1")
        assert page.texts("main h1") == ["second"]


def test_back_keeps_the_scroll_position_and_a_long_name_moves_no_column_away(page, served):
    daemon = served()
    for name in ("x" * 255, *(f"old-{number}" for number in range(60))):
        rdzv.join(name, size=1).close()
    page.resize(1200, 400)
    page.open(daemon.url)
    page.shows("61 jobs")
    assert page.run("return document.querySelector('#jobs table').getBoundingClientRect().right <= innerWidth")
    page.run("scrollTo(0, 700); [...document.querySelectorAll('td a')][25].click()")
    page.shows("generation 1")
    page.browser.back()
    page.shows("61 jobs")
    wait_until(lambda: page.run("return scrollY") == 700)


def test_a_job_whose_host_has_died_is_among_the_failed(page, served, processes):
    daemon = served()
    agent = processes.agent("--job=job", "--host=gpu-3", worker="echo ready; sleep 600")
    agent.expect("ready")
    agent.end()
    page.open(daemon.url)
    page.click("failed 1")
    page.shows("job", "gpu-3", within="#jobs")
