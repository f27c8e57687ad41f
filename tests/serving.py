"""`kvpass serve` in a process of its own."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from urllib.parse import urlsplit

import httpx2
import openai

KEY = "a-key"


class Server:
    def __init__(self, model, *flags, module="kvpass"):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [
            sys.executable,
            "-m",
            module,
            "serve",
            model,
            "--port=0",
            "--name=tiny",
            "--threads=1",
            "--json",
        ]
        self.process = subprocess.Popen(
            [*command, f"--api-key={KEY}", *flags], stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        line = self.process.stdout.readline()
        assert line, self.log()
        self.url = json.loads(line)["url"]
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0, timeout=120)
        self.http = httpx2.Client(
            base_url=self.url.removesuffix("/v1"), headers={"Authorization": f"Bearer {KEY}"}, timeout=120
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.process.kill()
        self.process.communicate()
        self._log.close()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def metric(self, name):
        return float(
            re.search(rf"^kvpass_{re.escape(name)} (.+)$", self.http.get("/metrics").text, re.MULTILINE)[1]
        )

    def wait_until(self, name, holds):
        deadline = time.monotonic() + 60
        while not holds(value := self.metric(name)):
            assert time.monotonic() < deadline, f"{name} is {value}"
            time.sleep(0.01)

    def send(self, body):
        """Returns the connection, for the test to drop."""
        data, place = json.dumps(body).encode(), urlsplit(self.url)
        connection = socket.create_connection((place.hostname, place.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection
