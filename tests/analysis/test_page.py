"""The report's page, in one browser."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from analysis import Settings, analyze, write_report
from analysis.report.drawing import chart_figure
from analysis.report.files import save_report
from analysis.report.palette import GREY, PALETTE
from analysis.report.types import Chart, Extras, Line, Plot, Report, Table
from tests.analysis.planted import Planted, quiz_log, with_replies

pytestmark = pytest.mark.slow

MARKUP = '</script><img src=x onerror="document.title=1"><b>$\\frac{ costs $5 & {{ 7 * 7 }} <!--'
ARMS = ["$\\oops$ <i>arm", "once", "日本語の" + "_very_long" * 8]
CUT_OFF = """() => [...document.querySelectorAll("body *:not(svg *)")].filter((node) => {
    const scrolls = node.scrollWidth > node.clientWidth + 1 && getComputedStyle(node).overflowX !== "visible";
    const outside = node.getBoundingClientRect().right > document.documentElement.clientWidth + 1;
    return node.checkVisibility() && !node.closest("svg") && node.tagName !== "SELECT" && (scrolls || outside);
}).map((node) => node.outerHTML.slice(0, 80))"""
STEPS = np.arange(1500)
LANDMARK = "after the last encounter"


def curve(name, y, colour):
    return Line(name, STEPS, y, colour, y - 1, y + 1)


def landmark(name, colour):
    return Line(name, [700.5], [9.0], colour, [8.0], [10.0], dash="", role=LANDMARK)


# The first arm lies wholly under the second, and so does its landmark.
LINES = [
    curve(ARMS[0], STEPS / 100, PALETTE[0]),
    curve(ARMS[1], STEPS / 100, PALETTE[1]),
    curve("control", 0.0 * STEPS, GREY),
    landmark(ARMS[0], PALETTE[0]),
    landmark(ARMS[1], PALETTE[1]),
]
WIDE = Table(
    "Wide",
    ["arm", "kind", *["at the end"] * 7],
    [["paraphrase", "memorization", *["-56.2 [-36.1, 74.0]"] * 7]],
)
CHART = Chart({"memorization": LINES}, "step", "gain")


@pytest.fixture(scope="module")
def log():
    log = quiz_log(
        *(Planted(name, gain=n + 1) for n, name in enumerate(ARMS)), controls=8, last=40, noise=0.1
    )
    first = replace(log.probes[0], input="<u>Zébra</u> crossing")
    passages = (MARKUP, "It happened once. " * 30, *log.passages[2:])
    meta = log.meta | {"model": "tiny", "config": {"train": {"lr": 3e-4}, "long": "x" * 300}}
    log.choice_logprob[7, :8] = -1
    log.choice_logprob[9, 3] = np.nan
    log = with_replies(log, [0, 20, 40])
    log.replies.texts[1, 0] = f"{MARKUP}\x1b\u202e"
    return replace(log, probes=(first, *log.probes[1:]), passages=passages, meta=meta)


@pytest.fixture(scope="module")
def run_page(log, tmp_path_factory):
    return write_report(analyze(log, Settings(window=10, resamples=200)), tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def built_page(tmp_path_factory):
    forest = Chart({"": [Line("", [0, 1], [3, 4], GREY, [2, 3], [4, 5], dash="")]}, "", "gain", rows=ARMS[:2])
    extras = Extras(
        {
            "Empty": [Table("Shown", ["a"], [["1 [0, 2]"]], name="shown")],
            "More": [WIDE],
        },
        [Plot("none", "", lambda: None), Plot("curves", "", lambda: CHART), Plot("rows", "", lambda: forest)],
        {"numbers": [{"a": 1}]},
    )
    verdicts = Table("Verdicts", ["arm", "memorization"], [[MARKUP, "learned, kept"]], "A note.", "verdicts")
    report = Report("Built", "here", {}, [], [MARKUP], ["One.", "Two."], lambda: extras, {"a": 1})
    report = replace(report, about={"model": "tiny"}, glossary="Words.", verdicts=verdicts)
    return save_report(report, tmp_path_factory.mktemp("built"))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Open a copy of a page with no other file beside it. It must raise no error and fetch nothing."""
    errors, requests, alone = [], [], tmp_path / "mailed.html"

    def visit(page, **options):
        tab = browser.new_page(**options)
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(shutil.copy(page, alone).as_uri(), timeout=120_000)
        return settled(tab)

    yield visit
    for context in browser.contexts:
        context.close()
    assert not errors and {url for url in requests if not url.startswith("data:")} == {alone.as_uri()}


@pytest.fixture
def facts(visit, run_page):
    tab = visit(run_page)
    tab.click("#facts summary")
    return tab


def settled(tab):
    for _ in range(2):
        tab.evaluate("new Promise(requestAnimationFrame).then(() => drawing).then(() => 0)")
    return tab


