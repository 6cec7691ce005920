"""Parse JSON and YAML files, with errors that name the place."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec

from detpost.arrays import MAX_NUMBER
from detpost.errors import FormatError

MAX_ID, MAX_YAML_DEPTH = 2**31 - 1, 20
Finite: TypeAlias = Annotated[float, msgspec.Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)]


@contextmanager
def json_errors(path: Path, what: str = "as expected") -> Iterator[None]:
    """Turn the errors of parsing and checking JSON into one that names the file."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})") from error
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} is not {what}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the JSON is nested too deeply, or holds too long a number") from error


def parse_json(
    path: Path, text: str, kind: Any, what: str, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> Any:
    """Parse text, and check it against a msgspec type. Python's parser takes the NaN that Python's programs write."""
    with json_errors(path, what):
        return msgspec.convert(json.loads(text, object_hook=object_hook), kind, strict=False)


@contextmanager
def checked_yaml(text: str, path: Path, most_values: float = math.inf) -> Iterator[None]:
    """Refuse deep nesting before the block builds anything, and explain its errors. An alias counts as its values."""
    import yaml

    values = 0
    sizes: dict[str | None, int] = {}  # by anchor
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
