"""An app that is ready when its window opens, and holds nothing when it closes: python warm_and_unload.py [MODEL]."""

import sys

from minicpm_edge import Engine


class Assistant:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.chat = engine.chat(system="You help with a to-do list. Answer in one sentence.")

    def window_opened(self) -> None:
        self.chat.warm()  # Returns at once. It loads the model if need be, and reads the chat while the user types.

    def asked(self, question: str) -> str:
        return self.chat.send(question, max_tokens=100).text

    def window_closed(self) -> None:
        self.engine.unload()


with Engine.load(sys.argv[1] if len(sys.argv) > 1 else "8bit", prompt_cache=True) as engine:
    app = Assistant(engine)
    for question in ("What should I do first?", "And after that?"):
        app.window_opened()
        print(app.asked(question))
        app.window_closed()
        print(engine.memory())
