"""The schedules' settings, as Dagster reads them."""

from collections.abc import Iterable

import dagster as dg

from mm_assets.errors import SettingsError
from mm_assets.settings import Settings


def require_crons(
    settings: Settings, names: Iterable[str] = ("rebuild_cron", "audit_cron")
) -> None:
    for name in names:
        try:
            dg.ScheduleDefinition("tried", cron_schedule=getattr(settings, name), job_name="any")
        except dg.DagsterInvalidDefinitionError:
            raise SettingsError(
                f'Setting {name} is not a cron line, such as "0 2 * * *" for two each night.'
            ) from None
