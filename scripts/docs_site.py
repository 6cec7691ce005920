"""What MkDocs needs beyond docs/: the pages that live elsewhere, the commands' help, and the functions' keywords."""

import inspect
import posixpath
import re
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import detpost
from detpost.cli.main import COMMANDS, cli

ROOT = Path(__file__).parents[1]
# The files outside docs/ that the manual links to, and their pages on the site.
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "samples/README.md": "credits.md",
    "examples/service.py": "service.md",
}


def on_files(files, config):
    for source, page in OUTSIDE.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        if source.endswith(".py"):
            text = f"# {source}\n\n```python\n{text}```\n"
        files.append(File.generated(config, page, content=text))
    files.append(File.generated(config, "options.md", content=options_page()))


def on_page_markdown(markdown, page, **_):
    """Point the links, which are written for the repository, at the site's pages."""
    uri = page.file.src_uri
    sources = {name: source for source, name in OUTSIDE.items()}
    folder = posixpath.dirname(sources.get(uri, f"docs/{uri}"))

    def on_site(link):
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        return posixpath.relpath(OUTSIDE.get(target, target.removeprefix("docs/")), posixpath.dirname(uri) or ".")

    return re.sub(r"(?<=\]\()(?!https?:)[^)#]+", on_site, markdown)


def options_page():
    parts = ["# All options"]
    for name in COMMANDS:
        with redirect_stdout(StringIO()) as output:
            cli.main([name, "--help-all"], "detpost", standalone_mode=False, terminal_width=96)
        parts.append(f"## detpost {name}\n\n```text\n{output.getvalue()}```")
    parts.append(f"## Layouts\n\n```text\n{detpost.inspect()}\n```")
    return "\n\n".join(parts)


class Keywords(griffe.Extension):
    """Show the keywords that `public` spells out at run time, where the source has only `**options`."""

    def on_package(self, *, pkg, **_):
        for name in detpost.__all__:
            function, documented = getattr(detpost, name), pkg[name]
            if inspect.isclass(function):
                function, documented = function.__init__, documented.members.get("__init__")
            if hasattr(function, "__signature__"):
                documented = documented.final_target if documented.is_alias else documented
                documented.overloads = None
                documented.parameters = griffe.Parameters(*map(_parameter, function.__signature__.parameters.values()))


def _parameter(parameter):
    if parameter.default is parameter.empty:
        default = None
    elif callable(parameter.default):
        default = "..."
    else:
        default = repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=griffe.ParameterKind[parameter.kind.name.lower()], default=default)
