"""JSON encoding and decoding. Fields are snake_case in Python and camelCase in JSON."""

import re
from typing import Annotated, Any, Generic, TypeVar

import msgspec

T = TypeVar("T")
Json = dict[str, Any]

_ESCAPE = re.compile(r"(\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..|(\\.)", re.IGNORECASE)


def refer_to_schema(name: str) -> msgspec.Meta:
    """Annotate a `Json` value with the name of the type in `json_types` that lists its fields."""
    return msgspec.Meta(extra_json_schema={"$ref": name})


TaskJson = Annotated[Json, refer_to_schema("Task")]
NewTaskJson = Annotated[Json, refer_to_schema("NewTask")]
EventJson = Annotated[Json, refer_to_schema("Event")]
FiltersJson = Annotated[Json, refer_to_schema("MailFilters")]
MetadataJson = Annotated[Json, refer_to_schema("RouteMetadata")]
SubscriptionJson = Annotated[Json, refer_to_schema("StoredSubscription")]


class JsonModel(msgspec.Struct, rename="camel", omit_defaults=True):
    """A struct whose fields are omitted from JSON when they have their default value."""


class Node(JsonModel, Generic[T]):
    id: str
    label: str
    properties: T


class Malformed(ValueError):
    """Stored data does not match its schema."""


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def decode_json(text: str, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, RecursionError, TypeError) as error:
        # JavaScript can truncate a string inside a surrogate pair; such mail must still decode.
        repaired_text = _ESCAPE.sub(lambda escape: escape[1] or escape[2] or "\ufffd", str(text))
        if isinstance(text, str) and repaired_text != text:
            return decode_json(repaired_text, decoder)
        raise Malformed(str(error)) from None


OBJECT_DECODER = msgspec.json.Decoder(Json)
