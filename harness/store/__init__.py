"""The store, from the writer's side. `trainsdc.analysis.records` defines the format."""
