"""A server and its load: server.py uvicorn|uvloop|middleware|marked

Most requests are quick. Some await a slow upstream, some block the event loop, and some hold a lock in the
thread pool. Each line that a test looks for ends in a comment that names it.
"""

import asyncio
import concurrent.futures
import socket
import subprocess
import sys
import threading
import time

import lanescope

REQUESTS = 120
lock = threading.Lock()


def refresh_token():
    time.sleep(0.3)  # blocks the loop


async def fetch_upstream(number):
    await asyncio.sleep(1.5 if number % 40 == 7 else 0.002)  # awaits the upstream


def rebuild_cache():
    time.sleep(0.3)  # holds the lock


def look_up(number):
    with lock:
        if number % 40 == 30:
            rebuild_cache()


async def answer(number):
    if number % 40 == 18:
        refresh_token()
    await fetch_upstream(number)
    await asyncio.to_thread(look_up, number)


async def application(scope, receive, send):
    number = int(scope["path"][1:])
    if sys.argv[1] == "middleware":
        with lanescope.region("request"):
            await asyncio.ensure_future(answer(number))
    else:
        await answer(number)
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


async def answer_connection(reader, writer):
    request = await reader.readuntil(b"\r\n\r\n")
    with lanescope.region("request"):
        await answer(int(request.split()[1][1:]))
    writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
    writer.close()


async def serve():
    listener = socket.create_server(("127.0.0.1", 0))
    load = [sys.executable, __file__, "load", str(listener.getsockname()[1])]
    if sys.argv[1] == "marked":
        async with await asyncio.start_server(answer_connection, sock=listener):
            await asyncio.to_thread(subprocess.run, load, check=True)
        return
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(application, lifespan="off", log_level="error"))
    serving = asyncio.ensure_future(server.serve([listener]))
    await asyncio.to_thread(subprocess.run, load, check=True)
    server.should_exit = True
    await serving


def ask(number):
    with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as connection:
        connection.sendall(b"GET /%d HTTP/1.1\r\nHost: test\r\n\r\n" % number)
        assert connection.recv(100).startswith(b"HTTP/1.1 204")


if sys.argv[1] == "load":
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(REQUESTS)))
elif sys.argv[1] == "uvloop":
    import uvloop

    uvloop.run(serve())
else:
    asyncio.run(serve())
