"""Finds tasks that are unfit to train on, and passes that may not have been earned."""
