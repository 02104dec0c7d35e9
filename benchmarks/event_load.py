"""Closed-loop load generator for a local server, with an optional event write per request."""

import asyncio
import json
import os
import random
import re
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

CONNECTION_COUNT = 16


class ListCost(NamedTuple):
    seconds: float
    cpu_seconds: float  # server CPU time, which is less sensitive to machine load


def read_cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def run_connection(port, users, items, deadline, rng):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def send_request(line, body=""):
        headers = (
            f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        )
        writer.write(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        content = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        assert head.startswith(b"HTTP/1.1 200") and b'"stale"' not in content, content

    list_count = 0
    while time.perf_counter() < deadline:
        user = rng.choice(users)
        if items:
            event = {"user": user, "item": rng.choice(items)}
            await send_request("POST /events", json.dumps({"events": [event]}))
        await send_request(f"GET /recommend?k=10&user={quote(str(user))}")
        list_count += 1
    writer.close()
    return list_count


def measure_list_cost(server, users, items, seconds):
    """Measures the cost of recommendation requests to `server` for `seconds` seconds.

    If `items` is not empty, each request is preceded by posting an event for the same user.
    """

    async def run_connections():
        return await asyncio.gather(
            *(
                run_connection(server.port, users, items, start + seconds, random.Random())
                for _ in range(CONNECTION_COUNT)
            )
        )

    start, cpu_start = time.perf_counter(), read_cpu_seconds(server.process.pid)
    list_count = sum(asyncio.run(run_connections()))
    cpu_seconds = read_cpu_seconds(server.process.pid) - cpu_start
    return ListCost((time.perf_counter() - start) / list_count, cpu_seconds / list_count)
