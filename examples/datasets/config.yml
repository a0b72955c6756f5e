# Builds two synthetic sources, from snapshots to the grapher tables. It needs no network:
#   carrot etl --config config.yml run electricity --grapher
#   carrot etl --config config.yml docs --output data/site
dags: [dag/main.yml]

resources:
  - resource_kind: duckdb
    params: {database_path: data/warehouse.duckdb}
