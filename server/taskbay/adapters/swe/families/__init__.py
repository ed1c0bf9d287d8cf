"""What is particular to each family of SWE tasks."""
