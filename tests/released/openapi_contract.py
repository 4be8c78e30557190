"""Compare an OpenAPI document with a released one, whatever its prose, order and spelling."""

IGNORED_KEYWORDS = {"title", "summary", "description", "example", "examples", "discriminator"}
STRUCTURAL_KEYWORDS = {"properties", "required", "items", "prefixItems", "additionalProperties"}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def find_violations(released, current):
    """Return a message for each part of the `released` document that `current` does not keep."""
    return list(Comparison(released, current).compare_documents())


def resolve_reference(document, node):
    """Return `node` with its $ref, or an allOf of one schema, replaced by the target."""
    while "$ref" in node or len(node.get("allOf", ())) == 1:
        node = dict(node)
        if "$ref" in node:
            target = document
            for key in node.pop("$ref").split("/")[1:]:
                target = target[key]
        else:
            (target,) = node.pop("allOf")
        node = target | node
    return node


def get_alternatives(document, schema):
    """Return a union's members in canonical form: each with one type and at most one enum value."""
    schema = resolve_reference(document, schema)
    schema = {
        key: value
        for key, value in schema.items()
        if key not in IGNORED_KEYWORDS and key != "default" and not key.startswith("x-")
    }
    if members := schema.pop("anyOf", None) or schema.pop("oneOf", None):
        return [each for member in members for each in get_alternatives(document, schema | member)]
    if values := [schema.pop("const")] if "const" in schema else schema.pop("enum", None):
        return [schema | {"type": JSON_TYPES[type(value)], "const": value} for value in values]
    if isinstance(schema.get("type"), list):
        return [
            schema | {"type": name} if name != "null" else {"type": name} for name in schema["type"]
        ]
    # `items: false` and `maxItems` are two ways to close a tuple.
    tuple_length = len(schema.get("prefixItems", ()))
    if tuple_length and (schema.get("items") is False or schema.get("maxItems") == tuple_length):
        schema |= {"items": False, "maxItems": tuple_length}
    if schema.pop("contentMediaType", None):
        schema["format"] = "binary"
    return [schema]


def get_parameters(document, path_item, operation):
    nodes = [*path_item.get("parameters", ()), *operation.get("parameters", ())]
    parameters = [resolve_reference(document, node) for node in nodes]
    return {f"{each['in']} parameter {each['name']}": each for each in parameters}


