"""Opens the pool that the settings ask for."""

from contextlib import AbstractContextManager, closing
from importlib.util import find_spec

from mm_assets.errors import SettingsError
from mm_assets.pipeline.executors.local import LocalPool
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.worker import Pool


def open_pool(
    inputs: Inputs, run_id: str, progress: Progress, rows: int = 0
) -> AbstractContextManager[Pool]:
    """`rows` are those that its CPU tasks will read, if processes would speed them up."""
    if inputs.settings.dask_scheduler is None:
        return closing(LocalPool(inputs, run_id, progress, rows))
    if find_spec("distributed") is None:
        raise SettingsError('dask_scheduler needs Dask. Install "mm-assets[dask]".')
    from mm_assets.pipeline.executors.dask_pool import DaskPool

    return closing(DaskPool(inputs, run_id, progress))
