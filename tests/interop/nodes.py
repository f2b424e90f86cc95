"""Starts processes for the tests: Braid nodes, and any program that logs when it is ready."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis

TIMEOUT_SECONDS = 60
PASSWORD = "open sésame"


def wait_until(description: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"{description}: timed out after {TIMEOUT_SECONDS} s"
        time.sleep(0.05)


def fetch_text(url: str | urllib.request.Request) -> str:
    """Returns the response body, or an empty string on a connection or HTTP error."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
            return str(response.read().decode())
    except OSError:
        return ""


@contextmanager
def start_process(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Kills the process when the block exits, and prints its output if the block raised."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("BRAID_")}
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        yield process
    except BaseException:
        print(log.read_text(), file=sys.stderr)
        raise
    finally:
        process.kill()
        process.wait()


@contextmanager
def run_program(command: list[str], ready_text: str) -> Iterator[Callable[[], str]]:
    """Waits for `ready_text`, yields an output reader, and sends SIGINT when the block exits."""
    with tempfile.NamedTemporaryFile() as log, start_process(command, Path(log.name)) as process:
        output = Path(log.name).read_text
        wait_until(f"{command[0]} to start", lambda: process.poll() or ready_text in output())
        assert process.poll() is None, f"{command[0]} exited during startup"
        yield output
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 0, f"{command[0]} exited with an error on SIGINT"


def reserve_port(stack: ExitStack) -> int:
    # A socket that is bound but not listening reserves the port for the child process.
    reservation = stack.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return int(reservation.getsockname()[1])


class Cluster:
    """Three storage nodes and an edge, named "1", "2", "3" and "edge", with a password."""

    def __init__(self, braid: str, stack: ExitStack) -> None:
        self.braid, self.stack = braid, stack
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.password_file = self.directory / "password"
        self.password_file.write_text(f"{PASSWORD}\n", encoding="utf-8")
        names = ("1", "2", "3", "edge")
        self.resp, self.http, self.peer = (
            {name: f"127.0.0.1:{reserve_port(stack)}" for name in names} for _ in range(3)
        )
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.start(*names)

    def start(self, *names: str) -> None:
        peers = ",".join(
            f"{name}={address}" for name, address in self.peer.items() if name != "edge"
        )
        for name in names:
            command = [self.braid, "serve", "--edge" if name == "edge" else f"--node-id={name}"]
            command += [f"--data-dir={self.directory / name}", f"--peers={peers}"]
            command += [f"--resp={self.resp[name]}", f"--http={self.http[name]}"]
            command += [f"--password-file={self.password_file}"]
            log = self.directory / f"{name}.log"
            self.processes[name] = self.stack.enter_context(start_process(command, log))
        urls = [f"http://{self.http[name]}/readyz" for name in names]
        wait_until("the nodes to be ready", lambda: all(map(fetch_text, urls)))

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    def connect(self, name: str) -> redis.Redis:
        client = redis.Redis.from_url(
            f"redis://{self.resp[name]}", password=PASSWORD, socket_timeout=TIMEOUT_SECONDS
        )
        self.stack.enter_context(client)
        return client
