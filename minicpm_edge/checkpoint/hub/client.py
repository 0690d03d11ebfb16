"""Calls to the Hugging Face hub.

They print nothing, can be aborted, and give a specific message for each kind of failure.
"""

import errno
import importlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import FileMetadataError, HfHubHTTPError, RevisionNotFoundError

from minicpm_edge.errors import DownloadError

T = TypeVar("T")
_THREAD = "minicpm-edge download"
_TIMEOUT_SECONDS = 20
_GO_ON = "Run it again, and it goes on from the files that are complete."
_MIRROR = "If the hub is blocked where you are, set HF_ENDPOINT to a mirror."
_LOG_IN = "If this network has a login page, open it in a browser first; or check the proxy and HF_ENDPOINT."
_OF_XET = re.compile(r"\b(xet|cas|reconstruction)", re.IGNORECASE)
_UNWIND_SECONDS = 3
_BY_STATUS = {
    401: "the hub wants a valid token (401): the repo is private or gated, or the name is wrong. "
    "Check the name, then set HF_TOKEN or run `hf auth login`.",
    403: f"access was refused (403). If the repo is gated, accept its terms on its page. {_MIRROR}",
    404: "the hub has no such repo or file (404). Check the name; a folder needs a leading ./ or /.",
    429: f"the hub is limiting requests (429). Wait a few minutes, or set HF_TOKEN for a higher limit. {_GO_ON}",
    511: f"the network wants a login (511). {_LOG_IN}",
}

# The client logs its retries to stderr. Ours are dropped, and those of the app that embeds us are left alone.
for _handler in logging.getLogger("huggingface_hub").handlers:
    _handler.addFilter(lambda record: record.threadName != _THREAD)
_WAIT = re.compile(r"(?:Waiting|Retrying in) ([\d.]+)s")
_WORTH_TELLING_SECONDS = 4
_of_a_call = threading.local()


