"""The options of `taskbay run` that say who plays."""
