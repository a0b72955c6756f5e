"""Quarantines a dump whose new content looks like a mistake, until the user accepts it or fixes it.

- `dump_guards`: `DumpGuards`, which runs all checks. Add a new one to `quarantine_by_content`, with its limit under
  `expect`.
- `collisions`: the checks that compare a dump's person ids and record keys with those of other dumps.

`carrot.engine.quarantine` stores the quarantines and the user's decisions.
"""
