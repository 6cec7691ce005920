"""Parse JSON and YAML files, with errors that name the place."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec

from detpost.errors import FormatError

MAX_NUMBER, MAX_ID, MAX_YAML_DEPTH = 1e15, 2**31 - 1, 20
Finite: TypeAlias = Annotated[float, msgspec.Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)]


def reason_of(error: Exception) -> str:
    """Put msgspec's complaint in plainer words."""
    return re.sub(r"Expected float [<>]= \S{9,}", "Expected a finite number", str(error).replace("`", ""))


@contextmanager
def json_errors(path: Path, what: str = "as expected") -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})") from error
    except msgspec.ValidationError as error:
        entry = re.search(r"\$(?:\.annotations)?\[(\d+)\]", reason := reason_of(error))
        place = f"{path}, entry {int(entry[1]) + 1}:" if entry else f"{path} is"
        raise FormatError(f"{place} not {what}: {reason}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the JSON is nested too deeply, or holds too long a number") from error


def parse_json(path: Path, text: str, kind: Any, what: str) -> Any:
    """Decode text as a msgspec type. Fields that `kind` lacks are never built, which keeps large files quick."""
    with json_errors(path, what):
        try:
            return msgspec.json.decode(text, type=kind, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python's own parser tells the line, and takes NaN and lone surrogates
            return msgspec.convert(json.loads(text), kind, strict=False)


@contextmanager
def checked_yaml(text: str, path: Path, most_values: float = math.inf) -> Iterator[None]:
    """Refuse deep nesting before the block builds anything, and explain its errors. An alias counts as its values."""
    import yaml

    values, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = min(values - before, 2**62)
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(opened) > MAX_YAML_DEPTH or values > most_values:
                place = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
                if values > most_values:
                    raise FormatError(f"{place}: this holds more than {most_values:,} values, aliases included")
                raise FormatError(f"{place}: this is nested more than {MAX_YAML_DEPTH} levels deep")
        yield
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "a control character")
        raise FormatError(f"{path}, line {mark.line + 1 if mark else 1}: this is not valid YAML ({problem})") from error
