"""`/resume` and `/model`: another chat, or another model, without leaving."""

from contextlib import closing
from pathlib import Path

import click

from minicpm_edge import Text
from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.cli.chat.conversation import Conversation
from minicpm_edge.cli.console import printable, say
from minicpm_edge.cli.history import History
from minicpm_edge.cli.render.views import open_view
from minicpm_edge.cli.saved_chats import describe, remembered
from minicpm_edge.cli.settings import Settings
from minicpm_edge.text.prompt.call_order import for_template

_LISTED = 10


def recall(conversation: Conversation, path: Path) -> None:
    say(f"Continuing {describe(path)}", dim=True)
    for message in for_template(conversation.messages)[-2:]:
        if message["role"] == "user":
            click.echo(printable(f">>> {message['content'][-500:]}"))
        elif message["role"] == "assistant":
            with closing(open_view()) as view:
                view.show([Text(message["content"])])
    click.echo()


def resume(conversation: Conversation, argument: str) -> str:
    """Resumes a chat with its own model and settings. This command's flags still win over them."""
    history = History()
    if not argument:
        recent = [*filter(None, map(describe, history.newest_first("chats")[:_LISTED]))]
        return "\n".join([*recent, "/resume ID goes on with one."]) if recent else "No chats are saved."
    settings = Settings(conversation.settings.flags, remembered(path := history.find(argument)))
    settings.loading["prompt_cache"], settings.instruction = (
        history.cache_for(settings),
        conversation.settings.instruction,
    )
    conversation.use(settings)
    conversation.start(path, in_history=path.parent.name == "chats")
    conversation.warm()
    recall(conversation, path)
    return ""


def model(conversation: Conversation, name: str) -> str:
    if not name:
        current = conversation.load.engine.info.model
        return f"The model is {current}. /model takes {', '.join(TARGETS)}, a hub id or a folder."
    conversation.use(conversation.settings.with_model(name))
    conversation.save()
    conversation.warm()
    return f"The model is {conversation.load.engine.info.model}."
