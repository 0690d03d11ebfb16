"""Typing: history, search, several lines, pasting and completion."""

import re
from collections.abc import Iterable, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import has_selection, is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from wcwidth import iter_graphemes_reverse

from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.cli.chat.set_command import SETTABLE
from minicpm_edge.cli.chat.slash import COMMANDS


class _Completer(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        name, space, rest = document.text_before_cursor.partition(" ")
        argument = COMMANDS[name].argument if name in COMMANDS else ""
        if space and "PATH" in argument:
            rest = rest if argument == "PATH" else re.split(r"(?<!\\) ", rest)[-1]
            for found in PathCompleter(expanduser=True).get_completions(Document(rest), event):
                yield Completion(found.text + ("/" if found.display_text.endswith("/") else ""), display=found.display)
            return
        words: Iterable[str] = ()
        if not space and name.startswith("/"):
            words, rest = COMMANDS, name
        elif name == "/set":
            words = SETTABLE
        elif name == "/model":
            words = TARGETS
        elif argument.startswith("[on|off"):
            words = ("on", "off")
        yield from (Completion(word, -len(rest)) for word in words if word.startswith(rest))


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching)
    def clear(event: KeyPressEvent) -> None:
        event.current_buffer.text = ""

    @keys.add("backspace", filter=~has_selection)
    def erase(event: KeyPressEvent) -> None:
        """A whole character as a person sees it, such as a flag or a letter with its accents."""
        last = next(iter_graphemes_reverse(event.current_buffer.document.text_before_cursor), "")
        event.current_buffer.delete_before_cursor(len(last))

    return keys


class LineEditor:
    def __init__(self, typed_before: Sequence[str]) -> None:
        self._session: PromptSession[str] = PromptSession(
            [("bold", ">>> ")],
            multiline=True,
            prompt_continuation="... ",
            history=InMemoryHistory(typed_before),
            completer=_Completer(),
            complete_while_typing=False,
            reserve_space_for_menu=4,
            key_bindings=_keys(),
            # When stdout is a log, the prompt still belongs on the terminal.
            output=create_output(always_prefer_tty=True),
        )

    def read(self, start: str) -> str:
        """Raises EOFError on Ctrl-D."""
        return self._session.prompt(default=start)
