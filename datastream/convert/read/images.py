"""The images that a record names: which message each belongs to, and its bytes. Nothing is fetched from a network."""

import base64
import binascii
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from datastream.convert.read.fields import NO_AUDIO_OR_VIDEO, Fields, as_list, normalised, take
from datastream.convert.read.messages import IMAGE, Message, Part, joined
from datastream.errors import ConvertError, SampleError
from datastream.sample.images.encoded import MAX_IMAGE_BYTES, check_bytes

MARKER = "<image>"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[^.]{30,}")  # how PNG, JPEG, WebP and GIF start
_IMAGE_SOURCE = re.compile(r"[^\n]{1,2000}\.(png|jpe?g|webp|gif|bmp|tiff?|heic|avif)|data:image/.*", re.I | re.DOTALL)
_AUDIO_OR_VIDEO = re.compile(r"[^\n]{1,2000}\.(wav|mp3|flac|ogg|opus|m4a|mp4|avi|mov|mkv|webm)", re.IGNORECASE)
_TAGGED = re.compile(
    r"<img>\s*((?:https?://|data:)[^<>\s]+|[^<>\n]{1,2000}\.(?:png|jpe?g|webp|gif|bmp))\s*</img>", re.I
)
_MEDIA_FIELD = re.compile("image|img|picture|photo|screenshot|frame|figure|file|path|audio|video")
_PATH_FIELDS = ("file_name", "file_names", "image_path", "image_paths", "image_file", "img_path", "img")
_INLINE_KEYS = ("bytes", "data", "base64")
_SOURCE_KEYS = (
    *(*_INLINE_KEYS, "source", "image_url", "image", "value"),
    *("url", "uri", "fileuri", "file_uri", "s3location", "path"),
)

Stamps = dict[bytes, tuple[int, int] | None]
"""For each file that was asked for, its size and time of change, or None if it was missing."""


def take_listed(fields: Fields, *names: str) -> list[Any] | None:
    """Remove a record's field of one image or a list of them, and return the list. An empty one counts as none."""
    given = {name: value for name in names if name in fields and not _is_empty(value := fields.pop(name))}
    if len(given) > 1:
        raise ConvertError(f"the record has both {' and '.join(given)}. Remove one.")
    for name, value in given.items():
        is_list = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith('["'))
        return as_list(value, name) if is_list else [value]
    return None


def take_images(fields: Fields, kept: Collection[str]) -> list[Any] | None:
    """Remove and return the record's list of images. A field such as `file_name` is that only if it names one."""
    listed = take_listed(fields, "images", "image")
    for name in _PATH_FIELDS:
        if listed is None and name in fields and name not in kept and looks_like_image(fields[name]):
            listed = take_listed(fields, name)
    return listed


def looks_like_image(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):
        first = first.get("bytes") or first.get("path")
    return isinstance(first, bytes) or (isinstance(first, str) and bool(_IMAGE_SOURCE.fullmatch(first.strip())))


def refuse_unread_media(fields: Fields, kept: Collection[str], *, has_images: bool) -> None:
    """Refuse a field that is left over and names an image, audio or a video, which the text may well be about."""
    for name, value in fields.items():
        if name in kept or not _MEDIA_FIELD.search(name):
            continue
        is_name = has_images and isinstance(value, str)  # of an image that was read from another field
        is_url = isinstance(value, str) and _URL.match(value.strip()) and re.search("image|img", name) and "url" in name
        advice = f"pass --metadata {name:.80} if it plays no part."
        if not is_name and (is_url or looks_like_image(value)):
            raise ConvertError(
                f"the record has an image in {name!r:.80}, which is not read. "
                f"Pass --column images={name:.80}, or {advice}"
            )
        if isinstance(value, str) and _AUDIO_OR_VIDEO.fullmatch(value.strip()):
            raise ConvertError(f"the record has {name!r:.80}. {NO_AUDIO_OR_VIDEO} Or {advice}")


def _is_empty(value: Any) -> bool:
    return not any(value.values()) if isinstance(value, dict) else not value or value == "[]"


def take_source(fields: Fields, name: str) -> Any:
    """Remove and return what a part of a message says of its image: None or an index if it is in the record's list."""
    if "file_id" in fields:
        raise ConvertError(f"{name} has a file_id, so its image is on a server. Give a file or a data: URL instead.")
    for redundant in ("mimetype", "mime_type", "media_type"):
        fields.pop(redundant, None)
    source = {key: value for key in _SOURCE_KEYS if (value := fields.pop(key, None))}
    return source or (fields.pop("index") if type(fields.get("index")) is int else None)


