"""Builds report.html: one page that describes an OMOP output and is safe to share.

- `quality_report`: the entry point (`evaluate_and_write_report`), which runs the checks and renders page.html.
- `mapping_statistics`: what happened to the source rows, from the state directory.
- `output_statistics`: what the output holds and which checks failed, from the quality evaluation.
- `sankey`: the layout of the diagram from source files to tables.
- `small_cell_suppression`: `RoundedCount`, which hides small counts.

To add a figure, compute it in one of the statistics modules as a `RoundedCount`, and pass it to the template in
`quality_report.write_report_files`. The static site in `carrot.web` also uses base.css.
"""
