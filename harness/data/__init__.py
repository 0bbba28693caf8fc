"""From documents to the tokens of each microbatch."""
