"""`run --code`."""

from markdown_it import MarkdownIt


def first_code_block(text: str) -> str | None:
    """A fenced one, even inside a list, and even if the answer ends before its fence does."""
    return next((token.content for token in MarkdownIt().parse(text) if token.type == "fence"), None)
