"""The folder of the user's chats, and of the service."""

import os
from pathlib import Path

APP = "minicpm-edge"


def home() -> Path:
    import platformdirs

    return Path(os.environ.get("MINICPM_EDGE_HOME") or platformdirs.user_data_path(APP)).absolute()
