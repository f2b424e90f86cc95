"""Tests the live match example, cross-origin protection and the console, in Chromium.

Usage: with_chromium.py BRAID_PROGRAM LIVE_MATCH_PROGRAM
"""

import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import redis
from playwright.sync_api import Page, expect, sync_playwright

from nodes import TIMEOUT_SECONDS, reserve_port, run_program, wait_until
from with_console import check_console

CHINESE = "青队10号中场抢断，一脚远射稍稍高出横梁！"
MARKUP = """<b>Come on Teal!</b> <img src=x onerror="document.title='oops'"> &amp; good luck."""
ATTEMPTS = Path(__file__).with_name("chromium_attempts.js")


def get_page_entries(page: Page) -> list[list[str]]:
    """Returns the ID and text of each entry on the page, oldest first."""
    read = "items => items.map(it => [it.dataset.id, it.querySelector('.text').textContent])"
    return list(reversed(page.locator("#entries li").evaluate_all(read)))


def wait_for_more_entries(page: Page, count: int) -> None:
    expected_count = len(get_page_entries(page)) + count
    wait_until(f"{count} more entries", lambda: len(get_page_entries(page)) >= expected_count)


def get_connected_node(page: Page) -> str:
    expect(page.locator("#status")).to_contain_text("Live from node")
    return page.locator("#status").inner_text().split()[-1]


def parse_process_ids(output: str) -> dict[str, int]:
    return {node: int(pid) for node, pid in re.findall(r"Node (\d) is process (\d+)", output)}


class Match:
    """The running example, accessed with the page's token."""

    def __init__(self, page: Page, output: Callable[[], str]) -> None:
        self.page, self.output = page, output
        self.url: str = re.findall(r"Open (\S+)", output())[0]
        self.session = page.request.post(f"{self.url}session").json()

    def get_address(self, node: str) -> str:
        return str(self.session["nodes"][int(node) - 1])

    def read_entries(self, node: str) -> list[dict[str, str]]:
        url = f"{self.get_address(node)}/v1/streams/{self.session['stream']}/entries"
        response = self.page.request.get(
            url, params={"token": self.session["token"], "count": 1000}
        )
        assert response.ok, response.text()
        return [{"id": item["id"], **dict(item["fields"])} for item in response.json()["entries"]]

    def check_page_against_stream(self) -> None:
        displayed = get_page_entries(self.page)
        stored = [
            [item["id"], item["text"]] for item in self.read_entries(get_connected_node(self.page))
        ]
        first = stored.index(displayed[0])
        assert displayed == stored[first : first + len(displayed)], (
            f"{displayed} is not a contiguous slice of {stored}"
        )


def page_shows_history_and_live_entries(match: Match) -> None:
    wait_until("some history", lambda: len(match.read_entries("1")) >= 9)
    history = [[item["id"], item["text"]] for item in match.read_entries("1")[-9:]]
    match.page.goto(match.url)
    wait_until(
        "the history", lambda: all(entry in get_page_entries(match.page) for entry in history)
    )
    wait_for_more_entries(match.page, 5)
    match.check_page_against_stream()
    expect(match.page.locator("[data-kind=advert]").first).to_be_visible()


def page_renders_chinese_and_escapes_markup(match: Match) -> None:
    for text in (CHINESE, MARKUP, """<script>alert("1–1")</script>"""):
        expect(match.page.locator(".text", has_text=text).first).to_be_visible()
    assert match.page.locator(".text *").count() == 0, "markup was parsed as HTML"
    assert match.page.title() == "Teal v Amber, live"


def page_fits_narrow_viewport(match: Match) -> None:
    assert match.page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def websocket_delivers_history_and_live_entries(match: Match) -> None:
    before = match.read_entries("2")
    match.page.add_script_tag(path=ATTEMPTS)
    arguments = {**match.session, "node": match.get_address("2"), "count": len(before) + 3}
    first, *entries = match.page.evaluate("it => subscribeFromStart(it)", arguments)
    assert first["type"] == "subscribed", first
    received = [{"id": item["id"], **dict(item["fields"])} for item in entries]
    assert received == match.read_entries("2")[: len(before) + 3], received


