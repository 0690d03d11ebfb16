"""Rich text, as TextEdit saves it."""

import re
from collections.abc import Callable

from striprtf.striprtf import rtf_to_text

from minicpm_edge.documents.limits import damaged


def read(source: str, name: str, tell: Callable[[str], object]) -> str:
    unescaped = re.sub(r"\\[\\{}]", "", source)
    if unescaped.count("{") > unescaped.count("}"):
        raise damaged(name, "it is cut short")
    if re.search(r"\\footnote\b", unescaped):
        tell(f"The footnotes of {name} cannot be read. Save it as DOCX to include them.")
    # A paragraph's end inside a cell would break its row.
    return str(rtf_to_text(re.sub(r"\\par\b(?=[\s}]{0,20}\\cell\b)", "", source)))
