"""Every error names the thing, the cause and the way out."""


class Error(Exception):
    """The base of everything that minicpm-edge raises."""


class DownloadError(Error):
    """A model could not be fetched."""


class ModelError(Error):
    """A model's files are damaged or unsupported, or the model failed to run."""


class InputError(Error):
    """A prompt, an option or a file cannot be used as given."""


class ContextError(Error):
    """A prompt does not fit the context."""
