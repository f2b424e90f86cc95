"""Tests the web console in headless Chromium. with_chromium.py runs it."""

import re
from contextlib import ExitStack
from typing import Any

from playwright.sync_api import Browser, Locator, Page, expect

from nodes import PASSWORD, Cluster, wait_until

KEY = """<img src=x onerror="document.title='oops'">/../?a=%41&b#c"""
GROUP = "</td><script>alert(1)</script>"
CONSUMER = "<b>青队</b>"
VALUE = "<i>&amp;</i>"


class Console:
    """The console page, served by an edge."""

    def __init__(self, page: Page, cluster: Cluster) -> None:
        self.page, self.cluster = page, cluster
        self.client: Any = cluster.connect("edge")
        self.url = f"http://{cluster.http['edge']}/"

    def sign_in(self, user: str, password: str) -> None:
        self.page.get_by_label("User name").fill(user)
        self.page.get_by_label("Password").fill(password)
        self.page.get_by_role("button", name="Sign in").click()

    def open_stream(self, stream: str) -> None:
        self.page.get_by_role("link", name="Braid", exact=True).click()
        self.page.locator("#streams").get_by_role("link", name=stream, exact=True).click()

    def get_cells(self, card: str) -> Locator:
        return self.page.locator(f"#{card} td")


def data_requires_password(console: Console) -> None:
    response = console.page.goto(console.url)
    assert response and "default-src 'none'" in response.headers["content-security-policy"]
    console.sign_in("", "a guess")
    expect(console.page.locator("#refusal")).to_contain_text("Wrong")
    console.sign_in("", PASSWORD)
    expect(console.page.locator("#streams")).to_contain_text("No streams yet")
    console.page.reload()
    expect(console.page.locator("#health")).to_have_text("Healthy")
    expect(console.page.locator("#cluster")).to_contain_text("seen from an edge")


def markup_is_escaped_in_all_views(console: Console) -> None:
    for index in range(1, 6):
        console.client.xadd(KEY, {VALUE: VALUE, "raw": b"\x1b\xff"}, id=f"{index}-1")
    console.client.xgroup_create(KEY, GROUP, "0")
    console.client.execute_command(
        "BRAID.GROUP", KEY, GROUP, "MAX-DELIVERIES", 3, "DEAD-LETTER", VALUE
    )
    console.client.xreadgroup(GROUP, CONSUMER, {KEY: ">"}, count=2)
    console.client.execute_command("XNACK", KEY, GROUP, "FATAL", "IDS", 1, "1-1")
    console.client.xdel(KEY, "4-1")
    elements = console.page.locator("main :is(img, script, i, td b), #trail img")

    console.open_stream(KEY)
    expect(console.page.locator("#tail li").first).to_contain_text(
        rf"5-1{VALUE} {VALUE} raw \x1B\xFF"
    )
    expect(console.get_cells("groups")).to_have_text([GROUP, "2", "1", "1", "2-1", VALUE])
    expect(console.page.locator("#partitions tbody tr")).to_have_count(3)
    expect(elements).to_have_count(0)

    console.page.get_by_role("link", name=GROUP).click()
    expect(console.get_cells("consumers").first).to_have_text(CONSUMER)
    expect(console.get_cells("pending")).to_have_text(["2-1", CONSUMER, re.compile(r"\d"), "1"])
    expect(console.page.locator("#letters li")).to_contain_text(f"braid-group {GROUP} braid-id 1-1")
    expect(console.page).to_have_title(f"{GROUP} · {KEY} · Braid")
    expect(elements).to_have_count(0)


def tail_is_live_and_bounded(console: Console) -> None:
    console.client.xadd("busy", {"n": "first"})
    console.open_stream("busy")
    rows = console.page.locator("#tail li")
    expect(rows).to_contain_text(["n first"])
    for burst in range(5):
        pipeline = console.client.pipeline(transaction=False)
        for index in range(1000):
            pipeline.xadd("busy", {"n": f"{burst}.{index}"})
        pipeline.execute()
        expect(rows.first).to_contain_text(f"n {burst}.999")
    expect(rows).to_have_count(200)
    expect(console.page.locator("#tail .skipped").first).to_be_attached()
    expect(console.page.locator("#traffic .line")).to_have_attribute("d", re.compile(r",(?!100)"))

    console.client.delete("busy")
    expect(console.page.locator("#traffic .problem")).to_have_text("No such key.")
    console.client.xadd("busy", {"n": "again"}, id="1-1")
    expect(rows).to_have_text([re.compile("n again")])


