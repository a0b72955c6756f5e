"""The built-in tasks that derive data, other than the OMOP job in `carrot.omop`.

    tables/        load a file into a warehouse table, run SQL, and export a table
    models/        bronze, silver and gold tables from a data model in Dorieh's YAML
    climate/       statistics of gridded weather data over polygons
    open_data/     raw, standardized and clean tables from Socrata and Census portals
    datasets/      versioned datasets in the layout of Our World in Data's ETL
    pseudonymise   salted hashing of id columns

To add a task, subclass `Task` or `WarehouseTask` in the package for its subject, and register it in
`carrot.pipeline.task_registry`. This package and `carrot.omop` do not import each other.
"""