class _Waits(logging.Handler):
    """The client's log is the only place where it says that it will sleep."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.threadName == _THREAD and (wait := _WAIT.search(record.getMessage())):
            _of_a_call.waits.append(float(wait[1]))


logging.getLogger("huggingface_hub").addHandler(_Waits())


def _abort_xet() -> None:
    """It stops every Xet transfer of the process. There is no public way, and without one a transfer just runs on."""
    with suppress(ImportError, AttributeError, TypeError):
        importlib.import_module("huggingface_hub.utils._xet").abort_xet_session()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _explain(error: Exception, cache: Path) -> str:
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, RevisionNotFoundError):
            return "the repo has no such revision (404). Pass one of its branches, tags or commits."
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            return _BY_STATUS.get(status, f"the hub answered with error {status}. Try again later.")
        if isinstance(cause, JSONDecodeError | FileMetadataError):
            return f"something else answered for {constants.ENDPOINT}. {_LOG_IN}"
        code = getattr(cause, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(cause):
            return f"the disk that holds {cache} is full. Free some space, or set HF_HOME to another disk. {_GO_ON}"
        if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            return f"the cache {cache} cannot be written. Set HF_HOME or `cache_dir` to a folder that can."
    if isinstance(error, RuntimeError | OSError) and (said := str(error)) and _OF_XET.search(said):
        number = re.search(r"\b([45]\d\d) [A-Z]", said)
        what = f"answered with error {number[1]}" if number else "failed"
        return f"the hub's Xet storage {what}. Try again, or set HF_HUB_DISABLE_XET=1 to download over plain HTTP."
    if isinstance(error, ValueError) and "proxy" in str(error).lower():
        return "a proxy variable names a kind that cannot be used. Start it with http://, https:// or socks5://."
    # Errors are matched by class name, because the hub client's HTTP library is its own choice and has changed before.
    kinds = {type(cause).__name__ for cause in causes}
    if kinds & {"ConnectError", "ConnectTimeout", "ProxyError"}:
        return f"{constants.ENDPOINT} cannot be reached. Check the network, and any proxy. {_MIRROR}"
    if kinds & {"RemoteProtocolError", "ReadError", "ReadTimeout"} or "Consistency check" in str(error):
        return f"the connection was cut. {_GO_ON}"
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}. {_GO_ON}"


@contextmanager
def explained(what: str, cache: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DownloadError(f"Could not download {what}: {_explain(error, cache)}") from error


class Hub:
    def __init__(self, repo: str, cache: Path, tell: Callable[[str], object]) -> None:
        self._repo, self._cache, self._tell = repo, cache, tell

    def _call(
        self,
        what: str,
        work: Callable[[], T],
        tick: Callable[[], None] = lambda: None,
        abort: Callable[[], bool] = lambda: False,
    ) -> T:
        """Work on a thread of its own, so that `tick` runs on the caller's and may abort by raising.

        `abort` then tells the work to stop, and says whether its end is worth waiting for.
        """
        result: Future[T] = Future()
        waits: list[float] = []

        def run() -> None:
            _of_a_call.waits = waits
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, name=_THREAD, daemon=True).start()
        try:
            while not wait([result], timeout=0.1).done:
                if waits and (seconds := waits.pop(0)) >= _WORTH_TELLING_SECONDS:
                    self._tell(f"The hub is busy or limiting requests. Waiting {seconds:.0f} s to try {what} again.")
                tick()
        except BaseException:
            # Again and again, since a transfer that has not begun yet cannot be aborted.
            for _ in range(10 * _UNWIND_SECONDS):
                if not abort() or wait([result], timeout=0.1).done:
                    break
            raise
        with explained(what, self._cache):
            return result.result()

    def listing(self, revision: str) -> tuple[str, dict[str, int | None]]:
        """The commit that a revision names, and its files with their sizes, which a mirror may leave out."""
        info = self._call(
            self._repo,
            lambda: HfApi().model_info(self._repo, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS),
        )
        return str(info.sha), {file.rfilename: file.size for file in info.siblings or []}

    def size(self, file: str, commit: str) -> int:
        url = hf_hub_url(self._repo, file, revision=commit)
        return self._call(f"{file} of {self._repo}", lambda: get_hf_file_metadata(url).size or 0)

    def download(self, file: str, commit: str, report: Callable[[int], None] = lambda done: None) -> None:
        from tqdm import tqdm

        received: dict[int, int] = {}
        abandoned = threading.Event()

        class Counter(tqdm):  # type: ignore[misc]
            def __init__(self, **options: Any) -> None:
                super().__init__(total=options.get("total"), disable=True)

            def update(self, n: int = 1) -> None:
                # Xet calls this from threads of its own, where raising only prints a traceback.
                if abandoned.is_set() and threading.current_thread().name == _THREAD:
                    raise InterruptedError
                # A Xet download has two bars: bytes received, and bytes written.
                received[id(self)] = received.get(id(self), 0) + n

        def abort() -> bool:
            abandoned.set()
            _abort_xet()
            return True

        try:
            self._call(
                f"{file} of {self._repo}",
                lambda: hf_hub_download(self._repo, file, revision=commit, cache_dir=self._cache, tqdm_class=Counter),
                lambda: report(max(list(received.values()), default=0)),
                abort,
            )
        finally:
            if abandoned.is_set():
                self._remove_own_partial_files()

    def _remove_own_partial_files(self) -> None:
        """The hub client does this as its thread unwinds, but with a stalled connection the process may end before
        that.
        """
        opened = set()
        for descriptor in os.listdir("/dev/fd"):
            with suppress(OSError):
                opened.add(os.fstat(int(descriptor))[1:3])
        for partial in (self._cache / f"models--{self._repo.replace('/', '--')}").glob("blobs/*.incomplete"):
            with suppress(OSError):
                if partial.stat()[1:3] in opened:
                    partial.unlink()
