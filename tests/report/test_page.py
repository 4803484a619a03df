"""The page in real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from report_support import (
    HOSTILE_IDS,
    drill,
    eventful,
    hostile,
    launch_chromium,
    open_page,
    record,
    scored,
    verdict,
    watching,
    write_log,
)

from fedsafe_plugins.audit.report import write_page
from fedsafe_plugins.audit.text import visible

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch_chromium(playwright, CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Open the page of some rounds. It must raise no error, and request nothing."""
    trouble = []
    with browser.new_page(offline=True) as page:
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
        page.on("request", lambda sent: sent.url.endswith("report.html") or trouble.append(sent))

        def show(records, width=1200):
            page.set_viewport_size({"width": width, "height": 900})
            open_page(page, write_page(write_log(tmp_path, records)))
            return page

        show.trouble = trouble
        yield show
    assert trouble == []


def cell(page, rank, round):
    """Where a cell of the map is on the screen."""
    page.locator("#map").scroll_into_view_if_needed()
    return page.evaluate(
        """([rank, round]) => {
            const { xaxis, yaxis } = byId("map")._fullLayout;
            const { left, top } = byId("map").getBoundingClientRect();
            return [left + xaxis._offset + xaxis.l2p(round), top + yaxis._offset + yaxis.l2p(rank)];
        }""",
        [rank, round],
    )


def search(page, text):
    page.fill("#search", text)
    page.press("#search", "Enter")
    expect(page.locator("#client-id")).to_have_text(text)


def labels(page):
    return page.locator("#map .ytick text")


def lines(page, chart):
    return page.evaluate(
        """(chart) => {
            const traces = byId("client-charts").children[chart].lastChild.data;
            return Object.fromEntries(traces.map(({ name, x, y }) => [name, [x, y]]));
        }""",
        chart,
    )


def test_the_map_tells_every_status_apart(show):
    page = show(eventful())
    expect(labels(page)).to_have_text(["bad", "late", "good", "away"])
    cells = {
        (0, 1): "trust 0.00, flagged",
        (0, 4): "rejected by screening",
        (2, 1): "trust 1.00",
        (3, 1): "reply lost, no blame",
        (3, 3): "idle, no blame",
        (3, 2): "not sampled",
    }
    colours = set()
    for (rank, round), text in cells.items():
        x, y = cell(page, rank, round)
        colours.add(page.screenshot(clip={"x": x - 40, "y": y, "width": 1, "height": 1}))
        page.mouse.move(x, y)
        expect(page.locator("#tip")).to_contain_text(f"Round {round}: {text}")
    assert len(colours) == len(cells)


def test_scores_reasons_and_skips(show):
    page = show(eventful())
    assert lines(page, 1) == {
        "score": [[1, 2, 3, 5], [9, 9, 3, 8]],
        "threshold": [[1, 2, 3, 5], [2, 2, 2, 2]],
        "flagged": [[1, 2, 3, 5], [9, 9, 3, 8]],
    }
    expect(page.locator("#verdicts tbody tr").nth(1).locator("td")).to_have_text(
        ["4", "0.00", "rejected, excluded", "screening: 'w' holds NaN"]
    )
    expect(page.locator("#verdicts tr").last).to_contain_text("not excluded (monitor)")
    expect(page.locator("#skipped td")).to_have_text(
        ["2", "would have skipped", "fence: too few", "5", "skipped", "all were flagged"]
    )

    page.mouse.click(*cell(page, 2, 4))
    expect(page.locator("#client-id")).to_have_text("good")
    expect(page.locator("#client-facts")).to_contain_text("First seen in round 1, last in round 4")
    expect(page.locator("tr.chosen")).to_contain_text("0.70not flagged, 10% shareconnection 42")
    assert lines(page, 0)["trust"][0] == [1, 2, 4]

    search(page, "late")
    expect(page.locator("#client-charts h3")).to_have_text(["Trust", "operator: weight"])
    search(page, "away")
    expect(page.locator("#client-facts")).to_contain_text("never judged")
    expect(page.locator("#client-charts h3")).to_have_count(0)


