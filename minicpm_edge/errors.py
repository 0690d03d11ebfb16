"""Every error names the thing, the cause and the way out.

An app may show an error, so it names no flag. It writes an option in backticks, as `max_context` or `draft="none"`, and
the commands rewrite those as flags.
"""

import shlex

CLOSED = "This engine is closed. Make another with Engine.load() or Engine.connect()."


def how_to_get_context(needed: int, longest: int) -> str:
    """The advice for a prompt that needs more than this many tokens."""
    if needed >= longest:
        return f"This model takes {longest:,} tokens at most, so a longer text must be asked about in parts."
    return f"You can also raise `max_context`, which may be up to {longest:,}."


class Error(Exception):
    """The base of everything that minicpm-edge raises."""


class DownloadError(Error):
    """A model could not be fetched."""


class NotCachedError(DownloadError):
    """A model is not on the disk, and the network may not be used."""

    def __init__(self, message: str, repo: str = "") -> None:
        super().__init__(message)
        self.repo = repo


class ModelError(Error):
    """A model's files are damaged or unsupported, or the model failed to run."""


class InputError(Error):
    """A prompt, an option or a file cannot be used as given."""


class FileChangedError(InputError):
    """A file is no longer the version that was read."""


class ContextError(Error):
    """A prompt does not fit the context. `prompt_tokens` is None if the prompt was too large to tokenize."""

    def __init__(self, *message: object, prompt_tokens: int | None = None, max_context: int | None = None) -> None:
        super().__init__(*message)
        self.prompt_tokens, self.max_context = prompt_tokens, max_context


class ToolError(Error):
    """Tools could not be started, or a call failed.

    In the second case, the model gets the message as the call's result.
    """


class ServiceError(Error):
    """The service cannot be used: none is running, it is not the one that is wanted, or it has stopped."""


class NoServiceError(ServiceError):
    pass


class ForeignFormatError(ModelError):
    """A model that must be converted before it runs."""

    def __init__(self, source: object, kind: str, quantization: str | None = None) -> None:
        self.kind, self.quantization = kind, quantization
        named = shlex.quote(f"{source}:{quantization}" if quantization else str(source))
        super().__init__(
            f'{source} is a {kind} checkpoint. Convert it once, and then use `model="./minicpm5-converted"`:\n'
            f"  minicpm-edge convert {named} ./minicpm5-converted"
        )

    def __reduce__(self) -> tuple[type[ModelError], tuple[str]]:
        return ModelError, (str(self),)
