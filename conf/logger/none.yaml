# Only the store is written.
name: none
