"""From checked configs to stored results: identify, validate, plan, and execute on workers."""
