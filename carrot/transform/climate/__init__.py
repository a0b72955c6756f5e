"""Downloads gridded weather data, and aggregates it over polygons.

A zone is all the polygons that share an id. Messages and docs call it an area.

- `download_tasks`: the tasks `gridmet` and `census_shapes`. Add a public data source here.
- `task`, `options`: the task `zonal_statistics` and its parameters. They import no data library.
- `zonal_run`: one run of that task. It calls the modules below.
- `grid`, `grid_axes`: the variables of a NetCDF file, and the geometry of their cells.
- `cf_decoding`, `time_axis`: what stored values and times mean. xarray decodes them.
- `shape_reader`, `geometry`, `rasterization`: from a file of polygons to the cells that each zone covers. They are
  imported only if that result is not cached. Add a shape format to `shape_reader`.
- `weights`: the coverage cache, population weights and the sparse matrices.
- `slab_reader`, `aggregation`: read the grid and multiply it by the weights. Add a statistic to `aggregation`.
- `output`: writes the result as Parquet or CSV.
"""
