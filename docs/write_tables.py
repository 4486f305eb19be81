"""Writes the tables of docs/settings.md from the code: python docs/write_tables.py

To change a row, edit the setting's description in mm_assets/settings/fields.py, or the first line
of the command's docstring.
"""

import json
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from typer.main import get_command

from mm_assets.cli import app
from mm_assets.settings import Settings
from mm_assets.settings.resolution import GROUPS

PAGE = Path(__file__).with_name("settings.md")
# Most readers never need these, so they are listed apart from their groups.
ZEBRA = (
    *("overlay*", "tower", "profile", "max_long_edge", "target_*", "*_format"),
    *("allowed_special_tokens", "strip_thought_prefixes"),
)


def table(*rows: tuple[str, ...]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    lines.insert(1, " | ".join(["---"] * len(rows[0])))
    return "".join(f"| {line} |\n" for line in lines)


def command_row(name: str, command: Any) -> tuple[str, ...]:
    words, options = [name], []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            words.append(("{}" if parameter.required else "[{}]").format(parameter.name.upper()))
        elif parameter.opts[0] != "--store":
            options.append(f"`{(parameter.secondary_opts or parameter.opts)[0]}`")
    summary = " ".join(command.help.split("\n\n")[0].split())
    return f"`{' '.join(words)}`", summary, " ".join(options)


def setting_row(name: str) -> tuple[str, ...]:
    field = Settings.model_fields[name]
    default = field.default
    if isinstance(default, list) and len(default) > 2:
        shown = f"`{json.dumps(default[0])}` to `{json.dumps(default[-1])}`"
    else:
        shown = "unset" if default is None else f"`{json.dumps(default)}`"
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f"`{c}`" for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    meaning = field.description or ""
    if not all(choice in meaning for choice in choices):
        meaning += f" Choices: {', '.join(choices)}."
    return f"`{name}`", shown, meaning


def tables() -> dict[str, str]:
    zebra = [name for name in Settings.model_fields if any(fnmatch(name, g) for g in ZEBRA)]
    groups = {
        title: [name for name in group.model_fields if name not in zebra]
        for title, group in GROUPS.items()
    }
    commands = (command_row(*pair) for pair in get_command(app).commands.items())
    return {
        "commands": table(("Command", "What it does", "Options"), *commands),
        **{
            title: table(("Setting", "Default", "Meaning"), *map(setting_row, names))
            for title, names in {**groups, "zebra": zebra}.items()
        },
    }


def filled(page: str) -> str:
    for name, rows in tables().items():
        before, mark, after = page.partition(f"<!-- generated: {name} -->\n\n")
        if not mark:
            raise SystemExit(f"{PAGE} has no line <!-- generated: {name} -->. Add it.")
        page = before + mark + rows + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
