"""Rewords a message's advice for where its reader is.

Messages are written for the command line, also by workers that cannot know who started the build.
So each other way in passes what it shows through its own `Interface`.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args, get_origin

from mm_assets.errors import MMAssetsError
from mm_assets.settings.fields import Settings

_ADVICE = re.compile(
    r'(?P<run>[Rr]un )?"mm-assets (?P<command>[a-z][^"\n]*)"'
    r"|(?<!\S)--(?P<flag>[a-z]+(?:-[a-z]+)*)(?=[.,]?(?:\s|$))"
    r"|(?<!\S)(?P<name>[a-z_]+)=(?P<value>\w+)\b"
)


@dataclass(frozen=True)
class Interface:
    setting: str
    """What takes the place of a flag."""
    build: str
    """What takes the place of running `mm-assets build`."""
    assignment: str
    """Has the fields `name`, `python` and `yaml`."""

    def reword(self, message: str, store: str | None) -> str:
        """Any other command stays one, and is given the `store`, which it would not find."""

        def reworded(match: re.Match[str]) -> str:
            if match["flag"]:
                name = match["flag"].replace("-", "_")
                return self.setting.format(name) if name in Settings.model_fields else match[0]
            if match["name"]:
                return self._assigned(match["name"], match["value"]) or match[0]
            run, command = match["run"] or "", match["command"]
            if command == "build":
                words = self.build if run else "a build"
                return words[0].upper() + words[1:] if run == "Run " else words
            if store and "--store" not in command:
                command += f" --store {shlex.quote(store)}"
            return f'{run}"mm-assets {command}"'

        return _ADVICE.sub(reworded, message)

    @contextmanager
    def rewording(self, store: str | None) -> Iterator[None]:
        try:
            yield
        except MMAssetsError as error:
            if (message := self.reword(str(error), store)) == str(error):
                raise
            # The classes of other modules make their messages from their own arguments.
            kind = next(k for k in type(error).__mro__ if k.__module__ == MMAssetsError.__module__)
            raise kind(message).with_traceback(error.__traceback__) from None

    def _assigned(self, name: str, value: str) -> str | None:
        """Only for a setting's own choices, since any other text might be the user's."""
        kind = field.annotation if (field := Settings.model_fields.get(name)) else None
        kinds = (kind, *get_args(kind))
        if bool in kinds and value in ("true", "false"):
            return self.assignment.format(name=name, python=value.title(), yaml=value)
        if any(get_origin(one) is Literal and value in get_args(one) for one in kinds):
            return self.assignment.format(name=name, python=repr(value), yaml=value)
        return None


IN_PYTHON = Interface("the argument {}", "call build()", "{name}={python}")
IN_DAGSTER = Interface("the setting {}", "materialize cache_release", '"{name}: {yaml}"')
