"""Stream one reply while another waits its turn: python with_asyncio.py [MODEL]."""

import asyncio
import sys

from minicpm_edge import Engine, Text


async def main(model: str) -> None:
    with await asyncio.to_thread(Engine.load, model) as engine:
        async with engine.stream("Why is the sky blue?", max_tokens=60) as stream:
            title = asyncio.create_task(engine.agenerate("Give a title for an essay on the sky.", max_tokens=20))
            async for event in stream:
                if isinstance(event, Text):
                    print(event.text, end="", flush=True)
        print(f"\nTitle: {(await title).text}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "8bit"))
