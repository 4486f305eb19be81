"""`mm-assets demo`."""

from mm_assets.cli.commands.build import run_and_print
from mm_assets.cli.options import JsonOption, ModelOption, SetOption, StoreOption, flags
from mm_assets.cli.output import say
from mm_assets.settings.fields import DEFAULT_STORE
from mm_assets.settings.resolution import environment_layer, flag_layer, merge


def demo(
    model: ModelOption = None,
    store: StoreOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a small corpus and an untrained stand-in model, and build a cache from them."""
    from mm_assets.demo.inputs import demo_inputs
    from mm_assets.store.store import Store

    # mm-assets.toml describes the user's own data, so the demo leaves it out.
    chosen = flag_layer(flags(assignments, model=model, store=store))
    location = merge([environment_layer(), chosen], None).settings.store
    inputs = demo_inputs(Store(location))
    run_and_print(
        lambda: merge([environment_layer(), flag_layer(inputs), chosen], None), None, as_json
    )
    if not as_json:
        option = f" --store {store}" if store not in (None, DEFAULT_STORE) else ""
        say(f"Next: mm-assets report{option}, mm-assets ui{option} or mm-assets audit{option}")
