"""The target that uploads tables to BCLink, through the command-line programs on its host.

target.py   `BclinkTarget` and its reader
client.py   runs the host's programs, and waits for upload jobs
tables.py   the host's tables, and the manifest of carrot's rows in them
writer.py   deletes obsolete rows, and uploads new ones
links.py    does the same for `fact_relationship`, which has no key
"""
