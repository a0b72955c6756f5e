# Counts asthma diagnoses by the day's maximum temperature at the patient's ZIP code. The patients are synthetic.
#   carrot etl --config config.yml
# carrot then watches for changes. Copy later/2019-q3 into dumps/: the gold table is rebuilt, and the grid is not reread.
settings:
  listen_for_changes: true

params:
  year: 2019
  folder: data/offline

# This plugin generates the grid and the shapes. To download real ones, remove it and set the param `folder` to `data`.
plugins: [../climate/made_up.py]

resources:
  - resource_kind: duckdb
    params: {database_path: "{{params.folder}}/health.duckdb"}

transform:
  data:
    input: dumps
    rules: rules.json
    output: data/omop

assets:
  - asset_key: grid
    task_type: gridmet
    params:
      band: tmmx
      year: "{{params.year}}"
      destination_file_path: &grid "{{params.folder}}/tmmx_{{params.year}}.nc"

  - asset_key: shapes
    task_type: census_shapes
    params:
      geography: zcta
      year: "{{params.year}}"
      destination_file_path: &shapes "{{params.folder}}/zcta_{{params.year}}.zip"

  - asset_key: by_area
    task_type: zonal_statistics
    params:
      grid: *grid
      variable: tmmx
      shapes: *shapes
      geography: zcta
      destination_file_path: &means "{{params.folder}}/tmmx_zcta_{{params.year}}.parquet"

  - asset_key: daily_highs
    task_type: file_to_table
    params: {source_file_uri: *means, destination_table_id: daily_highs}

  - asset_key: homes
    task_type: file_to_table
    description: Each patient's ZIP codes, with the date from which each applies
    params:
      source_file_uri: dumps/*/patients.csv
      destination_table_id: homes
      columns: {patient_id: text, zip: text, living_there_since: date}

  - asset_key: gold
    task_type: sql
    params: {query: heat_and_health.sql, is_file: true}

  - asset_key: report
    task_type: table_to_file
    params:
      source_table_id: gold_asthma_by_heat
      destination_file_uri: data/asthma_by_heat.csv
