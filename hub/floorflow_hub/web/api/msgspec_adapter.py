"""Lets FastAPI take msgspec types, through Pydantic's protocol for third-party types.

msgspec decodes each body and supplies its JSON schema. FastAPI builds the OpenAPI document.
"""

from functools import cache, partial
from typing import Annotated, Any, TypeAliasType

import msgspec
from fastapi import HTTPException
from pydantic import GetJsonSchemaHandler, GetPydanticSchema, TypeAdapter, WithJsonSchema
from pydantic_core import core_schema

from floorflow_common.settings_file import format_decode_error
from floorflow_hub.web.component_names import COMPONENT_NAMES

MSGSPEC_REF_PREFIX = "#/$defs/"


def _decode_json(annotation: Any, content: bytes) -> Any:
    """Decode a request body as `annotation`, or raise a 400 error."""
    # Pydantic would add its own prefix to the message of an InputError, which is a ValueError.
    try:
        return msgspec.json.decode(content, type=annotation)
    except msgspec.DecodeError as error:
        raise HTTPException(400, format_decode_error(error)) from None
    except UnicodeDecodeError, RecursionError:
        raise HTTPException(400, "the body is not JSON in UTF-8, or nests too deeply") from None


@cache
def _declare_component(name: str, encoded_schema: bytes) -> core_schema.CoreSchema:
    """Return a Pydantic type that is published as the component `name`, with this JSON schema.

    Pydantic makes a component of each named type alias, and gives two of one name distinct keys.
    """
    schema = WithJsonSchema(msgspec.json.decode(encoded_schema))
    adapter = TypeAdapter[Any](TypeAliasType(name, Annotated[Any, schema]))  # type: ignore[arg-type]
    return core_schema.definitions_schema(adapter.core_schema, [])  # Yields a $ref, not a copy.


def _build_json_schema(field_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    """Return msgspec's JSON schema of a field, with each class in it declared to Pydantic.

    Recursive types are not supported.
    """
    (schema,), components = msgspec.json.schema_components([field_schema["metadata"]["type"]])

    def convert_references(node: Any) -> Any:
        """Return `node` with Pydantic's references in place of msgspec's."""
        if isinstance(node, dict):
            return {key: convert_references(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(convert_references, node))
        if not (isinstance(node, str) and node.startswith(MSGSPEC_REF_PREFIX)):
            return node
        class_name = node.removeprefix(MSGSPEC_REF_PREFIX)
        name = COMPONENT_NAMES.get(class_name, class_name)
        component = convert_references(components[class_name]) | {"title": name}
        return handler(_declare_component(name, msgspec.json.encode(component)))["$ref"]

    return convert_references(schema)


# `Annotated[T, MSGSPEC_ADAPTER]` is a Pydantic field that decodes raw JSON as the msgspec type T.
MSGSPEC_ADAPTER = GetPydanticSchema(
    lambda annotation, _: core_schema.no_info_plain_validator_function(
        partial(_decode_json, annotation), metadata={"type": annotation}
    ),
    _build_json_schema,
)
