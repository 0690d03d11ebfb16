"""The session interface: all that the API asks of a model, whether that is in this process or in the service."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from minicpm_edge.events import Memory, ModelInfo
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.text.prompt.inputs import Prompt
from minicpm_edge.text.prompt.messages import Message


class Submittable(Protocol):
    """A request that may be submitted."""

    @property
    def prefix(self) -> str: ...

    @property
    def tools(self) -> Collection[str]: ...


class Session(Protocol):
    """Any thread may use it. Options have been checked one by one, and hold no function or type."""

    info: ModelInfo

    def check(self, prompt: Prompt, options: Mapping[str, Any], owner: Owner | None = None) -> Submittable: ...

    def submit(self, request: Any, channel: Channel, writes: bool = True) -> Channel:
        """Takes a request from this session's own `check`. Unless it `writes`, it only prefills the prompt."""

    def count(self, prompt: Prompt, options: Mapping[str, Any]) -> int: ...

    def tokenize(self, text: str) -> list[int]: ...

    def detokenize(self, ids: list[int]) -> str: ...

    def reply_ids(self, messages: list[Message]) -> dict[str, list[Any]]:
        """What a saved chat needs, to resume with the token ids that its replies were written in."""

    def restore_reply_ids(self, messages: list[Message], saved: Any) -> None: ...

    def link(self, owner: Owner) -> None:
        """Tells the disk cache that a chat has been saved in one more file."""

    def forget(self, owner: Owner) -> None: ...

    def memory(self) -> Memory: ...

    def unload(self) -> None: ...

    def close(self) -> None: ...
