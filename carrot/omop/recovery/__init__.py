"""Rebuilds an output's state from its target.

- `state_recovery`: decides what is lost, and recovers the ids and the list of dumps. Start here.
- `part_restorer`: converts the published rows of a vanished file back to parts.
"""
