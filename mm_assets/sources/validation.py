"""Each row of a shard, accepted with its identity or rejected for the first rule that it breaks."""

import hashlib
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

from mm_assets.errors import RowRejected
from mm_assets.io.digests import digest_bytes
from mm_assets.io.folder import LFS_POINTER
from mm_assets.settings import Settings
from mm_assets.sources import identity
from mm_assets.sources.columns import TEXT_COLUMNS, Columns
from mm_assets.sources.layouts.zebra import (
    IMAGE_PREFIXES,
    PROBLEM_PREFIX,
    has_stray_marker,
    referenced_keys,
)
from mm_assets.sources.records import (
    ImageFacts,
    OverlayFacts,
    Reject,
    Role,
    RowDoubt,
    ShardFacts,
    ValidRow,
)
from mm_assets.sources.rows import Row, Unusable
from mm_assets.sources.source import Source
from mm_assets.threads import core_count, map_ahead

VALIDATION_SETTINGS = (
    "columns",
    "decode",
    "max_text_characters",
    "max_references",
    "max_image_pixels",
)

_IMAGE_REASONS = ("unsafe_image_path", "missing_image", "image_too_large", "undecodable_image")
_IMAGES_REMEMBERED = 50_000

# Huge pictures take turns, or memory would grow with the number of cores.
_HUGE_PIXELS = 2**25
_huge_turn = threading.Semaphore(2)


def validate_rows(
    source: Source, facts: ShardFacts, overlay: OverlayFacts | None, settings: Settings
) -> Generator[ValidRow | Reject]:
    """One result for every row, in order. Pillow and hashlib free the GIL, so threads scale."""
    images = _ImageCheck(settings)

    def judge(row: Row) -> ValidRow | Reject:
        sample_id = identity.sample_id(facts.config, facts.path, row.number)
        try:
            return _accept(row, sample_id, facts.config, settings, images)
        except RowRejected as rejected:
            return Reject(sample_id, facts.path, row.number, rejected.reason, rejected.detail)

    cores = core_count()
    return map_ahead(judge, source.rows(facts, overlay), cores, ahead=4 * cores)


def _accept(
    row: Row, sample_id: str, config: str, settings: Settings, check: "_ImageCheck"
) -> ValidRow:
    question, trace, answer = _texts(row, settings)
    shown, drawn = referenced_keys(question), referenced_keys(trace)
    _check_references(shown, drawn, settings)
    roles: dict[str, Role] = dict.fromkeys(shown, "observation")
    roles.update(dict.fromkeys(drawn, "generated_state"))
    images = check.facts(row, roles)
    digests = [image.sha256 for image in images[: len(shown)]]
    return ValidRow(
        sample_id=sample_id,
        row=row.number,
        group_id=identity.group_id(config, question, digests),
        images_group_id=identity.images_group_id(config, question, digests),
        question=question,
        trace=trace,
        answer=answer,
        images=images,
        trace_problem_image_columns=tuple(key for key in drawn if key.startswith(PROBLEM_PREFIX)),
        doubts=tuple(_doubts(row, roles, question, trace)),
    )


def _doubts(row: Row, referenced: Iterable[str], question: str, trace: str) -> Iterator[RowDoubt]:
    unused = row.images.keys() - {key.casefold() for key in referenced}
    if any(key.startswith(PROBLEM_PREFIX) and row.has_image(key) for key in unused):
        yield "unreferenced_picture"
    if has_stray_marker(question, trace):
        yield "stray_marker"


