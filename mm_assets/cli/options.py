"""The options that several commands share."""

from typing import Annotated, Any

from typer import Option

from mm_assets.settings.resolution import parse_assignments

SourceOption = Annotated[
    str | None, Option("--source", metavar="DIR", help="Folder, file or URL with the shards.")
]
OverlayOption = Annotated[
    str | None,
    Option("--overlay", metavar="DIR", help="Folder or URL with image columns that shards lack."),
]
ModelOption = Annotated[
    str | None,
    Option("--model", metavar="ID_OR_DIR", help="Hub id or folder of the checkpoint."),
]
StoreOption = Annotated[
    str | None,
    Option("--store", metavar="DIR", help="Folder or URL of the store.", show_default=".mm-assets"),
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting. May be repeated.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]
ReleaseOption = Annotated[
    str | None,
    Option("--release", metavar="ID", help="A release id, or its start.", show_default="current"),
]


def flags(assignments: list[str] | None = None, **named: str | None) -> dict[str, Any]:
    given = {name: value for name, value in named.items() if value is not None}
    return {**parse_assignments(assignments or []), **given}
