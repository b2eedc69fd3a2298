"""The JSON Schema for editors. It accepts the shorthand forms that the reader does."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from proxy.config.schema import FIXED_FIELDS, Config

_TEXT = {"type": ["string", "number"]}
_VARIABLE = r"\$\{.+\}"


class _AsWritten(GenerateJsonSchema):
    """Widens each type to what an editor sees: 3.10 as a number, and ${VAR} unexpanded."""

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | ({} if "pattern" in schema else _TEXT)

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        text = {"type": ["integer", "string"], "pattern": rf"^[0-9]+$|{_VARIABLE}"}
        return super().int_schema(schema) | text

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        words = ("true", "false", "yes", "no", "on", "off")
        spelt = "|".join(f"{word}|{word.title()}|{word.upper()}" for word in words)
        return {"type": ["boolean", "string"], "pattern": f"^({spelt})$|{_VARIABLE}"}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        generated = super().default_schema(schema)
        default = {"default": generated.pop("default")} if "default" in generated else {}
        choices = generated.get("anyOf", [generated, {"type": "null"}])  # a key left empty
        return {"anyOf": choices, **default}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """Return the schema of a configuration file."""
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    sections = schema["$defs"]
    model = sections["ModelSettings"]["properties"]
    top, prefill = schema["properties"], sections["PrefillSettings"]["properties"]
    for listed in (model["groups"], prefill["groups"], top["api_keys"], top["folders"]):
        _allow_bare_text(listed)
    schema["anyOf"] = [{"required": ["models"]}, {"required": ["folders"]}]
    sections["ApiKey"]["properties"]["priority"]["default"] = "normal"
    model["aliases"]["anyOf"].append({"type": ["array", "string"], "items": _TEXT})
    model["env"]["anyOf"].append({"type": "array", "items": {"type": "string", "pattern": "="}})
    sections["Parameters"]["type"] = ["object", "null"]
    sections["ModelSettings"]["anyOf"] = [{"required": ["cmd"]}, {"required": ["url"]}]
    for properties in (model, sections["Parameters"]["properties"]):
        for key in ("defaults", "overrides"):
            properties[key]["propertyNames"] = {"not": {"enum": list(FIXED_FIELDS)}}
    return {"$schema": _AsWritten.schema_dialect, **schema}


def _allow_bare_text(listed: dict[str, Any]) -> None:
    """Let a list of mappings, and each of its items, also be written as plain text."""
    array = listed.get("anyOf", [listed])[0]
    array["items"] = {"anyOf": [_TEXT, array["items"]]}
    array["type"] = ["array", *_TEXT["type"]]
