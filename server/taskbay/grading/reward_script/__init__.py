"""Runs a test script that writes its own reward to /logs/verifier, or prints its tests' results."""
