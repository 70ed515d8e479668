"""Starts `lanescope view`, and asks it things, on loopback."""

import contextlib
import http.client
import json
import subprocess
import urllib.parse

import pytest

from .harness import LANESCOPE, environment


class Viewer:
    def __init__(self, *arguments, cache, env=None, **options):
        self.process = subprocess.Popen(
            [LANESCOPE, "view", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=environment(**{"XDG_CACHE_HOME": str(cache), "BROWSER": "true", **(env or {})}),
            **options,
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        address = urllib.parse.urlsplit(self.url)
        self.port, self.token = address.port, address.query.removeprefix("token=")

    def stop(self):
        """Returns what it wrote to stderr."""
        self.process.kill()
        return self.process.communicate()[1]

    def request(self, target, body=None, method=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), target, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def target(self, route, **parameters):
        return f"/api/{route}?{urllib.parse.urlencode({'token': self.token, **parameters})}"

    def ask(self, route, body=None, **parameters):
        status, answer = self.request(self.target(route, **parameters), body)
        assert status == 200, answer
        return json.loads(answer)


@pytest.fixture
def view(tmp_path):
    """Starts viewers, which end with the test."""
    viewers = []

    def view(*arguments, **options):
        viewers.append(Viewer(*arguments, cache=tmp_path / "cache", **options))
        return viewers[-1]

    yield view
    for viewer in viewers:
        viewer.process.kill()
        viewer.process.wait()