def failover_neither_loses_nor_duplicates_entries(match: Match) -> None:
    target_node, before = get_connected_node(match.page), get_page_entries(match.page)
    os.kill(parse_process_ids(match.output())[target_node], signal.SIGKILL)
    expect(match.page.locator("#status")).to_have_text(
        re.compile(f"Live from node [^{target_node}]")
    )
    wait_for_more_entries(match.page, 15)
    assert get_page_entries(match.page)[: len(before)] == before, "the page discarded its entries"
    match.check_page_against_stream()
    stored = match.read_entries(get_connected_node(match.page))
    for producer in ("commentator", "adverts"):
        numbers = [int(item["number"]) for item in stored if item["producer"] == producer]
        assert numbers == list(range(1, len(numbers) + 1)), f"{producer} wrote {numbers}"


def check_example(page: Page, braid: str, example: str) -> None:
    errors: list[Exception] = []
    page.on("pageerror", lambda error: errors.append(error))
    with run_program([example, "--braid", braid, "--pace-ms", "200"], "Ctrl-C") as output:
        match = Match(page, output)
        for check in (
            page_shows_history_and_live_entries,
            page_renders_chinese_and_escapes_markup,
            page_fits_narrow_viewport,
            websocket_delivers_history_and_live_entries,
            failover_neither_loses_nor_duplicates_entries,
        ):
            check(match)
            print(f"ok: {check.__name__}", flush=True)
        page.close()
        pids = parse_process_ids(output()).values()
    assert not errors, errors
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids), "a node outlived Ctrl-C"
    print("ok: sigint_stops_all_nodes")


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><link rel=icon href=data:,>")

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def run_single_node(braid: str, flags: list[str]) -> Iterator[dict[str, int]]:
    """Runs a node with only a data directory, ports and `flags` set. Yields the ports."""
    with ExitStack() as stack:
        command = [braid, "serve", "--data-dir", stack.enter_context(tempfile.TemporaryDirectory())]
        ports = {}
        for listener in ("http", "resp", "peer"):
            ports[listener] = reserve_port(stack)
            command += [f"--{listener}", f"127.0.0.1:{ports[listener]}"]
        stack.enter_context(run_program(command + flags, "serves RESP"))
        yield ports


def try_cross_origin_access(page: Page, braid: str, flags: list[str]) -> tuple[set[str], int]:
    """Returns the methods by which the page could read, and how many entries it added."""
    with (
        run_single_node(braid, flags) as ports,
        redis.Redis("127.0.0.1", ports["resp"], socket_timeout=TIMEOUT_SECONDS) as client,
    ):
        client.xadd("private", {"text": "for our eyes"})
        methods = {
            f"{method} on {listener}"
            for listener, port in ports.items()
            for method in page.evaluate("it => tryAccessMethods(it)", f"http://127.0.0.1:{port}")
        }
        length: Any = client.xlen("private")
        return methods, length - 1


def check_other_origin(page: Page, braid: str) -> None:
    failures: set[str] = set()
    page.on("requestfailed", lambda request: failures.add(str(request.failure)))
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{site.server_port}"
        page.goto(origin)
        site.shutdown()
    page.add_script_tag(path=ATTEMPTS)

    # Positive control: shows that the attempts succeed when the origin is allowed.
    outcome = try_cross_origin_access(page, braid, ["--allow-origin", origin])
    assert outcome == ({"fetch on http", "EventSource on http", "WebSocket on http"}, 1), outcome
    print("ok: allowed_origin_reads_and_writes_over_http_only")

    outcome = try_cross_origin_access(page, braid, [])
    assert outcome == (set(), 0), outcome
    unsent = [
        item for item in failures if re.search("REFUSED|UNSAFE_PORT|BLOCKED_BY_.*ACCESS", item)
    ]
    assert not unsent, f"an attempt never reached the node: {unsent}"
    print("ok: other_origins_are_rejected_by_default")


def main(braid: str, example: str) -> None:
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH"
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        # The page must load no external resource, so DNS resolution is disabled.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        check_example(browser.new_page(viewport={"width": 320, "height": 640}), braid, example)
        check_other_origin(browser.new_page(), braid)
        check_console(browser, braid)
        browser.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
