"""WebDataset: a tar in which neighbouring files with one stem make a sample."""

import json
import posixpath
import re
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby

from mm_assets.conversation import Stretch
from mm_assets.errors import RowRejected
from mm_assets.sources.clips.files import set_aside
from mm_assets.sources.clips.limits import MOST_BYTES
from mm_assets.sources.containers.base import (
    LONGEST_ROW,
    Broken,
    BrokenRow,
    Container,
    Mark,
    Record,
    Unreadable,
    between,
    too_long,
)
from mm_assets.sources.containers.json_text import parse_line
from mm_assets.sources.pictures.roots import spellings
from mm_assets.sources.pictures.values import is_clip_name, is_picture_name

_SOUNDS = ("wav", "mp3", "flac", "ogg", "opus", "m4a", "aac")
_CLIP_FIELDS = ("videos", "video", "video_path")
_TEXTS = ("txt", "text", "caption", "cls", "question", "answer", "prompt", "response")
_ANNOTATION = re.compile(
    r"(?<![a-z])(mask|matte|alpha|seg|segm|segmentation|depth|thumb|thumbnail)s?(?![a-z])", re.I
)
_PLACE = re.compile(r"<[^<>/]{0,20}(?:image|img)[^<>]{0,20}>|'type': '\w*image", re.I)
_Leave = Callable[[int, int], Stretch] | None


class WebDataset(Container):
    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        first, offset = mark or (0, 0)
        self.file.seek(offset)
        misplaced: list[str] = []
        try:
            with tarfile.open(fileobj=self.file, mode="r:") as tar:
                samples = groupby(_files(tar, misplaced), _stem)
                for number, (stem, files) in enumerate(samples, first):
                    if wanted is None or between(wanted, number, number + 1):
                        yield _sample(tar, number, stem, files, self.stretch)
                # tarfile takes a damaged or absent header for the zeros that end an archive.
                self.file.seek(tar.offset)
                if set(self.file.read(2 * tarfile.RECORDSIZE)) != {0}:
                    raise tarfile.ReadError(f"there is no header at byte {tar.offset:,}")
        except tarfile.TarError as error:
            raise Broken(
                f"is truncated, damaged or not a tar ({error}). Download or copy it again."
            ) from error
        # Only now, so that the rows have shown whether it is a shard or some other archive.
        if misplaced:
            raise Unreadable(
                f"has its files out of order: {misplaced[0][:200]!r} is repeated, or lies apart "
                'from the others of its stem. Pack each file once, with "tar --sort=name".'
            )


def _files(tar: tarfile.TarFile, misplaced: list[str]) -> Iterator[tarfile.TarInfo]:
    stems, latest, neighbours = set[str](), "", set[str]()
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]
        if member.isfile() and not posixpath.basename(member.name).startswith("."):
            if (stem := _stem(member)) not in stems:
                latest, neighbours = stem, set()
            elif stem != latest or member.name in neighbours:
                misplaced.append(member.name)
            stems.add(stem)
            neighbours.add(member.name)
            yield member


def _stem(member: tarfile.TarInfo) -> str:
    folder, name = posixpath.split(member.name)
    return posixpath.join(folder, name.partition(".")[0])


def _sample(
    tar: tarfile.TarFile, number: int, stem: str, files: Iterator[tarfile.TarInfo], stretch: _Leave
) -> Record:
    first = next(files)
    record = Record(number, mark=[number, first.offset], place=f"the sample {stem[:100]!r}")
    try:
        _fill(record, tar, stem, chain([first], files), stretch)
    except RowRejected as fault:
        record.reject(fault)
    return record


