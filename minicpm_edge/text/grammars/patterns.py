"""What a schema says of strings, as patterns that llguidance takes."""

import re

from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.arguments import FORMATS

# The lookaheads that zod and pydantic write, each with a pattern that says the same without one.
_LOOKAHEADS = {
    r"(?!\.)": r"^(?:[^.][\s\S]*)?$",
    r"(?!.*\.\.)": r"^(?:\.?[^.])*\.?$",
    r"(?!^[-+.]*$)": r"[^-+.]",
}
ZODS_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_IN_A_URI, _POINTER = r"(?:[\w.~!$&'()*+,;=@-]|%[0-9A-Fa-f]{2})", r"(?:/(?:[^~/]|~[01])*)*"
_QUERY = f"(?:{_IN_A_URI}|[/:])*"
_RELATIVE = rf"^(?://[\w.-]+(?::[0-9]+)?|{_IN_A_URI}*)(?:/{_IN_A_URI}+)*/?(?:\?{_QUERY})?(?:#{_QUERY})?$"
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE}]}
# The standard's formats that llguidance lacks, but for `regex`, which no pattern describes.
MORE_FORMATS = {
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "iri": {"format": "uri"},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "uri-template": {"pattern": r"^(?:[\w.~!$&()*+,;=@:/?#\[\]-]|%[0-9A-Fa-f]{2}|\{[+#./;?&]?\w+\*?(?:,\w+\*?)*\})*$"},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$"},
}
_LEADING_LOOKAHEAD = re.compile(r"\(\?=((?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*)\)")


def without_lookaheads(pattern: str) -> tuple[str, ...]:
    """Patterns that must all match. One that only looks ahead from the start is a pattern of its own."""
    found, rest = list[str](), pattern.removeprefix("^")
    while pattern.startswith("^"):
        if known := next(filter(rest.startswith, _LOOKAHEADS), None):
            found, rest = [*found, _LOOKAHEADS[known]], rest.removeprefix(known)
        elif ahead := _LEADING_LOOKAHEAD.match(rest):
            found, rest = [*found, f"^{ahead[1]}" if "|" not in ahead[1] else f"^(?:{ahead[1]})"], rest[ahead.end() :]
        else:
            return *found, f"^{rest}"
    return (pattern,)


def pattern_of_names(names: Schema) -> str | None:
    """None where it takes more than one."""
    limited = names.keys() & {"minLength", "maxLength"}
    if "string" not in names.get("type", "string"):
        return None
    if names.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if", "not"} or ("pattern" in names and limited):
        return None
    if "pattern" in names:
        return str(names["pattern"])
    if names.get("format") in FORMATS:
        is_uuid = names["format"] == "uuid" and not limited
        return "^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$" if is_uuid else None
    return f"^[\\s\\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
