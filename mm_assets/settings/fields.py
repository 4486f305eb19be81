"""The settings: one flat model, put together from the groups that the launchpad shows."""

import json
import re
from collections.abc import Mapping
from datetime import date
from string import Formatter
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from mm_assets.settings.datasets import DATASET, NOT_INHERITED, checked_datasets, checked_eval_sets

CAPS = (960, 896, 832, 768, 704, 640, 576, 512, 448, 384, 320, 256, 224, 192, 160, 128, 96, 64)
DEFAULT_STORE = ".mm-assets"
SCORERS = ("teacher", "reference")
"""The optional models that read the samples. Each is named by `KIND_model`."""
MODELS = {"model": "revision", **{f"{kind}_model": f"{kind}_revision" for kind in SCORERS}}
MODEL_PLACES = (*MODELS, *MODELS.values())
SOURCE_PLACES = ("source", "overlay", "image_root")
PLACES = (*SOURCE_PLACES, "store")
SPLIT_SETTINGS = (
    "split_unit",
    "test_fraction",
    "min_test_groups",
    "max_test_groups",
    "validation_fraction",
    "min_validation_groups",
    "max_validation_groups",
)
"""Their values name the ledger. Adding one would start a new ledger in every store."""
_SET_BY_THE_BUILD = ("messages", "tools", "add_generation_prompt", "strftime_now")


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def holds_credentials(location: str) -> bool:
    return is_url(location) and re.search(r"://[^/]*:.*@|://[^/]*@|\?", location) is not None


