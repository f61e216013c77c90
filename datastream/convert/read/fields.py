"""Reading single values out of a record, whether JSON typed them or a table holds them as text."""

import ast
import math
import re
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

import msgspec

from datastream.convert.read.records import TOO_DEEP, check_depth
from datastream.errors import ConvertError
from datastream.store.importing.importer import WEIGHT_COLUMNS

Fields = dict[str, Any]

NO_AUDIO_OR_VIDEO = (
    "Only text and images are converted. Put a transcript in place of audio, and a few frames, as images, in place of "
    "a video."
)
# Axolotl's and verl's can switch a user's message on. Those of ms-swift and slime only scale what is trained anyway.
_SETTING = (*WEIGHT_COLUMNS, "train", "training", "loss_mask")
_SCALING = ("loss", "loss_scale", "step_loss_mask")
_SWITCHES = ("train", "training", "loss_mask", "loss", "step_loss_mask")
_MAX_PYTHON_CHARACTERS = 1 << 20  # parsing takes a few hundred bytes for each
_PLACE = re.compile(r"\[\d+\]")
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d{1,30},(\d\d?|\d{4,}))\s*")  # but 1,250 may be over a thousand
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_IN_WORDS = {
    name.replace("_", gap): name
    for name in (
        *("group_id", "rollout_id", "message_id", "parent_id", "message_tree_id", "review_result", "system_prompt"),
        *("rejected_response", "input_ids", "attention_mask", "position_ids", "loss_mask", "loss_weight"),
        "loss_weights",
    )
    for gap in " -"
}


def field_name(spelled: Any) -> str:
    """Return a name in lower case, and `group_id` for a column that is headed "Group Id"."""
    name = str(spelled).strip().lower()
    return _IN_WORDS.get(name, name)


def normalised(fields: dict[Any, Any]) -> dict[str, Any]:
    """Return the fields under lower-case names. A null counts as absent, as it does in files exported from tables."""
    given = [(field_name(name), value) for name, value in fields.items() if value is not None]
    result = dict(given)
    if len(result) < len(given):
        raise ConvertError(f"two of the fields {list(fields)!r:.200} differ only in letter case or spaces. Remove one.")
    return result


def without_nulls(value: Any) -> Any:
    """Undo what a table does to an object: it adds the keys of other rows, with null."""
    if not isinstance(value, dict):
        return value
    return {name: without_nulls(item) for name, item in value.items() if item is not None}


def take(fields: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of the fields that is there."""
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int:  # it has one spelling, which 1.50 and true have not
        return str(value)
    raise ConvertError(f"{name} is {'missing' if value is None else f'{value!r:.80}'}, but it must be a string.")


def as_json(value: Any, name: str) -> Any:
    """Return a list or an object, which a table's cell holds as JSON text, or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        parsed = msgspec.json.decode(value)
        check_depth(parsed)
    except RecursionError:
        raise ConvertError(TOO_DEEP) from None
    except msgspec.DecodeError:
        parsed = _from_python(value.strip(), name)
    return parsed


def _from_python(text: str, name: str) -> Any:
    """Only text that prints as itself again is taken: Python would read NumPy's ['a' 'b'] as ['ab']."""
    if text.startswith(("[", "{")) and len(text) <= _MAX_PYTHON_CHARACTERS:
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError), catch_warnings(action="ignore"):
            parsed = msgspec.json.decode(msgspec.json.encode(ast.literal_eval(text)))
            if repr(parsed) == text:
                check_depth(parsed)
                return parsed
    raise ConvertError(f"{name} is the text {text!r:.80}, which is not JSON. Write it with json.dumps.")


def as_object(value: Any, name: str) -> dict[str, Any]:
    value = as_json(value, name)
    if not isinstance(value, dict):
        raise ConvertError(f"{name} is {value!r:.80}, but it must be an object.")
    return value


def as_list(value: Any, name: str) -> list[Any]:
    value = as_json(value, name)
    if not isinstance(value, list):
        raise ConvertError(f"{name} is {value!r:.80}, but it must be a list.")
    return value


def as_number(value: Any, name: str) -> float:
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        return float(value.replace(",", "."))
    try:
        number = float(_TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ConvertError(f"{name} is {value!r:.80}, but it must be true, false or a finite number such as 0.5.")
    return number


def take_weight(fields: dict[str, Any], owner: str, default: float, names: tuple[str, ...] = WEIGHT_COLUMNS) -> float:
    """Remove the weight fields, and return their product: `trainable: false` beside a weight switches it off."""
    product = None
    for name in names:
        if name in fields:
            value = fields.pop(name)
            weight = as_number(value, owner + name)
            if weight < 0:
                raise ConvertError(f"{owner}{name} is {value!r:.80}, but it must be at least 0.")
            if name in _SWITCHES and weight not in (0, 1):
                raise ConvertError(f"{owner}{name} is {value!r:.80}, but it must be true or false. Use weight instead.")
            product = weight if product is None else product * weight
    return default if product is None else product


def take_turn_weight(fields: dict[str, Any], owner: str, default: float) -> float:
    """Remove the fields that weight a message or a part, in this library's spelling or another trainer's."""
    return take_weight(fields, owner, default, _SETTING) * take_weight(fields, owner, 1, _SCALING)


def is_switched_off(fields: dict[str, Any], owner: str) -> bool:
    """Tell whether another trainer's switch is off. There, no part of such a message can be switched on again."""
    return any(not as_number(fields[name], owner + name) for name in _SWITCHES if name in fields)


def refuse_media(fields: dict[str, Any], owner: str) -> None:
    for key in fields.keys() & {"image", "images", "audio", "audios", "video", "videos"}:
        if fields[key] and key.startswith("image"):
            raise ConvertError(
                f"{owner} has {key}, but images are not read from there. "
                "Make each image a part of the content, or write <image> "
                "in the text and list the images in the record's own images field."
            )
        if fields[key]:
            raise ConvertError(f"{owner} has {key}. {NO_AUDIO_OR_VIDEO}")


def note_unused(fields: dict[str, Any], owner: str, unused: set[str]) -> None:
    """Report the fields that are left in an object, such as `messages[3]`, as those of `messages[]`."""
    unused.update(f"{_PLACE.sub('[]', owner)}.{name}" for name, left in fields.items() if left not in ("", []))
