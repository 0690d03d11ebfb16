"""Tells PyInstaller about the readers, which it cannot find by itself because they are imported by name."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
