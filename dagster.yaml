# Read by `dagster dev` in this folder. It shares the history of the default store, so runs of
# `mm-assets build` show there too.
telemetry:
  enabled: false
nux:
  enabled: false
storage:
  sqlite:
    base_dir: .mm-assets/dagster
local_artifact_storage:
  module: dagster._core.storage.root
  class: LocalArtifactStorage
  config:
    base_dir: .mm-assets/dagster
compute_logs:
  module: dagster._core.storage.local_compute_log_manager
  class: LocalComputeLogManager
  config:
    base_dir: .mm-assets/dagster/storage