def _texts(row: Row, settings: Settings) -> list[str]:
    if row.fault:
        raise RowRejected(row.fault.reason, row.fault.detail)
    cells = {key: row.texts.get(key, "") for key in TEXT_COLUMNS}
    for key, cell in cells.items():
        if isinstance(cell, str) and not cell.strip():
            raise RowRejected("empty_text", f"the {key} is missing, null or blank")
    texts = []
    for key, cell in cells.items():
        if isinstance(cell, Unusable):
            raise RowRejected(cell.reason, f"the {key} {cell.detail}")
        try:
            cell.encode()
        except UnicodeEncodeError as error:
            raise RowRejected(
                "invalid_text",
                f"the {key} has a byte that is not UTF-8, or half a surrogate pair, at character "
                f"{error.start + 1}",
            ) from error
        texts.append(cell)
    if (length := sum(map(len, texts))) > settings.max_text_characters:
        raise RowRejected(
            "row_too_large",
            f"{length:,} characters; max_text_characters is {settings.max_text_characters:,}",
        )
    return texts


def _check_references(shown: list[str], drawn: list[str], settings: Settings) -> None:
    if (count := len(shown) + len(drawn)) > settings.max_references:
        raise RowRejected(
            "row_too_large", f"{count:,} references; max_references is {settings.max_references:,}"
        )
    if not drawn:
        raise RowRejected("missing_reasoning_reference", "the trace refers to no image")
    for key in shown:
        if not key.startswith(PROBLEM_PREFIX):
            raise RowRejected("question_role_anomaly", f"the question refers to {key[:100]!r}")
    for key in drawn:
        if not key.startswith(IMAGE_PREFIXES):
            raise RowRejected("unknown_trace_image_role", f"the trace refers to {key[:100]!r}")
    for key, times in Counter(shown + drawn).items():
        if times > 1:
            raise RowRejected("duplicate_reference", f"{key[:100]!r} is referred to {times} times")


class _ImageCheck:
    """Decodes a row's images in full, and a repeated one only once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._columns = Columns(settings.columns)
        self._seen: dict[tuple[str, Role], ImageFacts] = {}

    def facts(self, row: Row, roles: dict[str, Role]) -> tuple[ImageFacts, ...]:
        faults = {key: fault for key in roles if (fault := row.image_fault(key))}
        images = []
        for key, role in roles.items():
            if data := row.image_bytes(key):
                try:
                    images.append(self._facts(key, role, data))
                except RowRejected as rejected:
                    faults[key] = Unusable(rejected.reason, rejected.detail)
        if faults:
            # The order of the reasons decides, not that of the images.
            key = min(faults, key=lambda key: _IMAGE_REASONS.index(faults[key].reason))
            fault = faults[key]
            raise RowRejected(fault.reason, f"{self._columns.describe(key)}: {fault.detail}")
        return tuple(images)

    def _facts(self, key: str, role: Role, data: bytes) -> ImageFacts:
        digest = digest_bytes(data)
        facts = self._seen.get((digest, role))
        if facts is None:
            if len(self._seen) >= _IMAGES_REMEMBERED:
                self._seen.clear()
            facts = self._seen[digest, role] = self._decode(key, role, digest, data)
        return replace(facts, key=key)

    def _decode(self, key: str, role: Role, digest: str, data: bytes) -> ImageFacts:
        # Imported late, since planning needs `VALIDATION_SETTINGS` and no Pillow.
        from mm_assets.sources.pictures.decoding import decode_image, header_size

        if data.startswith(LFS_POINTER):
            raise RowRejected("undecodable_image", 'a Git LFS pointer; run "git lfs pull"')
        width, height = header_size(data)
        if width * height > (limit := self._settings.max_image_pixels):
            raise RowRejected(
                "image_too_large", f"{width:,} x {height:,} pixels; max_image_pixels is {limit:,}"
            )
        with _huge_turn if width * height > _HUGE_PIXELS else nullcontext():
            image = decode_image(data, self._settings.decode)
            pixels_sha256 = None
            if role == "observation":
                pixels = hashlib.sha256(f"{image.width}x{image.height}\0".encode())
                pixels.update(image.tobytes())
                pixels_sha256 = pixels.hexdigest()
        return ImageFacts(key, role, digest, image.width, image.height, pixels_sha256)