def ring_shows_failover(console: Console) -> None:
    console.page.goto(f"{console.url}#/")
    leaders = console.page.locator("#shards .node")
    expect(leaders).to_have_text([re.compile(r"node \d")] * 3)
    target_node = leaders.first.inner_text()[-1]
    console.cluster.kill(target_node)
    expect(console.page.locator("#health")).to_have_text("1 of 3 nodes down")
    expect(leaders).to_have_text([re.compile(f"node [^{target_node}]")] * 3)
    expect(console.page.locator(".disc.down title")).to_have_text(f"Node {target_node}, down")
    expect(console.page.locator("#changes")).to_contain_text("now leads shard 0")
    console.cluster.start(target_node)
    expect(console.page.locator("#changes")).to_contain_text(f"Node {target_node} is back")


def page_reconnects_after_node_restart(console: Console) -> None:
    console.cluster.kill("edge")
    expect(console.page.locator("#link")).to_have_text("Reconnecting…")
    console.cluster.connect("1").xadd("meanwhile", {"n": 1})
    console.cluster.start("edge")
    expect(console.page.locator("#streams")).to_contain_text("meanwhile")
    expect(console.page.locator("#link")).to_have_text("Live")


def stream_list_is_paginated_and_filtered(console: Console) -> None:
    pipeline = console.client.pipeline(transaction=False)
    for index in range(120):
        pipeline.xadd(f"room:{index}", {"n": 1})
    pipeline.execute()
    names = console.page.locator("#streams a")
    console.page.get_by_label("Filter").fill("room:")
    expect(names).to_have_text([re.compile("^room:")] * 100)
    console.page.get_by_role("button", name="Next page").click()
    expect(names).to_have_count(20)
    console.page.get_by_label("Filter").fill("")


def page_fits_narrow_viewport(console: Console) -> None:
    console.page.set_viewport_size({"width": 360, "height": 640})
    assert console.page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def read_only_user_sees_cluster_and_permitted_streams(console: Console) -> None:
    console.client.execute_command("ACL", "SETUSER", "ann", "on", ">secret", "~busy", "+@read")
    console.page.get_by_role("button", name="Sign out").click()
    expect(console.page.locator("main")).to_be_empty()
    console.sign_in("ann", "secret")
    expect(console.page.locator("#streams a")).to_have_text(["busy"])
    expect(console.page.locator("#cluster")).to_contain_text("seen from an edge")
    console.page.goto(f"{console.url}#/?key=meanwhile")
    wait_until(
        "every card to show an error",
        lambda: console.page.locator("main .problem:visible").count() == 4,
    )
    expect(console.page.locator("#tail li")).to_have_count(0)
    console.client.execute_command("ACL", "DELUSER", "ann")
    expect(console.page.locator("#login")).to_be_visible()


def check_console(browser: Browser, braid: str) -> None:
    page = browser.new_page()
    messages: list[str] = []
    requested: set[str] = set()
    page.on("pageerror", lambda error: messages.append(str(error)))
    page.on("console", lambda message: messages.append(message.text))
    page.on("request", lambda request: requested.add(request.url))
    with ExitStack() as stack:
        console = Console(page, Cluster(braid, stack))
        for check in (
            data_requires_password,
            markup_is_escaped_in_all_views,
            tail_is_live_and_bounded,
            ring_shows_failover,
            page_reconnects_after_node_restart,
            stream_list_is_paginated_and_filtered,
            page_fits_narrow_viewport,
            read_only_user_sees_cluster_and_permitted_streams,
        ):
            check(console)
            print(f"ok: console: {check.__name__}", flush=True)
        page.close()
    # Chromium logs each failed request. Any other message is an error or a CSP violation.
    assert all(text.startswith("Failed to load resource") for text in messages), messages
    assert all(url.startswith(console.url) for url in requested), requested
