"""Checks deploy/monitoring with a real Prometheus, and Braid with the exporter for Redis.

Usage: with_prometheus.py BRAID_PROGRAM DIRECTORY_OF_PROGRAMS
"""

import json
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nodes import PASSWORD, Cluster, fetch_text, reserve_port, start_process, wait_until

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"
ESCAPED_KEY = b'a "b"\\\n{c}\xff \xe9\x9d\x92'
ESCAPED_KEY_LABEL = 'a "b"%5C%0A{c}%FF 青'


def populate_streams(client: Any) -> None:
    """Creates a group with one pending entry and a lag of 3, which XINFO reports as null."""
    for index in range(1, 6):
        client.xadd("orders", {"n": index}, id=f"{index}-1")
    client.xgroup_create("orders", "packers", "0")
    client.xreadgroup("packers", "ann", {"orders": ">"}, count=1)
    client.xdel("orders", "3-1")
    assert client.xinfo_groups("orders")[0]["lag"] is None
    client.xadd(ESCAPED_KEY, {"n": 1})
    assert isinstance(client.pipeline(False).lpop("orders").execute(False)[0], Exception)


def alert_rules_pass_unit_tests(programs: Path) -> None:
    tests = MONITORING / "alerts.test.yml"
    subprocess.run([programs / "promtool", "test", "rules", tests], check=True)
    for alert in re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()):
        assert f"alertname: {alert}\n" in tests.read_text(), f"{alert} has no test"


def metrics_are_well_formed_and_documented(programs: Path, cluster: Cluster) -> None:
    request = urllib.request.Request(f"http://{cluster.http['1']}/metrics")
    request.add_header("Authorization", f"Bearer {PASSWORD}".encode().decode("latin-1"))
    text = fetch_text(request)
    subprocess.run([programs / "promtool", "check", "metrics"], input=text.encode(), check=True)
    served = set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE))
    documentation = (ROOT / "docs/operations/monitoring.md").read_text()
    assert served == set(re.findall(r"`((?:braid|process)_\w+)`", documentation)), served
    for name in re.findall(r"braid_\w+", (MONITORING / "alerts.yml").read_text()):
        assert name.removesuffix("_bucket") in served, f"an alert uses {name}, which is not served"


class Prometheus:
    """Runs the Compose profile's configuration with local addresses, paths and 1 s scrapes."""

    def __init__(self, programs: Path, cluster: Cluster) -> None:
        settings = (MONITORING / "prometheus.yml").read_text()
        settings = settings.replace(', "node4:6380", "node5:6380"', "").replace(": 5s", ": 1s")
        settings = settings.replace("/secrets/password", str(cluster.password_file))
        settings = settings.replace("alerts.yml", str(MONITORING / "alerts.yml"))
        settings = re.sub(r"(?:node)?(\d|edge):6380", lambda item: cluster.http[item[1]], settings)
        path = cluster.directory / "prometheus.yml"
        path.write_text(settings)
        self.address = f"127.0.0.1:{reserve_port(cluster.stack)}"
        command = [str(programs / "prometheus"), f"--config.file={path}"]
        command += [f"--storage.tsdb.path={cluster.directory / 'samples'}"]
        command += [f"--web.listen-address={self.address}"]
        cluster.stack.enter_context(start_process(command, cluster.directory / "prometheus.log"))

    def query_values(self, query: str) -> list[str]:
        response = fetch_text(
            f"http://{self.address}/api/v1/query?query={urllib.parse.quote(query)}"
        )
        return (
            [item["value"][1] for item in json.loads(response)["data"]["result"]]
            if response
            else []
        )

    def wait_for_values(self, query: str, *values: str) -> None:
        """Waits until `query` returns `values`, or any result if `values` is empty."""
        wait_until(
            query, lambda: (actual := self.query_values(query)) and values in ((), tuple(actual))
        )


def every_dashboard_panel_has_data(prometheus: Prometheus) -> None:
    prometheus.wait_for_values("sum(up)", "4")
    prometheus.wait_for_values('braid_group_lag_entries{stream="orders", group="packers"}', "3")
    prometheus.wait_for_values(
        f"braid_stream_entries{{stream={json.dumps(ESCAPED_KEY_LABEL)}}}", "1"
    )
    dashboard = json.loads((MONITORING / "grafana/dashboards/braid.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "1m").replace("$stream", ".*")
            prometheus.wait_for_values(query)


def node_failure_raises_alerts(prometheus: Prometheus, cluster: Cluster) -> None:
    cluster.kill("2")
    prometheus.wait_for_values('count(ALERTS{alertname=~"BraidNodeDown|BraidNodeCutOff"})', "2")
    prometheus.wait_for_values("count(braid_shard_leader != 0 != 2)", "9")
    prometheus.wait_for_values("sum(increase(braid_elections_won_total[1m])) > 0")


def redis_exporter_reports_streams_and_groups(programs: Path, cluster: Cluster) -> None:
    address = f"127.0.0.1:{reserve_port(cluster.stack)}"
    command = [str(programs / "prometheus-redis-exporter"), f"-web.listen-address={address}"]
    command += [f"-redis.addr={cluster.resp['edge']}", f"-redis.password={PASSWORD}"]
    with start_process([*command, "-check-streams=ord*"], cluster.directory / "exporter.log"):
        wait_until("the exporter", lambda: "redis_up 1" in fetch_text(f"http://{address}/metrics"))
        lines = fetch_text(f"http://{address}/metrics").splitlines()
    group = 'db="db0",group="packers",stream="orders"'
    for line in (
        'redis_exporter_last_scrape_error{err=""} 0',
        'redis_stream_length{db="db0",stream="orders"} 4',
        'redis_stream_groups{db="db0",stream="orders"} 1',
        'redis_stream_last_generated_id{db="db0",stream="orders"} 5',
        f"redis_stream_group_consumers{{{group}}} 1",
        f"redis_stream_group_last_delivered_id{{{group}}} 1",
        f"redis_stream_group_messages_pending{{{group}}} 1",
        f'redis_stream_group_consumer_messages_pending{{consumer="ann",{group}}} 1',
    ):
        assert line in lines, f"{line} is missing from {lines}"


def main(braid: str, programs: Path) -> None:
    with ExitStack() as stack:
        cluster = Cluster(braid, stack)
        prometheus = Prometheus(programs, cluster)
        populate_streams(cluster.connect("1"))
        checks: list[tuple[Any, ...]] = [
            (alert_rules_pass_unit_tests, programs),
            (metrics_are_well_formed_and_documented, programs, cluster),
            (redis_exporter_reports_streams_and_groups, programs, cluster),
            (every_dashboard_panel_has_data, prometheus),
            (node_failure_raises_alerts, prometheus, cluster),
        ]
        for check, *arguments in checks:
            check(*arguments)
            print(f"ok: {check.__name__}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
