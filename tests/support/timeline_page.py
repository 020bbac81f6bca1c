"""Using `kvplane ui` in a browser."""

from urllib.parse import parse_qsl, urlsplit

from support.processes import Process

WAIT_MS = 60_000

_ALL_LANES = """async selector => {
    const scroller = document.getElementById("scroller"), found = new Map();
    for (let top = 0; top < scroller.scrollHeight; top += scroller.clientHeight) {
        scroller.scrollTop = top;
        await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
        for (const lane of document.querySelectorAll(".lane"))
            found.set(lane.dataset.id, lane.querySelector(selector)?.textContent);
    }
    return Object.fromEntries(found);
}"""


def start_ui(processes):
    ui = processes.start(Process, "ui", "--db", processes.db, "--port", 0)
    ui.home = ui.wait_for(r"is at (\S+)\n")[1]
    return ui


def settled(page):
    page.wait_for_selector("body[aria-busy=false]")


def box(page, selector):
    """The page draws again at each change, so an element is found and measured at once."""
    return page.evaluate(
        "s => document.querySelector(s).getBoundingClientRect().toJSON()", selector
    )


def search(page, words):
    page.fill("#search", words)
    page.press("#search", "Enter")


def view(page):
    settled(page)
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def lanes(page, cell=".id"):
    """The text of one cell of each lane, by id. Only lanes in sight are drawn, so it scrolls."""
    settled(page)
    return page.evaluate(_ALL_LANES, cell)
