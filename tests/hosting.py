"""The service's socket around an engine in this process, so that tests can look inside it."""

import asyncio
import threading
from contextlib import contextmanager

from minicpm_edge.server.state import ServerState
from minicpm_edge.service.host import Host
from minicpm_edge.service.process import as_the_service


@contextmanager
def hosting(engine, options=None):
    """The engine itself stands for the HTTP clients."""
    service, loop = ServerState(loaded=engine), asyncio.new_event_loop()
    host = Host(service, options or {}, {})
    host.ready(engine._session)

    async def stop():
        service.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    with engine, as_the_service() as place:
        loop.run_until_complete(host.start(place.listener))
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield service
        finally:
            asyncio.run_coroutine_threadsafe(stop(), loop).result(60)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
