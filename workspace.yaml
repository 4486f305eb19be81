load_from:
  - python_module:
      module_name: mm_assets.definitions
      location_name: mm_assets
