"""`mm-assets audit`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from mm_assets.cli.bars import progress_bars
from mm_assets.cli.options import JsonOption, ReleaseOption, StoreOption, flags, located
from mm_assets.cli.output import print_json, say
from mm_assets.wording import counted

if TYPE_CHECKING:
    from mm_assets.lineage.audit import AuditReport
    from mm_assets.lineage.takedown.remains import ExclusionAudit

_NOTES_SHOWN = 10


def _moved(what: str) -> typer.models.OptionInfo:
    return Option(
        metavar="PLACE", help=f"Where the {what} is now.", show_default="the last build's"
    )


def audit(
    store: StoreOption = None,
    release: ReleaseOption = None,
    deep: Annotated[
        bool, Option("--deep", help="Also make a sample again from the source, and compare.")
    ] = False,
    samples: Annotated[int, Option(min=1, help="How many samples --deep makes.")] = 32,
    seed: Annotated[int, Option(help="Chooses those samples.")] = 0,
    drift: Annotated[bool, Option(help="Look at whether source and model have changed.")] = True,
    source: Annotated[str | None, _moved("source")] = None,
    overlay: Annotated[str | None, _moved("overlay")] = None,
    image_root: Annotated[str | None, _moved("image root")] = None,
    model: Annotated[str | None, _moved("model")] = None,
    teacher_model: Annotated[str | None, _moved("teacher")] = None,
    reference_model: Annotated[str | None, _moved("reference model")] = None,
    device: Annotated[
        str | None, Option(help="For --deep.", show_default="the last build's")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check every file of a release, and the chain back to its source and model."""
    from mm_assets.lineage.audit import audit

    places = flags(
        source=source,
        overlay=overlay,
        image_root=image_root,
        model=model,
        teacher_model=teacher_model,
        reference_model=reference_model,
        device=device,
    )
    with progress_bars() as progress:
        report = audit(
            located(store),
            release,
            deep=deep,
            samples=samples,
            seed=seed,
            drift=drift,
            flags=places,
            progress=progress,
        )
    if as_json:
        print_json({"passed": report.passed, **asdict(report)})
    else:
        _print(report, deep)
    if not report.passed:
        raise typer.Exit(1)


def _proof(proof: Mapping[str, Any] | None) -> str:
    if proof is None:
        return "none recorded"
    if not proof["passed"]:
        return f"not run, as {proof['reason']}"
    gradients = f", gradients {proof['gradient_error']:.1g}" if "gradient_error" in proof else ""
    return (
        f"passed under transformers {proof['transformers']} (error {proof['error']:.1g}"
        f"{gradients}; with wrong features {proof['error_of_wrong_features']:.2g})"
    )


def _print_excluded(found: "ExclusionAudit") -> None:
    if not found.files:
        say(f"No excluded content remains, of {counted(found.exclusions, 'exclusion')}.")
        return
    if listed := found.samples_listed:
        say(f'"mm-assets build" leaves out {counted(listed, "excluded sample")}.', style="yellow")
    where = f"{counted(len(found.files), 'file')} and {counted(len(found.releases), 'release')}"
    say(f'Excluded content may remain in {where}. "mm-assets purge" removes it.', style="yellow")


def _print(report: "AuditReport", deep: bool) -> None:
    for fault in report.faults:
        say(f"{fault.name} {fault.fault}.", style="red")
    say(f"Proof that features equal pixels: {_proof(report.proof)}.")
    if report.excluded:
        _print_excluded(report.excluded)
    say(f"Source: {report.source}. Model: {report.model}.")
    for note in report.drift[:_NOTES_SHOWN]:
        say(f"  {note}", style="yellow")
    if len(report.drift) > _NOTES_SHOWN:
        say(f"  And {len(report.drift) - _NOTES_SHOWN:,} more, which --json lists.", style="yellow")
    checked = f"{counted(report.files_checked, 'file')} checked"
    if deep:
        checked += f", {counted(report.samples_remade, 'sample')} made again"
    subject = f"Release {report.release}" if report.release else "The store"
    if report.passed:
        say(f"{subject} passed: {checked}.", style="bold green")
        return
    if not report.damage:
        say(f"{subject} is whole ({checked}), but the deep audit did not run.", style="bold yellow")
        return
    say(
        f"{subject} failed with {counted(len(report.faults), 'fault')}: {checked}.",
        style="bold red",
    )
    found = report.excluded
    if len(report.faults) > (
        bool(found.samples_listed) + bool(found.despite_purge) if found else 0
    ):
        say('A file that is missing or fails its digest is made again by "mm-assets build".')