def _setting(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


def _require_fields(template: str, allowed: set[str], required: set[str]) -> str:
    parts = [part for part in Formatter().parse(template) if part[1] is not None]
    names = {name for _, name, _, _ in parts}
    if not required <= names <= allowed or any(spec or flag for _, _, spec, flag in parts):
        fields = ", ".join(f"{{{name}}}" for name in sorted(allowed))
        raise ValueError(f"{'must' if required else 'may'} hold {fields} and no other field")
    return template


class _Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class SourceSettings(_Group):
    source: str | None = _setting(None, "The data: a file, a folder or a URL.")
    datasets: dict[str, Any] = _setting(
        {}, "Several sources by name, each with its own `source`, `weight`, `license` and so on."
    )
    eval_sets: list[Any] = _setting(
        [], "Evaluation data. Rows that overlap it are left out of `train`."
    )
    where: str | None = _setting(
        None, "An SQL condition. Samples that do not meet it are left out."
    )
    drop_duplicates: bool = _setting(False, "Keep only the first of identical conversations.")
    include: list[str] = _setting(
        [], "Globs that pick configs, which are the source's top folders. Empty picks all."
    )
    layout: str | None = _setting(
        None,
        "The rows' layout: `messages`, `pairs`, `prompt`, `preference`, `prompt_only`, `caption` "
        "or `zebra`. If unset, it is recognised from each file's field names.",
    )
    columns: dict[str, str] = _setting(
        {}, "Your names for a layout's fields, such as `prompt=problem`."
    )
    prompt_template: str | None = _setting(
        None, "A Jinja template over a row's fields, which writes the user's turn."
    )
    reply_template: str | None = _setting(
        None, "A Jinja template over a row's fields, which writes the reply."
    )
    ignore_fields: list[str] = _setting(
        [],
        "Fields and message keys that may be ignored, though they look like part of the "
        "conversation.",
    )
    image_root: str | None = _setting(
        None,
        "The folder or URL that image and video paths are relative to. If unset, it is looked for "
        "in the source.",
    )
    image_placeholder: str = _setting(
        "<image>", "The marker in a text that stands for the row's next image.", min_length=1
    )
    caption_prompt: str = _setting(
        "Describe this image.",
        "The user's turn for a row that has only a caption. It may be empty.",
    )
    taught_turns: Literal["all", "last"] = _setting(
        "all", "Which assistant turns the loss is computed on."
    )
    keep_columns: list[str] | None = _setting(
        None,
        "Globs for the fields to keep as metadata. If unset, those that the layout does not read.",
    )
    source_splits: bool | None = _setting(
        None,
        "Whether files with names such as `test` or `val` are held out. If unset, they are, and "
        "an ambiguous name is an error.",
    )
    partition_rows: int = _setting(
        4096, "The average number of rows in a partition of a large file.", ge=1
    )
    max_source_shards: int | None = _setting(
        None, "Build only the first N files, as a trial.", ge=1
    )
    overlay: str | None = _setting(
        None,
        "A second copy of the data, as a folder or URL, with image columns that the source lacks.",
    )
    overlay_configs: list[str] = _setting(
        ["Scientific Reasoning - Graph Algorithms"], "Globs for the configs that have an overlay."
    )
    overlay_required_columns: list[str] = _setting(
        [f"reasoning_image_{number}" for number in range(10, 20)],
        "A file of those configs needs the overlay if it lacks any of these columns.",
    )
    overlay_columns: str = _setting(
        "reasoning_image_*", "A glob for the columns that may be taken from the overlay."
    )
    overlay_path: str = _setting(
        "data/{name}",
        "Where a file's counterpart is in the overlay. It may use `{name}`, `{config}` and "
        "`{path}`.",
    )
    decode: Literal["visual", "plain"] = _setting(
        "visual",
        "`visual` applies EXIF rotation and puts transparent images on white. `plain` is Pillow's "
        "bare conversion to RGB.",
    )
    max_text_characters: int = _setting(
        1_000_000, "A row with more text than this is rejected.", ge=1
    )
    max_references: int = _setting(
        512, "A row with more images and clips than this is rejected.", ge=1
    )
    max_image_pixels: int = _setting(
        200_000_000,
        "A row is rejected if one of its images has more pixels than this.",
        ge=1,
        le=2_000_000_000,
    )
    video_fps: float | None = _setting(
        None,
        "How many frames to take from each second of a clip. If unset, the processor's rate, or "
        "else 2. It is also the rate of a list of frames that has no `fps`.",
        gt=0,
        le=1000,
    )

    _check_datasets = field_validator("datasets")(checked_datasets)
    _check_eval_sets = field_validator("eval_sets")(checked_eval_sets)

    @field_validator("overlay_path")
    @classmethod
    def _check_overlay_path(cls, template: str) -> str:
        return _require_fields(template, {"name", "config", "path"}, set())


class ModelSettings(_Group):
    model: str = _setting("ShareLab-SII/UniAR-SFT", "The model's Hub id or folder.", min_length=1)
    revision: str | None = _setting(None, "The model's branch, tag or commit on the Hub.")
    tower: Literal["root", "bsq_encoder"] = _setting(
        "root", "Which of a UniAR checkpoint's two copies of the vision tower to read."
    )
    precision: Literal["bfloat16", "float32"] = _setting(
        "bfloat16", "The type that the vision tower computes in."
    )
    cut: Literal["projector", "tower"] = _setting(
        "projector", "Whose output is cached. With `tower`, the projector can still be trained."
    )
    feature_dtype: Literal["bfloat16", "float32", "int8"] | None = _setting(
        None, "The type that features are stored in. If unset, the same as `precision`."
    )
    profile: (
        Literal["checkpoint", "legacy_cap_qwen", "understanding_input_grid16_target"] | None
    ) = _setting(
        None,
        "How Qwen3-VL and UniAR resize images. If unset, `checkpoint` for Qwen3-VL and "
        "`legacy_cap_qwen` for UniAR.",
    )
    max_long_edge: int = _setting(
        CAPS[0], "Under `legacy_cap_qwen`, the longest side that an image may keep.", ge=CAPS[-1]
    )
    max_sequence_length: int | None = _setting(
        None,
        "A row with more tokens than this is rejected. If unset, the model's context length, but "
        "at most 32,768.",
        ge=1,
    )
    max_aspect_ratio: float = _setting(
        200.0, "A row is rejected if an image or a clip is thinner than this.", ge=1
    )
    min_pixels: int | None = _setting(
        None, "Replaces the processor's `min_pixels`, if it has that option.", ge=1
    )
    max_pixels: int | None = _setting(
        None, "Replaces the processor's `max_pixels`, if it has that option.", ge=1
    )
    video_max_frames: int | None = _setting(
        None, "The most frames to take from a clip. If unset, the processor decides.", ge=1
    )
    target_canvas_size: int = _setting(
        512,
        "Under `understanding_input_grid16_target`, the side of the square that a reply's image "
        "is centred on.",
        ge=1,
        le=8192,
    )
    target_background: int = _setting(128, "The grey level of that square.", ge=0, le=255)
    image_splitting: bool | None = _setting(
        None,
        "Whether images are cut into tiles, as SmolVLM's are. If unset, the processor decides.",
    )
    allowed_special_tokens: list[str] = _setting(
        [], "Special tokens that a Zebra-CoT row may use. Any other is tokenised as text."
    )
    chat_template: Literal["checkpoint", "chatml"] = _setting(
        "checkpoint",
        "`chatml` uses plain ChatML, for a Qwen model whose own template drops tools, reasoning "
        "or a reply's images.",
    )
    template_date: str = _setting(
        "2025-01-01", "The date given to a chat template that asks for today's."
    )
    template_variables: dict[str, Any] = _setting(
        {}, "Further variables for the chat template, such as `enable_thinking`."
    )
    marker_format: str = _setting(
        "<image_gen> generate image {height} {width}",
        "The text before each image that UniAR learns to generate.",
    )
    trace_format: str = _setting(
        "{trace}", "Wraps a Zebra-CoT trace, for example in thinking tags."
    )
    answer_format: str = _setting(
        "\nFinal Answer: {answer}", "The text that follows a Zebra-CoT trace."
    )
    system_prompt: str | None = _setting(None, "A system turn for each row that has none.")
    strip_thought_prefixes: bool = _setting(False, "Remove `THOUGHT n:` from Zebra-CoT traces.")
    teacher_model: str | None = _setting(
        None,
        "A model or LoRA adapter to distil from, as a Hub id or folder. Its top-k "
        "log-probabilities are cached.",
    )
    teacher_revision: str | None = _setting(None, "The teacher's branch, tag or commit on the Hub.")
    teacher_top_k: int = _setting(
        32, "How many of the teacher's likeliest tokens are kept for each label.", ge=1
    )
    reference_model: str | None = _setting(
        None,
        "DPO's reference model or LoRA adapter, as a Hub id or folder. Its log-probabilities are "
        "cached.",
    )
    reference_revision: str | None = _setting(
        None, "The reference model's branch, tag or commit on the Hub."
    )

    @property
    def scorers(self) -> list[str]:
        return [kind for kind in SCORERS if getattr(self, f"{kind}_model")]

    @field_validator("trace_format")
    @classmethod
    def _check_trace_format(cls, template: str) -> str:
        if template.count("{trace}") != 1:
            raise ValueError("must hold {trace} exactly once")
        return template

    @field_validator("answer_format")
    @classmethod
    def _check_answer_format(cls, template: str) -> str:
        return _require_fields(template, {"answer"}, {"answer"})

    @field_validator("template_date", mode="before")
    @classmethod
    def _check_template_date(cls, day: Any) -> str:
        return date.fromisoformat(str(day)).isoformat()

    @field_validator("template_variables")
    @classmethod
    def _check_template_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name, value in variables.items():
            if name in _SET_BY_THE_BUILD or not name.isidentifier():
                raise ValueError(f"cannot set {name!r}, which is the build's own or is no name")
            if value is None:
                raise ValueError(f"has no value for {name}")
        # NAME=false on a command line gives a text, which a template would take as true.
        flags = {"true": True, "false": False}
        read = {name: flags.get(str(value).lower(), value) for name, value in variables.items()}
        return json.loads(json.dumps(read, default=str))

    @field_validator("marker_format")
    @classmethod
    def _check_marker_format(cls, template: str) -> str:
        if template.count("<image_gen>") != 1:
            raise ValueError("must hold <image_gen> exactly once")
        return _require_fields(template, {"height", "width"}, set())


class StoreSettings(_Group):
    store: str = _setting(
        DEFAULT_STORE, "The folder or URL that the cache is written to.", min_length=1
    )
    split_unit: Literal["images", "group"] = _setting(
        "images",
        "`images` keeps all rows that share an image in one split. `group` does so only if their "
        "question is the same too.",
    )
    test_fraction: float = _setting(
        0.01,
        "The share of each config to hold out as `test`. Rows that must share a split count once.",
        ge=0,
        lt=1,
    )
    min_test_groups: int = _setting(
        1, "The smallest size of a config's `test`, counted in the same way.", ge=0
    )
    max_test_groups: int = _setting(500, "The largest size of a config's `test`.", ge=0)
    validation_fraction: float = _setting(
        0.0025, "The share of each config to hold out as `validation`.", ge=0, lt=1
    )
    min_validation_groups: int = _setting(1, "The smallest size of a config's `validation`.", ge=0)
    max_validation_groups: int = _setting(100, "The largest size of a config's `validation`.", ge=0)
    max_reject_fraction: float | None = _setting(
        None,
        "The build fails if a config loses a larger share of its rows. If unset, the limit is a "
        "half, for configs of 20 rows or more.",
        ge=0,
        le=1,
    )
    lock_timeout: float = _setting(
        3600.0, "How many seconds to wait for another build of the same store.", ge=0
    )
    rebuild_cron: str = _setting("0 2 * * *", "When Dagster's rebuild schedule runs.")
    audit_cron: str = _setting("0 6 * * 0", "When Dagster's audit schedule runs.")
    timezone: str = _setting("UTC", "The time zone of both schedules.")
    settle_seconds: float = _setting(
        60.0,
        "Dagster's automation waits until the source has not changed for this many seconds.",
        ge=0,
    )

    pages_url: str | None = _setting(
        None,
        "The address of the store browser in Dagster's links, if a proxy serves it. If unset, a "
        "port on 127.0.0.1.",
        pattern=r"^https?://[^\s()<>?#@]+$",
    )

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, OSError) as error:
            raise ValueError("is not an IANA time zone such as Europe/Paris") from error
        return name

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.test_fraction + self.validation_fraction >= 1:
            raise ValueError("test_fraction and validation_fraction leave nothing for train")
        for split in ("test", "validation"):
            if getattr(self, f"min_{split}_groups") > getattr(self, f"max_{split}_groups"):
                raise ValueError(f"min_{split}_groups is above max_{split}_groups")
        return self


