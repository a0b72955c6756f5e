"""Clients for open-data portals. The tasks that load their data are in `carrot.transform.open_data`.

    base      the `PortalSource` interface, and the HTTP client that all portals share
    census    the U.S. Census Bureau's API
    socrata   Socrata portals

To add a portal, subclass `PortalSource` here, and return it from the `create_source` of a new `OpenDataTask`. A run
with nothing to do imports these modules, so they import Arrow inside functions.
"""
