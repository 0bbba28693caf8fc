"""The `trainsdc` command. Data goes to stdout; progress and messages go to stderr."""
