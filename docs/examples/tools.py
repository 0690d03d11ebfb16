"""Let the model call a Python function: python tools.py [MODEL]. The demo model has no tool format."""

import sys
from datetime import date

from minicpm_edge import Engine


def days_between(first: date, second: date) -> int:
    """Count the days from one date to another.

    Args:
        first: The earlier date, as YYYY-MM-DD.
        second: The later date, as YYYY-MM-DD.
    """
    return (second - first).days


if __name__ == "__main__":
    with Engine.load(sys.argv[1] if len(sys.argv) > 1 else "8bit") as engine:
        chat = engine.chat()
        chat.send("How many days are there from 2024-02-01 to 2024-03-01?", tools=[days_between], tool_steps=3)
        for message in chat.messages:
            print(f"{message['role']}: {message['content'] or message.get('tool_calls')}")
