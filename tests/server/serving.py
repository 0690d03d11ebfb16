"""The real server on loopback, in a thread, and the real client packages pointed at it."""

import threading
import time
from contextlib import contextmanager

import anthropic
import httpx
import openai

from minicpm_edge.server.listening import Server, listen
from minicpm_edge.server.state import ServerState
from tests.pairs import inside

HELLO = [{"role": "user", "content": "Hello"}]


class Served:
    def __init__(self, server, service, engine, log):
        self.service = service
        self.server, self.engine, self.log, self.url = server, engine, log, server.url
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=60)

    def until_running(self, count):
        deadline = time.monotonic() + 30
        while inside(self.engine, lambda scheduler: len(scheduler.admission.generations)) != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextmanager
def serving(engine, origins=(), api_key=None, ready=True, **settings):
    log = []
    with engine, listen("127.0.0.1", 0) as listener:
        server = Server(listener, service := ServerState(log=log.append, **settings), origins, api_key)
        if ready:
            server.ready(engine)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Served(server, service, engine, log)
        finally:
            server.should_exit = True
            thread.join()
