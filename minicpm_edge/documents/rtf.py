"""Rich text, as TextEdit saves it."""

import re

from striprtf.striprtf import rtf_to_text

from minicpm_edge.documents.limits import damaged


def read(source: str, name: str) -> str:
    unescaped = re.sub(r"\\[\\{}]", "", source)
    if unescaped.count("{") > unescaped.count("}"):
        raise damaged(name, "it is cut short")
    return str(rtf_to_text(source))
