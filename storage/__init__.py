"""Where a run is kept: its paths, write-once files and leases."""
