"""Names from a model stay text, wherever a report goes."""

import ast
import re
import shutil
from html.parser import HTMLParser

import pytest

import nxrt
from tests.tools import models

TAGS = {
    *("a", "b", "details", "div", "pre", "span", "style", "summary"),
    *("table", "tbody", "td", "th", "thead", "tr", "g", "path", "rect", "svg", "text", "title"),
}
QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def reports():
    small, large = (models.with_hostile_names(x) for x in (models.mixed(), models.chain(150)))
    explained = nxrt.explain(small, claim="all")
    return [
        explained,
        explained.partitions[0],
        explained.partitions[0].steps[0],
        nxrt.explain(large),
        nxrt.profile(small, threads=1, runs=1, claim="all"),
        nxrt.check(small, claim="all"),
        nxrt.bench(small, dims={models.HOSTILE: [2, 9]}, threads=1, seconds=0.01, claim="all"),
    ]


class Collector(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_in_html(reports):
    for report in reports:
        parsed = Collector(report._repr_html_())
        assert parsed.tags <= TAGS and not parsed.attributes & {"onerror", "src"}
        assert "<img src=x onerror=alert(1)>\"'&$x$[/][bold]\\x1b" in parsed.text
        assert not set(parsed.text) & {"\x1b", "\u202e"}


def test_each_link_has_a_target(reports):
    for report in reports:
        page = report._repr_html_()
        assert set(re.findall('href="#([^"]*)"', page)) <= set(re.findall(' id="([^"]*)"', page))


def test_in_a_terminal(reports, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    for report in reports:
        assert "[/][bold]\\x1b[31m\\u202e\\nimport os" in str(report)
        assert all(line.isprintable() for line in str(report).split("\n"))


def test_in_generated_source():
    for model in (models.mixed(), models.layer()):
        partitions = nxrt.explain(models.with_hostile_names(model), claim="all").partitions
        sources = [step.source for partition in partitions for step in partition.steps]
        assert sources and all(ast.parse(x) and "onerror" not in x for x in sources)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_in_a_browser(reports, scheme, tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        page, events = browser.new_page(color_scheme=scheme), []
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: (events.append("dialog"), dialog.dismiss()))

        def show(report):
            path = tmp_path / f"{id(report)}.html"
            report.save(path)
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            events.clear()
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        for report in reports:
            show(report)
            assert "<img src=x" in page.inner_text("body")

        show(nxrt.profile(models.layer(), threads=1, runs=1))
        assert not page.locator("pre:visible").count()
        page.get_by_role("link", name="matmul 1×8×16").first.click()
        assert "in memory because" in page.locator("pre:visible").first.inner_text()

        large = nxrt.explain(models.chain(2000))
        show(large)
        assert page.evaluate("document.body.scrollHeight") < 1500
        ink = page.locator("svg text").first.evaluate("text => getComputedStyle(text).fill")
        assert ink == {"light": "rgb(0, 0, 0)", "dark": "rgb(255, 255, 255)"}[scheme]
        nodes = page.locator("svg g:visible")
        assert (page.locator("svg g").count(), nodes.count()) == (2000, 0)
        page.locator("svg a").first.click()
        assert 0 < nodes.count() <= 140
        overflowing = """groups => groups.filter(g =>
            g.querySelector("text").getBBox().width > g.querySelector("rect").getBBox().width
        ).length"""
        assert nodes.evaluate_all(overflowing) == 0
