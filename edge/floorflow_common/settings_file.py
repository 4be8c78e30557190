"""Loading, validating and saving TOML settings. Errors name the file, the key and the remedy."""

import difflib
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from .errors import InputError
from .filesystem import stage_files

MAX_FILE_BYTES = 1 << 20
MAX_CAMERAS_PER_NODE = 16

_END_ANCHOR = r"$(?!\n)"  # Python's \Z, in a form that is also valid in the API's JSON schemas.
_DISPLAY_NAME_PATTERN = r"^[^\x00-\x1f]+" + _END_ANCHOR
_DEVICE_NAME_PATTERN = r"^[^/\x00-\x1f]+" + _END_ANCHOR
_KEY_PATTERN = r"^[0-9a-fA-F]{64}" + _END_ANCHOR
# At most 65535, since ZeroMQ wraps a larger number around to another port.
_PORT_PATTERN = r"\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]"
_ADDRESS_PATTERN = rf"^tcp://[^\s/]+:({_PORT_PATTERN}|\*)" + _END_ANCHOR
_PATTERN_DESCRIPTIONS = {
    _DISPLAY_NAME_PATTERN: "a name that is not empty and has no control characters",
    _DEVICE_NAME_PATTERN: "a name that is not empty and has no slashes or control characters",
    _KEY_PATTERN: "a key of 64 hexadecimal digits",
    _ADDRESS_PATTERN: "an address like tcp://hub.local:5720",
}
_TYPE_ERROR_REMEDIES = {  # For common TOML mistakes, by the end of msgspec's message.
    r"`(float|int|bool)( \| null)?`, got `str`$": "write it without quotes",
    r"`str( \| null)?`, got `(float|int|bool)`$": "put it in quotes",
    r"`array`, got `object`$": "put its heading in double brackets",
    r"`object( \| null)?`, got `array`$": "put its heading in single brackets",
}

DisplayName = Annotated[str, msgspec.Meta(pattern=_DISPLAY_NAME_PATTERN, max_length=80)]
DeviceName = Annotated[str, msgspec.Meta(pattern=_DEVICE_NAME_PATTERN, max_length=80)]
HexKey = Annotated[str, msgspec.Meta(pattern=_KEY_PATTERN)]
TcpAddress = Annotated[str, msgspec.Meta(pattern=_ADDRESS_PATTERN)]


class SettingsSection(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base class of settings tables. An unknown key is an error, so typos are not ignored."""


def load_settings[S: SettingsSection](path: Path, settings_type: type[S]) -> S:
    """Read and validate the TOML file at `path`. Raise InputError if its content is invalid."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB; specify a TOML settings file")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise InputError(f"{path} is empty; see docs/reference/settings.md for the settings")
        return msgspec.toml.decode(text, type=settings_type)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except msgspec.ValidationError as error:
        problem = _describe_validation_error(error, settings_type)
        remedies = [
            remedy
            for pattern, remedy in _TYPE_ERROR_REMEDIES.items()
            if re.search(pattern, problem)
        ]
        raise InputError("; ".join([f"{path}: {problem}", *remedies])) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}{_describe_syntax_error(error, text)}"
        ) from None


def create_settings_file(path: Path, settings: SettingsSection) -> None:
    """Write `settings` to a new file. Raise InputError if `path` exists."""
    if path.exists():
        raise InputError(f"{path} exists already; edit it, or delete it to start over")
    save_settings(path, settings)


def save_settings(path: Path, settings: SettingsSection, *, is_private: bool = False) -> None:
    """Save `settings` atomically, rewriting only changed values to preserve comments and order.

    The file gets mode 0600 if `is_private`, and otherwise keeps its mode.
    """
    from .toml_writer import update_toml_text

    path = path.resolve()
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    old_values = msgspec.to_builtins(load_settings(path, type(settings))) if path.exists() else {}
    text = update_toml_text(text, old_values, msgspec.to_builtins(settings))
    if len(text.encode()) > MAX_FILE_BYTES:
        raise InputError(f"{path.name} would be over 1 MB; draw fewer or simpler shapes")
    if msgspec.toml.decode(text, type=type(settings)) != settings:
        raise InputError(f"{path} is laid out in a way that cannot be changed here; edit it")
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).write_text(text, encoding="utf-8")
        if is_private or path.exists():
            (staging_directory / path.name).chmod(0o600 if is_private else path.stat().st_mode)


def parse_settings[S: SettingsSection](
    values: Mapping[str, object], settings_type: type[S], label: str = "option"
) -> S:
    """Validate `values` from a command line or a request by the same rules as a file.

    Strings are coerced to the fields' types. `label` names a value in the error message.
    """
    try:
        return msgspec.convert(values, settings_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"bad {label}: {_describe_validation_error(error, settings_type)}"
        ) from None


def validate_unique(label: str, names: list[str]) -> None:
    """Raise ValueError for the first duplicate in `names`, which the message calls `label`."""
    seen_names = set()
    for name in names:
        if name in seen_names:
            raise ValueError(f"{label} {name!r} is used twice; each needs its own")
        seen_names.add(name)


def get_setting_keys(settings_type: type[SettingsSection]) -> set[str]:
    """Return the keys of `settings_type` and of all its nested tables."""
    tables = msgspec.json.schema(settings_type)["$defs"].values()
    return {key for table in tables for key in table.get("properties", ())}


def format_decode_error(error: msgspec.DecodeError) -> str:
    """Return the message of `error`, with regular expressions replaced by their descriptions."""
    message = str(error)
    for pattern, description in _PATTERN_DESCRIPTIONS.items():
        message = message.replace(f"`str` matching regex {pattern!r}", description)
    return message


def _describe_syntax_error(error: Exception, text: str) -> str:
    """Return a hint about the character at the error's position, or an empty string.

    A curly quote or a no-break space looks valid, so it is named. The line itself is omitted,
    since it may contain a secret.
    """
    if not (position := re.search(r"\(at line (\d+), column (\d+)\)$", str(error))):
        return ""
    character = text.split("\n")[int(position[1]) - 1][int(position[2]) - 1 :][:1]
    if character.isalpha() and str(error).startswith("Invalid value"):
        return "; put text in quotes, and write true and false in lower case"
    name = unicodedata.name(character, "") if character and not character.isalnum() else ""
    return f"; the character there is: {name.lower()}" if name else ""


def _describe_validation_error(
    error: msgspec.ValidationError, settings_type: type[SettingsSection]
) -> str:
    """Return "key path: problem", with 1-based indices and a suggestion for an unknown key."""
    problem, _, key_path = format_decode_error(error).partition(" - at `$.")
    key_path = re.sub(r"\[(\d+)\]", lambda index: f"[{int(index[1]) + 1}]", key_path.rstrip("`"))
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        key = match[1]
        known_keys = get_setting_keys(settings_type)
        if key in known_keys:
            problem = f"`{key}` belongs in another table; see docs/reference/settings.md"
        else:
            suggestions = difflib.get_close_matches(key.lower(), known_keys, n=1)
            remedy = (
                f"did you mean `{suggestions[0]}`?"
                if suggestions
                else "see docs/reference/settings.md"
            )
            problem = f"unknown setting `{key}`; {remedy}"
    problem = problem.replace("Object missing required field", "missing setting")
    return f"{key_path}: {problem}" if key_path else problem