def column(tab, number):
    return tab.locator(f"tr.fact:visible td:nth-child({number})").all_inner_texts()


def hover(tab, mark):
    """Point at the middle of something that is drawn, and return the lines of the readout."""
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return readout(tab)


def readout(tab):
    return tab.locator(".readout:visible > *").all_text_contents()


def test_it_shows_the_main_results_folds_the_rest_and_holds_its_files(visit, built_page):
    tab = visit(built_page)
    shown = tab.evaluate(
        "[...document.querySelectorAll('body > [id]:not(script, svg)')].map((node) => node.id)"
    )
    assert shown[:4] == ["verdicts", "findings", "figure-curves", "table"]
    assert shown[4:] == ["what-was-run", "more-figures", "more", "warnings", "files", "settings", "glossary"]
    assert tab.locator("table:visible").count() == 2 and tab.inner_text("#table td") == "1 [0, 2]"
    assert tab.inner_text("#warnings .count") == "2"
    assert tab.locator("#verdicts td").first.inner_text() == tab.inner_text("#findings li") == MARKUP
    assert tab.locator(".js-plotly-plot").count() == 1
    tab.click("#more-figures summary")
    assert hover(settled(tab), tab.locator("#figure-rows .point").last) == [ARMS[1], " 4.00 [3.00, 5.00]"]

    # Every link gives its file from the page alone.
    names = set()
    for link in settled(tab).locator("a").all():
        with tab.expect_download() as download:
            link.click()
        names.add(download.value.suggested_filename)
        assert (
            download.value.path().read_bytes()
            == (built_page.parent / download.value.suggested_filename).read_bytes()
        )
    assert names == {path.name for path in built_page.parent.iterdir()} - {"report.html", "numbers.csv"}


def test_a_wide_table_fits_any_window_and_breaks_no_word(visit, built_page):
    tab = visit(built_page)
    tab.click("#more summary")
    lines = "(cell) => { const all = new Range(); all.selectNodeContents(cell); return all.getClientRects().length; }"
    for width, media in [(1000, "screen"), (720, "screen"), (390, "screen"), (680, "print")]:
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(media=media)
        assert settled(tab).evaluate(CUT_OFF) == []
        assert tab.locator("#more td").nth(1).evaluate(lines) == 1


def test_hover_reaches_every_step_and_every_curve(visit, built_page):
    tab = visit(built_page)
    plot = tab.locator("#figure-curves .plot")
    assert plot.locator(".js-fill").count() == 1  # only the grey curve has a band
    plot.click()
    start = int(readout(tab)[0].removeprefix("step: "))
    for step in range(start + 1, start + 6):
        tab.keyboard.press("ArrowRight")
        value = f"{step / 100:.2f} [{step / 100 - 1:.2f}, {step / 100 + 1:.2f}]"
        assert readout(tab)[:3] == [f"step: {step}", f"{ARMS[0]} {value}", f"{ARMS[1]} {value}"]
    points = plot.locator(".point").all()
    assert points[0].bounding_box()["x"] + 9 < points[1].bounding_box()["x"]
    for name, point in zip(ARMS[:2], points, strict=True):
        assert any(
            line.startswith(f"{name}, {LANDMARK}") and "9.00 [8.00, 10.00]" in line
            for line in hover(tab, point)
        )
    tab.locator("#figure-curves .legend button").first.click()
    plot.hover()
    assert ARMS[0] not in "".join(readout(settled(tab))) and plot.locator(".point").count() == 1


def test_no_two_coloured_bands_overlap_and_every_curve_keeps_an_interval():
    first, second, band, *_ = chart_figure(CHART).axes[0].collections
    bars = [{segment[0, 0] for segment in drawn.get_segments()} for drawn in (first, second)]
    assert all(bars) and not bars[0] & bars[1] and band.get_facecolor()[0, :3] == pytest.approx(0x77 / 255)


def test_a_swipe_on_a_chart_scrolls_a_phone_and_a_tap_reads_it(visit, built_page):
    tab = visit(built_page, viewport={"width": 390, "height": 700}, has_touch=True, is_mobile=True)
    plot = tab.locator("#figure-curves .plot")
    plot.tap()
    assert readout(tab)[0].startswith("step: ")
    box, before = plot.bounding_box(), tab.evaluate("scrollY")
    screen = tab.context.new_cdp_session(tab)
    for kind, up in [("touchStart", 0), *(("touchMove", up) for up in range(20, 140, 20))]:
        finger = {"x": box["x"] + 200, "y": box["y"] + 150 - up}
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.wait_for_function("(before) => scrollY > before + 50", arg=before)


