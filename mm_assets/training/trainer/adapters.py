"""Takes PEFT's adapters out of the part of a model that cached features stand for."""

import re
from typing import Any

from mm_assets.encoders.forward.arguments import without_adapters
from mm_assets.encoders.live_tower import is_untrained
from mm_assets.encoders.transformers import parts
from mm_assets.errors import ModelError


def drop_tower_adapters(model: Any, cut: str) -> None:
    if not hasattr(model, "peft_config"):
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    inner, dropped = without_adapters(model), []
    cached = set(map(id, parts.tower_weights(inner, cut).values()))
    for name, module in list(inner.named_modules()):
        if not isinstance(module, BaseTunerLayer | ModulesToSaveWrapper):
            continue
        if cached.isdisjoint(map(id, module.parameters())):
            continue
        if isinstance(module, ModulesToSaveWrapper):
            raise ModelError(
                f"modules_to_save names {name}, which the cache's features stand for. Leave it "
                'out; to train a projector, build the cache with cut = "tower".'
            )
        if not is_untrained(module, model.peft_config):
            raise ModelError(
                f"The adapter on {name} may change the vision tower, which the cache's features "
                "stand for. Keep it out with exclude_modules, or merge it and build the cache "
                "from the merged model."
            )
        inner.set_submodule(name, module.get_base_layer())
        dropped.append(name)
    # Or loading the saved adapter would put new ones there, and miss their weights.
    for config in model.peft_config.values() if dropped else ():
        before = config.exclude_modules or ()
        if isinstance(before, str):
            config.exclude_modules = "|".join([f"(?:{before})", *map(re.escape, dropped)])
        else:
            config.exclude_modules = {*before, *dropped}
