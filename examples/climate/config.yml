# Downloads a year of gridMET and the Census Bureau's shapes (about 700 MB), averages the grid over each area,
# and builds bronze, silver and gold tables. offline.yml runs the same pipeline on generated data.
#   carrot etl --config config.yml run --param band=tmmx --param date=2019-01-15 --param geography=zcta
params:
  band: tmmx          # or tmmn; the models support only the temperature bands
  geography: zcta     # or county
  date: 2019-01-15
  year: "{{#date}}{{params.date}}|%Y{{/date}}"
  dates: "{{params.date}}"   # for the whole year, pass --param dates=2019
  folder: data

resources:
  - resource_kind: duckdb
    params: {database_path: "{{params.folder}}/climate.duckdb"}
  # For PostgreSQL, use this resource instead:
  # - resource_kind: postgres
  #   params: {url: "${PG_URL}"}

assets:
  - asset_key: grid
    task_type: gridmet
    params:
      band: "{{params.band}}"
      year: "{{params.year}}"
      destination_file_path: &grid "{{params.folder}}/{{params.band}}_{{params.year}}.nc"

  - asset_key: shapes
    task_type: census_shapes
    params:
      geography: "{{params.geography}}"
      year: "{{params.year}}"
      destination_file_path: &shapes "{{params.folder}}/{{params.geography}}_{{params.year}}.zip"

  - asset_key: places
    task_type: url_file_download
    description: The state and city of each ZIP code, from www.geonames.org (CC BY 4.0)
    params:
      source_url: https://download.geonames.org/export/zip/US.zip
      destination_file_path: &places "{{params.folder}}/US.zip"

  - asset_key: by_area
    task_type: zonal_statistics
    description: The mean of each area for each day
    params:
      grid: *grid
      variable: "{{params.band}}"
      shapes: *shapes
      geography: "{{params.geography}}"
      dates: "{{params.dates}}"
      destination_file_path: &means "{{params.folder}}/{{params.band}}_{{params.geography}}_{{params.year}}.parquet"

  - asset_key: temperatures
    task_type: model
    params:
      registry: "{{params.geography}}_model.yml"
      inputs: {bronze_temperature: *means}
      zip_table: *places
      write_mode: w   # drops the rows of earlier runs; by default, each year's rows are added to them
