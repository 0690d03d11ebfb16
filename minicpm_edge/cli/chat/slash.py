"""The chat's commands. Each takes the rest of its line, and returns what to tell the user."""

import os
import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from minicpm_edge import InputError
from minicpm_edge.cli.attachments import attachment
from minicpm_edge.cli.chat import clipboard
from minicpm_edge.cli.chat.conversation import Conversation
from minicpm_edge.cli.settings import SETTABLE, flag_type
from minicpm_edge.options import check_options, suggest
from minicpm_edge.text.messages import for_template

_KEYS = """
Enter sends. Alt-Enter, or \\ and then Enter, starts a new line.
Ctrl-C stops a reply or clears the line. Ctrl-R searches. Ctrl-D leaves.
To send a line that starts with a command's name, put a space before it."""


def _switch(argument: str, now: bool) -> bool:
    if argument not in ("", "on", "off"):
        raise InputError(f"{argument!r} is neither on nor off. Give one of them, or nothing to switch.")
    return argument == "on" if argument else not now


def _path(argument: str) -> str:
    """As typed, or as a terminal quotes a file that is dragged onto it."""
    if not argument:
        raise InputError("This command needs a path. Tab completes one.")
    try:
        words = shlex.split(argument)
    except ValueError:
        words = []
    return os.path.expanduser(words[0] if len(words) == 1 and not os.path.exists(argument) else argument)


def _help(talk: Conversation, argument: str) -> str:
    return "\n".join([*(f"{f'{name} {c.argument}':19}{c.help}" for name, c in COMMANDS.items()), _KEYS])


def _clear(talk: Conversation, argument: str) -> str:
    talk.start(talk.system_messages)
    return "A new chat, with the same system prompt." if talk.messages else "A new chat."


def _system(talk: Conversation, argument: str) -> str:
    if argument:
        talk.set_system("" if argument == "none" else argument)
        talk.save()
    prompt = for_template(talk.system_messages)
    return f"System prompt: {prompt[0]['content']}" if prompt else "There is no system prompt."


def _think(talk: Conversation, argument: str) -> str:
    think = _switch(argument, bool(talk.options.get("think")))
    if think and not talk.load.engine.info.can_think:
        raise InputError(f"{talk.load.engine.info.model} cannot think: its chat template has no such mode.")
    talk.options["think"] = think
    return f"Thinking is {'on' if think else 'off'}."


def _draft(talk: Conversation, argument: str) -> str:
    drafting = _switch(argument, talk.options.get("schedule") != "off")
    talk.options["schedule"] = "auto" if drafting else "off"
    lacking = drafting and not talk.load.engine.info.draft
    return f"Speculation is {'on' if drafting else 'off'}" + (
        ", by copying alone: no draft is loaded." if lacking else "."
    )


def _set(talk: Conversation, argument: str) -> str:
    if not argument:
        return "\n".join(f"{name:19}{talk.options.get(name, 'default')}" for name in SETTABLE)
    name, text, *_ = [*re.split(r"\s*=\s*|\s+", argument, maxsplit=1), ""]
    name = name.replace("-", "_")
    if name not in SETTABLE:
        raise InputError(f"There is no setting {name!r}. {suggest(name, SETTABLE)}")
    if text == "default":
        talk.options.pop(name, None)
    elif text:
        try:
            value: Any = flag_type(SETTABLE[name]).convert(text, None, None)
        except click.BadParameter as error:
            raise InputError(f"{name} cannot be set: {error.message}") from None
        if name == "think":
            return _think(talk, "on" if value else "off")
        talk.options |= check_options({name: value})
    return f"{name} is {talk.options.get(name, 'the default')}."


def _retry(talk: Conversation, argument: str) -> str:
    talk.retry()
    return ""


def _undo(talk: Conversation, argument: str) -> str:
    talk.chat.undo()
    talk.save()
    return "The last turn is removed."


def _file(talk: Conversation, argument: str) -> str:
    path, engine = _path(argument), talk.load.engine
    text = attachment(path)
    tokens = engine.count_tokens(text)
    if tokens >= engine.info.max_context:
        raise InputError(
            f"{path} has {tokens:,} tokens, and the context holds {engine.info.max_context:,}. "
            "Pass a part of it, or start again with a larger --max-context."
        )
    talk.attachments.append(text)
    return f"{path} ({tokens:,} tokens) goes with your next message."


def _copy(talk: Conversation, argument: str) -> str:
    answers = [message["content"] for message in for_template(talk.messages) if message["role"] == "assistant"]
    if not answers:
        raise InputError("There is no answer to copy yet.")
    return clipboard.copy(answers[-1])


def _save(talk: Conversation, argument: str) -> str:
    path = _path(argument)
    if os.path.exists(path):
        try:
            talk.load.engine.load_chat(path)
        except InputError:
            raise InputError(f"{path} exists and is not a chat, so it is left alone. Choose another path.") from None
    talk.chat.save(path)
    return f"Saved to {path}."


def _load(talk: Conversation, argument: str) -> str:
    path = _path(argument)
    talk.start(talk.load.engine.load_chat(path).messages)
    talk.save()
    return f"Loaded {len(talk.messages)} messages from {path}."


def _stats(talk: Conversation, argument: str) -> str:
    info = talk.load.engine.info
    lines: dict[str, Any] = {
        "model": info.model,
        "draft": info.draft or "none",
        "precision": info.precision,
        "max_context": info.max_context,
    }
    lines |= vars(talk.replies[-1].stats) if talk.replies else {}
    return "\n".join(
        f"{name:20}{round(value, 2) if isinstance(value, float) else value}" for name, value in lines.items()
    )


def _exit(talk: Conversation, argument: str) -> str:
    raise EOFError


class Command(NamedTuple):
    run: Callable[[Conversation, str], str]
    argument: str
    help: str


COMMANDS = {
    "/help": Command(_help, "", "Show this"),
    "/clear": Command(_clear, "", "Start a new chat, and keep the system prompt"),
    "/system": Command(_system, "[TEXT]", "Show or set the system prompt; none removes it"),
    "/think": Command(_think, "[on|off]", "Reason before answering"),
    "/draft": Command(_draft, "[on|off]", "Switch speculation"),
    "/set": Command(_set, "[NAME VALUE]", "Show or change settings; default resets one"),
    "/retry": Command(_retry, "", "Answer the last message again"),
    "/undo": Command(_undo, "", "Remove the last turn"),
    "/file": Command(_file, "PATH", "Add a text file to the next message"),
    "/copy": Command(_copy, "", "Copy the last answer"),
    "/save": Command(_save, "PATH", "Save this chat as JSON"),
    "/load": Command(_load, "PATH", "Open a saved chat"),
    "/stats": Command(_stats, "", "Show the model, and the last reply's figures"),
    "/exit": Command(_exit, "", "Leave"),
}


def run_slash_command(talk: Conversation, line: str) -> str | None:
    """None if the line is a message: a path such as /etc/hosts, or several lines, unless they set a system prompt."""
    match = re.fullmatch(r"(/[A-Za-z?]*)(?:\s+(.*))?", line.rstrip(), re.DOTALL)
    if not match or ("\n" in match[0] and match[1] != "/system"):
        return None
    name = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}.get(match[1].lower(), match[1].lower())
    if name not in COMMANDS:
        raise InputError(f"There is no command {name}. {suggest(name, COMMANDS)}")
    return COMMANDS[name].run(talk, match[2] or "")
