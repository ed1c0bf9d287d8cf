"""The least that a request in Chat form must be, so that reports and exports can read it back."""

from pydantic_core import SchemaValidator, ValidationError
from pydantic_core import core_schema as schema

from taskbay.llm import Json
from taskbay.llm.gateway.wire import AgentError
from taskbay.model import explain


def _object(required: dict[str, schema.CoreSchema], **optional: schema.CoreSchema) -> schema.CoreSchema:
    fields = {name: schema.typed_dict_field(kind) for name, kind in required.items()}
    fields |= {name: schema.typed_dict_field(kind, required=False) for name, kind in optional.items()}
    return schema.typed_dict_schema(fields, strict=True)


def _list(kind: schema.CoreSchema) -> schema.CoreSchema:
    return schema.list_schema(kind, strict=True)


_TEXT = schema.is_instance_schema(str)
_TEXT_OR_NULL = schema.nullable_schema(_TEXT)
_PARTS = _list(_object({"type": _TEXT}, text=_TEXT))
_CALL = _object({"id": _TEXT, "function": _object({"name": _TEXT, "arguments": _TEXT})})
_MESSAGE = _object(
    {"role": schema.literal_schema(["system", "developer", "user", "assistant", "tool"])},
    content=schema.union_schema([(_TEXT_OR_NULL, "text"), (_PARTS, "parts")], mode="left_to_right"),
    reasoning_content=_TEXT_OR_NULL,
    reasoning=_TEXT_OR_NULL,
    tool_calls=schema.nullable_schema(_list(_CALL)),
    tool_call_id=_TEXT_OR_NULL,
)
_FUNCTION = _object(
    {"name": _TEXT},
    description=_TEXT_OR_NULL,
    parameters=schema.nullable_schema(schema.is_instance_schema(dict)),
)
_REQUEST = SchemaValidator(
    _object({"messages": _list(_MESSAGE)}, tools=_list(_object({"function": _FUNCTION})))
)


def require_shape(chat: Json) -> None:
    try:
        _REQUEST.validate_python(chat)
    except ValidationError as error:
        raise AgentError(f"the request is malformed. As Chat Completions: {explain(error)[:300]}") from None
