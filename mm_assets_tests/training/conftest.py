import shutil
from functools import cache

import pytest

from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.tiny.templates import CHATML, QWEN_PICTURE
from mm_assets_tests.kit.trainers import write_rows

# TRL's DPO also scores what follows a reply's last special token, so here nothing does.
ENDS_AT_ONCE = CHATML.replace("PICTURE", QWEN_PICTURE).replace("<|im_end|>\\n", "<|im_end|>")


@pytest.fixture(scope="session")
def built_rows(tiny, tmp_path_factory):
    @cache
    def build(model_type, pairs=False, reference=False, **settings):
        model = tiny(model_type, template=ENDS_AT_ONCE) if pairs else tiny(model_type)
        chats = write_rows(tmp_path_factory.mktemp("rows"), model, pairs)
        chats.build(
            precision="float32", **settings, **{"reference_model": model} if reference else {}
        )
        return chats

    return build


@pytest.fixture
def rows(built_rows, tmp_path):
    """Gives the test its own copy of a source and its store."""

    def copy(*arguments, name="rows", **settings):
        built = built_rows(*arguments, **settings)
        return Chats(shutil.copytree(built.folder, tmp_path / name), built.model)

    return copy
