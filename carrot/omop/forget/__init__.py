"""Implements `forget`, which permanently erases persons from everything that carrot wrote.

An erasure is committed once the hashes of the ids are in the config's erasure list. Every later step can be repeated.

- `request`: the entry point. It reads and counts the ids, commits the erasure and applies it to each output.
- `completion`: applies it to everything else. Add a step there for any new copy of patient data outside an output.
- `resumption`: lets the next build finish an interrupted erasure.
"""