def _fill(
    record: Record,
    tar: tarfile.TarFile,
    stem: str,
    files: Iterable[tarfile.TarInfo],
    stretch: _Leave,
) -> None:
    """Reads each file before the next header, since gzip goes back only by starting over."""
    size, listed = 0, dict[str, object]()
    fields: dict[str, object] = {}
    members: dict[str, bytes | Stretch] = {}
    clips: list[str] = []
    pictures: dict[str, bytes] = {}
    for member in files:
        suffix = member.name[len(stem) + 1 :]
        names = [*spellings(posixpath.basename(member.name)), suffix]
        if is_clip_name(member.name):
            members |= dict.fromkeys(names, _clip(tar, member, stretch))
            clips.append(suffix)
            continue
        if (size := size + member.size) > LONGEST_ROW:
            raise too_long()
        name, _, kind = suffix.rpartition(".")
        data = tar.extractfile(member).read()  # type: ignore[union-attr]
        if is_picture_name(member.name):
            members |= dict.fromkeys(names, data)
            pictures[suffix] = data
        elif kind.lower() == "json":
            text = data.decode("utf-8-sig", "surrogateescape")
            listed |= parse_line(f"{{{json.dumps(name)}: {text}}}" if name else text)
        elif kind.lower() in _TEXTS:
            fields[name or kind] = data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        elif kind.lower() in _SOUNDS:
            fields["audio"] = suffix
    for name, value in fields.items():
        in_json = listed.get(name) or value
        if name != "audio" and str(in_json).split() != str(value).split():
            raise BrokenRow(f"has {name[:100]!r} twice, with values that differ")
    fields = listed | fields
    are_clips_named = _names_members(fields, _CLIP_FIELDS, members)
    if clips and not are_clips_named:
        held = [members[suffix] for suffix in _in_natural_order(clips)]
        fields |= {"video": None, "video_path": None, "videos": held}
    are_frames = are_clips_named and not clips and not fields.keys() & {"image", "images"}
    if pictures and not are_frames and not _names_members(fields, ("images", "image"), members):
        # Whatever the JSON names is where the picture came from, and not where it is.
        places = len(_PLACE.findall(repr(fields))) if len(pictures) > 1 else 1
        fields |= {"image": None, **_picture_fields(pictures, places)}
        if fields["images"] != (in_order := list(pictures.values())):
            record.raw = {"images": in_order}
    record.fields, record.members = fields, members


def _names_members(
    fields: dict[str, object], keys: Sequence[str], members: Collection[str]
) -> bool:
    def are_members(named: object) -> bool:
        if isinstance(named, list):
            return all(map(are_members, named))
        return posixpath.basename(str(named)) in members

    return are_members(next(filter(None, map(fields.get, keys)), None))


def _clip(tar: tarfile.TarFile, member: tarfile.TarInfo, stretch: _Leave) -> Stretch:
    """It stays in the tar, unless that is compressed."""
    if member.size > MOST_BYTES:
        limit = f"the limit is {MOST_BYTES:,}"
        raise RowRejected("video_too_large", f"has a clip of {member.size:,} bytes; {limit}")
    if stretch and not member.issparse():
        return stretch(member.offset_data, member.size)
    return set_aside(tar.extractfile(member), member.size)  # type: ignore[arg-type]


def _picture_fields(pictures: dict[str, bytes], places: int) -> dict[str, object]:
    """`images`, and a field for each picture that may not be meant to be shown, by its suffix."""
    shown, doubtful = _in_natural_order(list(pictures)), []
    if places != len(shown):
        shown = [suffix for suffix in shown if not _ANNOTATION.search(suffix)] or shown
    if places != len(shown) and (main := next((s for s in shown if "." not in s), None)):
        doubtful = [s for s in shown if s != main and not re.search(r"\d", _qualifier(s))]
    listed = [pictures[suffix] for suffix in shown if suffix not in doubtful]
    return {"images": listed, **{suffix: pictures[suffix] for suffix in doubtful}}


def _in_natural_order(suffixes: list[str]) -> list[str]:
    """Numbers go by their value. Words keep the tar's order, as `before` and `after` must."""
    ranks: dict[str, int] = {}

    def key(suffix: str) -> list[int]:
        pieces = enumerate(re.split(r"(\d{1,18})", _qualifier(suffix)))
        return [int(one) if n % 2 else ranks.setdefault(one, len(ranks)) for n, one in pieces]

    return sorted(suffixes, key=key)


def _qualifier(suffix: str) -> str:
    return suffix.rpartition(".")[0]