def with_listed(messages: list[Message], listed: list[Any] | None) -> list[Message]:
    """Put the record's images, in turn, at each marker and at each image part that has no image of its own."""
    has_images = False
    for place, message in enumerate(messages):
        if message.role != "assistant" and "</img>" in joined(message.parts):
            messages = [*messages[:place], _with_tagged(message), *messages[place + 1 :]]
        has_images = has_images or bool(messages[place].images)
    if listed is None and not has_images:
        return messages
    if listed and not has_images and not any(MARKER in joined(message.parts) for message in messages):
        messages = _with_leading(messages, len(listed))
    listed, placed, count = listed or [], [], 0
    for message in messages:
        if joined(message.parts).count(IMAGE) != len(message.images):
            raise ConvertError(f"the text has the noncharacter U+{ord(IMAGE):04X}, which is not text. Remove it.")
        own = iter(message.images)
        slots = [found for part in message.parts for found in re.findall(f"{IMAGE}|{MARKER}", part.text)]
        images = [next(own) if slot == IMAGE else None for slot in slots]
        for place, source in enumerate(images):
            if isinstance(source, int) and source != count:
                raise ConvertError(f"a part has the index {source}, but it is image {count}. List the images in order.")
            if not isinstance(source, dict):
                images[place], count = listed[count] if count < len(listed) else None, count + 1
        parts = tuple(Part(part.text.replace(MARKER, IMAGE), part.weight) for part in message.parts)
        placed.append(message._replace(parts=parts, images=tuple(images)))
    if count != len(listed):
        raise ConvertError(
            f"the record lists {len(listed)} images, but its messages have {count} places for them. Write "
            f'{MARKER}, or a part {{"type": "image"}}, once for each image of the list.'
        )
    return placed


def _with_tagged(message: Message) -> Message:
    """Read Qwen-VL's `<img>PATH</img>`."""
    own, images = iter(message.images), []
    for part in message.parts:
        for found in re.finditer(f"{_TAGGED.pattern}|{IMAGE}", part.text, re.IGNORECASE):
            images.append({"path": found[1]} if found[1] else next(own, None))
    parts = tuple(Part(_TAGGED.sub(IMAGE, part.text), part.weight) for part in message.parts)
    return message._replace(parts=parts, images=tuple(images))


def _with_leading(messages: list[Message], count: int) -> list[Message]:
    """Images that have no marker go before the first question, unless they could be for several."""
    questions = [place for place, message in enumerate(messages) if message.role == "user"]
    if not questions or (count > 1 and len(questions) > 1):
        return messages
    first = messages[questions[0]]
    first = first._replace(parts=(Part(MARKER * count, first.weight), *first.parts))
    return [first if place == questions[0] else message for place, message in enumerate(messages)]


class ImageFiles(NamedTuple):
    """Reads images. `folder` is where paths start, or None if the data is not local."""

    folder: str | None
    allow_outside: bool
    stamps: Stamps

    def read(self, source: Any, name: str) -> tuple[str, bytes]:
        """Return a full name and the bytes of a path, a data: URL, bytes, or an object that holds one of those."""
        while isinstance(source, dict):
            fields = {key: value for key, value in normalised(source).items() if value not in ("", b"")}
            inline = take(fields, *_INLINE_KEYS)
            if isinstance(inline, str) and not _DATA_URL.match(inline):
                return name, _from_base64(inline, name)
            inner = inline or take(fields, *_SOURCE_KEYS)
            if inner is None:
                raise ConvertError(f"{name} has the fields {sorted(fields)!r:.200}, but no bytes, path or url.")
            source = inner
        if isinstance(source, bytes):
            return name, source
        if not isinstance(source, str) or not source.strip():
            raise ConvertError(f"{name} is {source!r:.80}, but it must be a path, a data: URL or bytes.")
        if found := _DATA_URL.match(source := source.strip()):
            return name, _from_base64(source[found.end() :], name)
        if _BARE_BASE64.fullmatch(source):
            return name, _from_base64(source, name)
        url = _URL.match(source)
        if url and url[1].lower() != "file":
            raise ConvertError(
                f"{name} is a {url[1]:.20} URL, but nothing is fetched from the network. Download it and give its path."
            )
        return f"{name} ({source!r:.200})", self._file(unquote(source[url.end() :]) if url else source, name)

    def _file(self, given: str, name: str) -> bytes:
        if self.folder is None:
            raise ConvertError(
                f"{name} is the path {given!r:.200}, but the data is not local. Pass --image-folder DIR."
            )
        try:
            folder = Path(self.folder).expanduser().resolve()
            named = folder / given.replace("\\", "/")  # a list made on Windows works too
            path = named.resolve()
            if not (self.allow_outside or path.is_relative_to(folder)):
                raise ConvertError(
                    f"{name} is {given!r:.200}, which leads out of {folder}. If you trust the data, pass "
                    "--allow-outside-images."
                )
            self.stamps[os.fsencode(named)] = stamp_of(os.fsencode(named))
            if not path.is_file():
                raise ConvertError(
                    f"{name} is {given!r:.200}, but {folder} has no such file. Paths start at the data file's folder, "
                    "or at --image-folder."
                )
            check_bytes(f"{name}, {given!r:.200},", path.stat().st_size)
            with path.open("rb") as file:
                return file.read(MAX_IMAGE_BYTES + 1)
        except (ConvertError, SampleError):
            raise
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConvertError(f"{name} is {given!r:.80}, which cannot be read: {cause}.") from None


def stamp_of(path: bytes) -> tuple[int, int] | None:
    try:
        found = Path(os.fsdecode(path)).stat()
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


def _from_base64(text: str, name: str) -> bytes:
    text = "".join(text.split()).rstrip("=")
    check_bytes(name, len(text) * 3 // 4)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise ConvertError(f"{name} is not valid base64: {error}.") from None
