"""Where a fault can land (sites, families, taps) and what it does (faults, schedule, injection)."""
