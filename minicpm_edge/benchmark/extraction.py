"""A dozen texts, each with the schema of what an app would want out of it."""

from typing import Any, NamedTuple

_STRING, _WHOLE, _NUMBER, _FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
_DATE = {"type": "string", "format": "date"}


class Extraction(NamedTuple):
    text: str
    schema: dict[str, Any]

    @property
    def messages(self) -> list[dict[str, str]]:
        fields = ", ".join(self.schema["properties"])
        return [{"role": "user", "content": f"{self.text}\n\nGive this as JSON, with the fields {fields}."}]


def _record(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _one_of(*values: str) -> dict[str, Any]:
    return {"enum": list(values)}


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": 3}


EXTRACTIONS = (
    Extraction(
        "Invoice 2291 from Harbour Supplies, dated 2025-03-14, comes to 418.50 euros and has not been paid.",
        _record(invoice_number=_WHOLE, vendor=_STRING, date=_DATE, total=_NUMBER, paid=_FLAG),
    ),
    Extraction(
        "The blender stopped working after two days, and nobody answers the phone. I want my money back.",
        _record(sentiment=_one_of("positive", "neutral", "negative"), product=_STRING, wants_refund=_FLAG),
    ),
    Extraction(
        "The budget review is on 2025-06-02 in room Birch, and lasts 45 minutes.",
        _record(title=_STRING, date=_DATE, room=_STRING, duration_minutes=_WHOLE),
    ),
    Extraction(
        "Please send 12 rolls of tape and 3 boxes of staples to the east warehouse.",
        _record(destination=_STRING, items=_list(_record(name=_STRING, quantity=_WHOLE))),
    ),
    Extraction(
        "The export button crashes version 4.2 on macOS every time. It blocks our release.",
        _record(
            summary=_STRING,
            version=_STRING,
            platform=_one_of("macOS", "Windows", "Linux"),
            severity=_one_of("low", "high"),
        ),
    ),
    Extraction(
        "Deliver to 18 Orchard Lane, Springfield, postal code 62704, United States.",
        _record(street=_STRING, city=_STRING, postal_code={"type": "string", "pattern": "^[0-9]{5}$"}, country=_STRING),
    ),
    Extraction(
        "Tomato soup serves 4 and takes 30 minutes. It needs tomatoes, onions and cream.",
        _record(name=_STRING, servings=_WHOLE, minutes=_WHOLE, ingredients=_list(_STRING)),
    ),
    Extraction(
        "Flight LH438 leaves Frankfurt for Dallas from gate Z52, and is delayed by 25 minutes.",
        _record(flight=_STRING, route=_record(origin=_STRING, destination=_STRING), gate=_STRING, delay_minutes=_WHOLE),
    ),
    Extraction(
        "明天北京有小雨，最高气温18度，最低气温9度。",
        _record(city=_STRING, weather=_one_of("sunny", "cloudy", "rain", "snow"), high=_WHOLE, low=_WHOLE),
    ),
    Extraction(
        "We are hiring a data engineer in Lisbon, full time and remote, who knows Python and SQL.",
        _record(job_title=_STRING, location=_STRING, remote=_FLAG, skills=_list(_STRING)),
    ),
    Extraction(
        "ERROR payment-service: connection to db-3 timed out after 5000 ms, retry 2 of 5.",
        _record(level=_one_of("INFO", "WARN", "ERROR"), service=_STRING, message=_STRING, retry=_WHOLE),
    ),
    Extraction(
        "For rent: a flat of 2 bedrooms and 64 square metres in Leith, 1150 pounds a month. No pets.",
        _record(area=_STRING, bedrooms=_WHOLE, square_metres=_NUMBER, monthly_rent=_NUMBER, pets_allowed=_FLAG),
    ),
)
