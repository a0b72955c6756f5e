# Run with: carrot etl --config config.yml
transform:
  data:
    input: dumps/       # Each subdirectory is a dump. A later run maps only new or changed dumps.
    rules: rules.json   # Replace this with your own export from Carrot Mapper.
    output: omop/
    merge_output: true  # One file for each CDM table.