class GpuSettings(_Group):
    device: str = _setting(
        "auto", "Where the tower runs: `auto`, `cpu`, `mps`, `cuda` (every GPU) or `cuda:N`."
    )
    max_vision_patch_tokens: int | None = _setting(
        None,
        "The tower's batch size, in patches. If unset, 32,768 on CUDA and 4,096 elsewhere.",
        ge=1,
    )
    cpu_workers: int = _setting(
        1, "How many processes encode on the CPU. Each loads its own tower.", ge=1
    )
    checkpoint_seconds: float = _setting(
        30.0, "Features are saved every so many seconds, so a crash loses no more than that.", ge=0
    )
    dask_scheduler: str | None = _setting(
        None, "The address of a Dask scheduler, to build on a cluster."
    )
    dask_timeout: float = _setting(
        60.0, "How many seconds to wait for the scheduler, or for a suitable worker.", gt=0
    )

    @field_validator("device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
            raise ValueError("must be auto, cpu, mps, cuda or cuda:N")
        return name


class Settings(GpuSettings, StoreSettings, ModelSettings, SourceSettings):
    @field_validator("*", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: Any, info: Any) -> Any:
        optional = cls.model_fields[info.field_name].default is None
        return None if optional and isinstance(value, str) and not value.strip() else value

    @field_validator(*PLACES, *MODELS, "dask_scheduler")
    @classmethod
    def _refuse_credentials(cls, location: str | None) -> str | None:
        # Locations are written to records and logs, so they must not be able to hold a secret.
        if location and holds_credentials(location):
            raise ValueError("holds credentials or a query; give credentials in the environment")
        return location

    @field_validator("*")
    @classmethod
    def _require_unicode(cls, value: Any) -> Any:
        if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
            raise ValueError("is not valid UTF-8")
        return value

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        tables = [*self.datasets.values(), *self.eval_sets]
        places = [table[name] for table in tables for name in SOURCE_PLACES if name in table]
        if self.store in (self.source, self.overlay, *places):
            raise ValueError("the store needs a folder of its own, not the source's or overlay's")
        if any(map(holds_credentials, places)):
            raise ValueError(
                "a location holds credentials or a query; give them in the environment"
            )
        if self.source and "source" in self.datasets.get(DATASET, ()):
            raise ValueError(f"source and datasets.{DATASET} both name that dataset's source")
        return self

    @property
    def dataset_names(self) -> list[str]:
        names = [DATASET] if self.source else []
        return list(dict.fromkeys([*names, *self.datasets])) or [DATASET]

    def of(self, dataset: str) -> Self:
        """With a dataset's own values in place of the general ones."""
        table, fields = self.datasets.get(dataset, {}), type(self).model_fields
        own = {name: value for name, value in table.items() if name in fields}
        if dataset != DATASET:
            own = {name: fields[name].default for name in NOT_INHERITED} | own
        return self.model_copy(update=own) if own else self

    def moved(self, places: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The changes that give datasets, by name, other values of `SOURCE_PLACES`."""
        tables = {name: dict(table) for name, table in self.datasets.items()}
        changes: dict[str, Any] = {"datasets": tables} if tables else {}
        for dataset, values in places.items():
            table = tables.get(dataset, {})
            for name, place in values.items():
                (changes if dataset == DATASET and name not in table else table)[name] = place
        return changes

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}
