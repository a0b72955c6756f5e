"""The target that publishes tables as TSV, CSV or Parquet files in a directory.

target.py     `DirectoryTarget`
manifest.py   the record of carrot's files, and the journaled commit that replaces them
writer.py     assigns chunks to files, and writes the files that changed
reader.py     reads the published files back
"""
