"""File formats that several targets and tasks write or read.

csv_writer.py    writes `OutputBatch`es as delimited text
csv_quoting.py   quotes and joins Arrow arrays; apart from the writer so that its users need not import Polars
gzip_writer.py   parallel gzip
scanner.py       reads published delimited and Parquet files
"""
