"""The one place that puts a system prompt before messages."""

from typing import Any

_ROLES = ("system", "developer")


def system_messages(messages: list[Any]) -> list[Any]:
    """The first message, if it is a system prompt."""
    return [message for message in messages[:1] if message.get("role") in _ROLES]


def prepend_system(messages: list[Any], system: Any) -> list[Any]:
    return [{"role": "system", "content": system}, *messages] if system else messages


def replace_system(messages: list[Any], system: Any) -> list[Any]:
    """An empty prompt removes the messages' own."""
    return prepend_system(messages[len(system_messages(messages)) :], system)


def default_system(messages: list[Any], system: Any) -> list[Any]:
    """Messages that have their own keep it."""
    return messages if not messages or system_messages(messages) else prepend_system(messages, system)
