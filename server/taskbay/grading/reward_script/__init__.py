"""Runs a test script that writes its own reward to /logs/verifier, as Harbor's and MiMo's do."""