def test_a_watched_client_is_explained_and_not_accused(show):
    page = show(watching())
    expect(page.locator("#blind-spots li").first).to_contain_text("see <b>backdoors</b>.")
    expect(page.locator(".tile:not(.alarm)", has_text="Replies watched")).to_contain_text("3")
    expect(page.locator("main")).to_contain_text("A watched client is unusual")
    colours = set()
    for rank, text in enumerate(["trust 0.00, flagged", "watched, no blame", "trust 1.00"]):
        x, y = cell(page, rank, 2)
        colours.add(page.screenshot(clip={"x": x - 40, "y": y, "width": 1, "height": 1}))
        page.mouse.move(x, y)
        expect(page.locator("#tip")).to_contain_text(text)
    assert len(colours) == 3

    # The map learns of a pointer's place a moment after it has moved.
    page.mouse.move(*cell(page, 1, 2))
    expect(page.locator("#tip")).to_contain_text("watched, no blame")
    page.mouse.click(*cell(page, 1, 2))
    expect(page.locator("#list [aria-current=true]")).to_have_text("oddwatched 2 of 3")
    expect(page.locator("tr.chosen")).to_contain_text("watched, 10% share")
    expect(page.locator("tr.chosen .signals")).to_have_text(
        "Signals of auto: direction 0.7, size 0.35"
    )
    expect(page.locator("#client .accused, #list [aria-current=true] .accused")).to_have_count(0)
    assert lines(page, 1)["flagged"] == [[], []]
    assert lines(page, 2)["direction"] == [[1, 2, 3], [0.2, 0.7, 0.8]]


def test_a_rounds_notes_are_shown_as_text(show):
    page = show([record(1, {"a": verdict()}) | {"notes": ["<b>krum</b> was left out"]}])
    expect(page.locator("#notes td")).to_have_text(["1", "<b>krum</b> was left out"])


def test_a_drill_comes_first(show):
    page = show(drill())
    assert page.title().startswith("DRILL")
    expect(page.locator("#drill")).to_be_in_viewport()
    expect(page.locator("#drill")).to_contain_text("flagged 1 of the 3 other replies")
    expect(page.locator("#drill li")).to_have_text(
        ["unseen: NOT CAUGHT (0 of 3 rounds)", "seen: caught in 2 of 3 rounds"]
    )


def test_hostile_text_stays_text_and_fits_a_phone(show):
    page = show(hostile())
    short = {visible(id_) for id_ in HOSTILE_IDS if len(visible(id_)) <= 21}
    assert {f"{id_} drilled" for id_ in short} <= set(labels(page).all_text_contents())
    assert len(set(labels(page).all_text_contents())) == len(HOSTILE_IDS)
    for id_ in HOSTILE_IDS[5:8]:
        search(page, id_)
        expect(page.locator("#verdicts bdi").first).to_have_text(id_)
        expect(page.locator("#skipped")).to_contain_text(id_)
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]

    page = show(hostile(), width=360)
    page.locator("#list button").last.click()
    expect(page.locator("#client-id")).to_contain_text("xb")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_policy_forbids_requests_and_other_scripts(show):
    page = show(eventful())
    refused = page.evaluate(
        """() => new Promise((resolve) => {
            const refused = [];
            document.addEventListener("securitypolicyviolation", ({ effectiveDirective }) => {
                if (refused.push(effectiveDirective) === 2) resolve(refused.sort());
            });
            fetch("data:,x").catch(() => {});
            document.body.append(element("script", {}, "window.hacked = 1"));
            setTimeout(resolve, 10000);
        })"""
    )
    assert refused == ["connect-src", "script-src-elem"]
    show.trouble.clear()


def test_many_clients_and_rounds_are_capped_and_all_can_be_found(show):
    def verdicts(number):
        ids = range(10 * number, 10 * number + 10)
        return {str(i): scored(float(i != 12345), i % 1000, f"about {i}") for i in ids}

    page = show([record(number, verdicts(number)) for number in range(1, 1501)])
    expect(page.locator("#map-note")).to_contain_text("Only the 40 most distrusted of 15,000")
    expect(page.locator("#map-note")).to_contain_text("worst of 2 rounds")
    expect(labels(page).first).to_have_text("12345")
    assert page.evaluate("byId('map').data[0].z[0].findIndex(Boolean)") == (1234 - 1) // 2
    page.select_option("#map-rows", "1000")
    expect(page.locator("#map-note")).to_contain_text("Only the 1,000 most")
    for id_ in (10, 5008, 5009, 15009):
        search(page, str(id_))
        expect(page.locator("#verdicts bdi")).to_have_text(f"about {id_}")
        assert lines(page, 1)["score"] == [[id_ // 10], [id_ % 1000]]


def test_zooming_in_names_the_rows(show):
    page = show([record(n, {f"c{i}": verdict() for i in range(100)}) for n in range(1, 11)])
    expect(labels(page).first).to_have_text("rank 1")
    page.mouse.move(*cell(page, 49.5, 2))
    page.mouse.down()
    page.mouse.move(*cell(page, 59.5, 8), steps=4)
    page.mouse.up()
    expect(labels(page)).to_have_text([f"c{i}" for i in range(50, 60)])
    page.click("#map-reset")
    expect(labels(page).first).to_have_text("rank 1")


def test_a_run_with_no_replies(show):
    page = show([record(1, {}, "monitor", "no replies came")])
    expect(page.locator("#map-note")).to_have_text("No client has replied yet.")
    expect(page.locator("#skipped h2")).to_have_text("Rounds that would have been skipped")