class Comparison:
    """Each method yields violation messages that start with `location`."""

    def __init__(self, released, current):
        self._released = released
        self._current = current

    def compare_documents(self):
        for path, path_item in self._released["paths"].items():
            for method in path_item:
                location = f"{method.upper()} {path}"
                if method in self._current["paths"].get(path, {}):
                    yield from self._compare_operations(path, method, location)
                else:
                    yield f"{location} is missing"
        components = self._current["components"]
        for name, schema in self._released["components"]["schemas"].items():
            if name in components["schemas"]:
                yield from self._compare_schemas(schema, components["schemas"][name], name)
            else:
                yield f"component {name} is missing"
        for name, scheme in self._released["components"]["securitySchemes"].items():
            if not scheme.items() <= components.get("securitySchemes", {}).get(name, {}).items():
                yield f"security scheme {name} is missing or changed"

    def _compare_operations(self, path, method, location):
        old_item, new_item = self._released["paths"][path], self._current["paths"][path]
        old, new = old_item[method], new_item[method]
        if old["operationId"] != new.get("operationId"):
            yield f"{location}: operationId {old['operationId']} is now {new.get('operationId')}"
        security = new.get("security", self._current.get("security", []))
        if any(requirement not in security for requirement in self._released["security"]):
            yield f"{location}: security is now {security}"

        old_parameters = get_parameters(self._released, old_item, old)
        new_parameters = get_parameters(self._current, new_item, new)
        for name, parameter in new_parameters.items():
            was_required = old_parameters.get(name, {}).get("required", False)
            if parameter.get("required", False) != was_required:
                yield f"{location}: {name} has changed whether it is required"
        for name, parameter in old_parameters.items():
            if name in new_parameters:
                schemas = parameter["schema"], new_parameters[name]["schema"]
                yield from self._compare_schemas(*schemas, f"{location}: {name}")
            else:
                yield f"{location}: {name} is missing"

        old_body = old.get("requestBody", {})
        new_body = resolve_reference(self._current, new.get("requestBody", {}))
        if old_body.get("required", False) != new_body.get("required", False):
            yield f"{location}: the request body has changed whether it is required"
        yield from self._compare_content(old_body, new_body, f"{location}: request")
        for status, response in old["responses"].items():
            if status in new["responses"]:
                new_response = resolve_reference(self._current, new["responses"][status])
                yield from self._compare_content(response, new_response, f"{location}: {status}")
            else:
                yield f"{location}: status {status} is missing"

    def _compare_content(self, old, new, location):
        for media_type, content in old.get("content", {}).items():
            if media_type in new.get("content", {}):
                new_schema = new["content"][media_type].get("schema", {})
                yield from self._compare_schemas(content["schema"], new_schema, location)
            else:
                yield f"{location}: media type {media_type} is missing"

    def _compare_schemas(self, old, new, location):
        if old is True or old == {}:
            return  # Any schema may replace an untyped one.
        if isinstance(old, bool) or isinstance(new, bool):
            if old != new:
                yield f"{location}: {old} is now {new}"
            return
        # An optional value with no stated default is the same as one whose default is null.
        old_default = resolve_reference(self._released, old).get("default")
        new_default = resolve_reference(self._current, new).get("default")
        if old_default is not None and old_default != new_default:
            yield f"{location}: default {old_default} is now {new_default}"
        elif "default" in old and old_default != new_default:
            yield f"{location}: default null is now {new_default}"

        old_alternatives = get_alternatives(self._released, old)
        new_alternatives = get_alternatives(self._current, new)
        old_types = {each.get("type") for each in old_alternatives}
        if added_types := {each.get("type") for each in new_alternatives} - old_types:
            yield f"{location}: type {added_types} is not in {old_types}"
        for alternative in old_alternatives:
            candidates = [
                list(self._compare_keywords(alternative, candidate, location))
                for candidate in new_alternatives
            ]
            yield from min(candidates, key=len)

    def _compare_keywords(self, old, new, location):
        if old == {"type": "object"} and new.get("type") == "object":
            return  # An untyped object may get properties.
        for keyword in sorted((old.keys() | new.keys()) - STRUCTURAL_KEYWORDS):
            if old.get(keyword) != new.get(keyword):
                yield f"{location}: {keyword} {old.get(keyword)!r} is now {new.get(keyword)!r}"
        for name, schema in old.get("properties", {}).items():
            if name not in new.get("properties", {}):
                yield f"{location}.{name} is missing"
                continue
            if (name in old.get("required", ())) != (name in new.get("required", ())):
                yield f"{location}.{name} has changed whether it is required"
            yield from self._compare_schemas(schema, new["properties"][name], f"{location}.{name}")
        # Request bodies forbid unknown properties. A new required one would break their clients.
        if old.get("additionalProperties") is False:
            for name in sorted(set(new.get("required", ())) - old["properties"].keys()):
                yield f"{location}.{name} is new and required"
        for keyword in ("items", "additionalProperties"):
            schemas = old.get(keyword, True), new.get(keyword, True)
            yield from self._compare_schemas(*schemas, f"{location}.{keyword}")
        old_items, new_items = old.get("prefixItems", []), new.get("prefixItems", [])
        if len(old_items) != len(new_items):
            yield f"{location}: {len(old_items)} tuple items are now {len(new_items)}"
        for index, schemas in enumerate(zip(old_items, new_items, strict=False)):
            yield from self._compare_schemas(*schemas, f"{location}[{index}]")
