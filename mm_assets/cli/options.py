"""The options that several commands share."""

from collections.abc import Callable
from copy import copy
from functools import update_wrapper
from inspect import Signature, signature
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from mm_assets.cli.output import fail
from mm_assets.errors import SettingsError
from mm_assets.settings.resolution import parse_assignments

StoreOption = Annotated[
    str | None,
    Option("--store", metavar="DIR", help="Folder or URL of the store.", show_default=".mm-assets"),
]
ModelOption = Annotated[
    str | None, Option("--model", metavar="ID_OR_DIR", help="Hub id or folder of the checkpoint.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting. May be repeated.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]
ReleaseOption = Annotated[
    str | None,
    Option(
        "--release", metavar="ID", help="A release id, its start or a pin.", show_default="current"
    ),
]
ShardOption = Annotated[str | None, Option(metavar="PATH", help="With --row, names a row.")]
RowOption = Annotated[
    int | None, Option(metavar="N", min=0, max=2**62, help="Of that shard, from 0.")
]
LastBuildOption = Annotated[
    str | None,
    Option(
        "--release",
        metavar="ID",
        help="A release id, its start, or `current`.",
        show_default="what the last build made",
    ),
]


class OneValueEach(TyperCommand):
    """Refuses an option that is given two values, of which the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = self.make_parser(ctx)
        for option in map(copy, self.params):
            if option.param_type_name == "option" and not getattr(option, "is_flag", False):
                option.multiple = True
                option.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(list(args))
        rest = super().parse_args(ctx, args)
        for option in self.params:
            values = given.get(option.name or "")
            if not option.multiple and isinstance(values, list) and len(set(values)) > 1:
                more = " Give a folder that holds both, or links to both." * (
                    option.name == "source"
                )
                message = (
                    f"{option.opts[0]} is given {len(values)} times, and takes one value.{more}"
                )
                fail(SettingsError(message), ctx.params.get("as_json", False))
        return rest


def flags(assignments: list[str] | None = None, **named: str | None) -> dict[str, Any]:
    given = {name: value for name, value in named.items() if value is not None}
    assigned = parse_assignments(assignments or [])
    for name in given.keys() & assigned.keys():
        if given[name] != assigned[name]:
            raise SettingsError(f"--{name} and --set give {name} two values. Give it one.")
    return {**assigned, **given}


def located(store: str | None) -> str:
    """The store that `--store` names, or else the settings."""
    from mm_assets.store.last_build import locate_store

    return locate_store(flags(store=store))


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that give settings. The command gets their values as its first argument."""

    def run(
        source: Annotated[
            str | None, Option(metavar="DIR", help="Folder, file or URL with the data.")
        ] = None,
        overlay: Annotated[
            str | None,
            Option(metavar="DIR", help="Folder or URL with image columns that shards lack."),
        ] = None,
        model: ModelOption = None,
        store: StoreOption = None,
        assignments: SetOption = None,
        **own: Any,
    ) -> None:
        command(flags(assignments, source=source, overlay=overlay, model=model, store=store), **own)

    *shared, _ = signature(run).parameters.values()
    _, *own = signature(command).parameters.values()
    vars(run)["__signature__"] = Signature([*shared, *own])
    return update_wrapper(run, command)
