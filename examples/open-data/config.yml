# Building permits from a Socrata portal, joined to the Census Bureau's data for each ZIP code.
# portal.py is a mock server for both APIs, so the example needs no network:
#   python portal.py &
#   carrot etl --config config.yml
# Then edit permits.csv or data/sql/permits_standardized.sql, and run carrot again.
params:
  portal: http://127.0.0.1:8765

resources:
  - resource_kind: duckdb
    params: {database_path: data/warehouse.duckdb}

assets:
  - asset_key: permits
    task_type: socrata
    params:
      domain: "{{params.portal}}"
      table_id: demo-2024
      table_name: permits
      key: permit_id
      sql_folder: data/sql
    checks:
      - unique: permit_id
      - range: {column: cost, min: 0}

  - asset_key: catalog
    task_type: census_catalog
    params: {base_url: "{{params.portal}}"}

  - asset_key: acs_variables
    task_type: census_variables
    params: {base_url: "{{params.portal}}", identifier: 2021/acs/acs5}

  - asset_key: residents
    task_type: census
    params:
      base_url: "{{params.portal}}"
      identifier: 2021/acs/acs5
      variables: [B01003_001E, B19013_001E]
      geography: {for: "zip code tabulation area:*"}
      table_name: residents
      sql_folder: data/sql

  - asset_key: permits_by_zip
    task_type: sql
    params:
      query: |
        CREATE OR REPLACE TABLE dwh.permits_by_zip AS
        SELECT zip, count(*) AS permits, max(b01003_001e) AS people, max(b19013_001e) AS income
        FROM clean.permits_clean JOIN clean.residents_clean ON zip_code_tabulation_area = zip
        GROUP BY zip ORDER BY zip

  - asset_key: report
    task_type: table_to_file
    params: {source_table_id: dwh.permits_by_zip, destination_file_uri: data/permits_by_zip.csv}
