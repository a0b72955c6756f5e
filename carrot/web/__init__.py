"""The static site of `carrot etl docs`: the asset graph, a data dictionary and column lineage.

- `static_site`: the entry point (`write_site`), which renders the Jinja templates in `templates/`.
- `data_dictionary`: the model of tables, columns and the lineage between them.
- `dictionary_builder`: fills a `DataDictionary` from the asset graph.
- `lineage/`: derives the lineage of each type of task.
- `graph_layout`, `charts`, `area_map`: compute the coordinates of the SVG diagrams, line charts and maps.

To give a new task type column lineage, add a module to `lineage/` and call it from `DictionaryBuilder`.
"""