def test_the_facts_can_be_sorted_and_searched_and_back_keeps_the_filters(log, facts):
    change = (log.logprob[-1] - log.logprob[0]).reshape(32, 3).mean(1)
    for expected in (np.argsort(change), np.argsort(-change)):
        facts.click("#columns th:has-text('change')")
        assert list(map(int, column(facts, 1))) == expected.tolist()
    facts.click("#columns th:has-text('fact')")
    assert list(map(int, column(facts, 1))) == list(range(32))

    # A search takes words in any order, and the arm apart.
    for query, arm, expected in [
        ("12", "", [12]),
        ("crossing ZEBRA", "", [0]),
        ("$5 costs", "", [0]),
        ("once", "", [1]),
        ("once", "once", []),
        ("", "once", range(8, 16)),
        ("", "", range(32)),
    ]:
        facts.fill("#search", query)
        facts.select_option("#arm", arm)
        assert sorted(map(int, column(facts, 1))) == list(expected)
    assert facts.inner_text("#count") == "32 of 32 facts"

    facts.fill("#search", "passage")
    facts.select_option("#arm", "once")
    facts.goto("about:blank")
    facts.go_back()
    facts.locator("#count", has_text="8 of 32").wait_for(state="attached")
    assert facts.input_value("#arm") == "once" and facts.locator("tr.fact:not([hidden])").count() == 8


def test_a_fact_shows_its_text_and_replies_as_text_its_curve_and_the_pick_at_every_step(log, facts):
    facts.click("tr.fact:has-text('costs $5') button")
    assert MARKUP in facts.inner_text("#rows") and "<u>Zébra</u>" in facts.inner_text(".detail")
    step, value = hover(settled(facts), facts.locator(".detail .js-line"))
    assert step == "step: 20" and f"{log.logprob[20, :3].mean():.2f}" in value
    assert facts.locator(".choice").all_inner_texts() == [c for p in log.probes[:3] for c in p.choices]
    facts.focus(".slider input")
    for row in range(40, -1, -1):
        assert facts.inner_text(".slider output").endswith(f" {row}")
        expected = []
        for number, probe in enumerate(log.probes[:3]):
            if number > 0 or row not in (7, 9):  # a tie, and a missing score
                pick = probe.choices[log.choice_logprob[row, 8 * number : 8 * number + 8].argmax()]
                expected.append([pick, pick == probe.target])
        marked = facts.locator(".choice.right, .choice.wrong")
        assert (
            marked.evaluate_all("(all) => all.map((n) => [n.textContent, n.matches('.right')])") == expected
        )
        facts.keyboard.press("ArrowLeft")
    facts.click("[aria-label='Later step']")
    assert facts.inner_text(".slider output").endswith(" 1")

    replies = facts.locator(".replies").first
    assert replies.locator("dt").all_text_contents() == [f"from step {step}" for step in (0, 20, 40)]
    assert replies.locator(".wrong").all_text_contents() == ["the", f"{MARKUP}\\x1b\\u202e"]
    assert replies.locator(".right").all_text_contents() == [log.replies.texts[2, 0].strip()]
    assert not replies.locator("img").count()


def test_nothing_is_cut_off_in_a_narrow_dark_window(facts):
    facts.click("tr.fact button")
    facts.set_viewport_size({"width": 390, "height": 800})
    facts.emulate_media(color_scheme="dark")
    facts.evaluate("document.querySelectorAll('details').forEach((part) => (part.open = true))")
    assert (
        settled(facts).evaluate(CUT_OFF) == []
        and facts.evaluate("document.documentElement.scrollWidth") <= 390
    )
    assert facts.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 22, 22)"


def test_a_print_has_everything_at_full_size_and_in_dark_ink(facts):
    facts.emulate_media(color_scheme="dark")
    facts.click("tr.fact button")
    # Printing lays the page out for the paper, and gives charts no time to be drawn again.
    settled(facts).evaluate("drawing = new Promise(() => {}); dispatchEvent(new Event('beforeprint'))")
    facts.set_viewport_size({"width": 680, "height": 1000})  # A4 less its margins
    facts.emulate_media(media="print")
    assert facts.locator("figure img:visible").count() == facts.locator("figure").count() > 3
    assert facts.evaluate(CUT_OFF) == [] and facts.evaluate("document.documentElement.scrollWidth") <= 680
    assert facts.locator("details table:visible").count() == facts.locator("details table").count()
    assert facts.evaluate(
        "[...document.querySelectorAll('.text div')].every((n) => n.scrollHeight <= n.clientHeight)"
    )
    line = facts.locator(".detail .js-line").bounding_box()
    assert 500 < line["x"] + line["width"] < 680
    ink = facts.locator(".detail .xtick text").first.evaluate("(node) => getComputedStyle(node).fill")
    assert max(map(int, re.findall(r"\d+", ink))) < 80
    assert facts.locator(".detail .plot").evaluate("(node) => getComputedStyle(node).filter") == "none"
    assert facts.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    facts.evaluate("dispatchEvent(new Event('afterprint'))")
    assert facts.locator("details[open]").count() == 1
