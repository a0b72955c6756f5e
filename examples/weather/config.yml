# Daily weather by country, from generated readings. It needs no network:
#   cd examples/weather && carrot etl --config config.yml
params:
  rows: 50000

plugins: [tasks.py]

resources:
  - resource_kind: duckdb
    params: {database_path: data/weather.duckdb}

assets:
  - asset_key: station_readings
    task_type: made_up_readings
    description: Generates synthetic readings, instead of downloading them
    params:
      rows: "{{params.rows}}"
      destination: data/readings.parquet

  - asset_key: readings
    task_type: file_to_table
    description: A row for each reading of a station
    params:
      source_file_uri: data/readings.parquet
      destination_table_id: readings
    checks:
      - not_null: [station, day]
      - range: {column: high, min: -90, max: 60}

  - asset_key: countries
    task_type: file_to_table
    params:
      source_file_uri: countries.csv
      destination_table_id: countries
    checks:
      - unique: code

  - asset_key: daily_weather
    task_type: sql
    description: The readings aggregated by country and day
    params: {query: daily_weather.sql, is_file: true}
    checks:
      - not_null: country

  - asset_key: export
    task_type: table_to_file
    params:
      source_table_id: daily_weather
      destination_file_uri: data/daily_weather.csv

jobs:
  - job_id: nightly
    asset_selection: ["*export"]
    triggers:
      - trigger_id: at_three
        trigger_type: schedule
        params:
          schedule_kind: cron
          schedule_params: {cron_schedule: "0 3 * * *"}
