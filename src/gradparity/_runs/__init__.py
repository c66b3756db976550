"""Starts the processes of one check, connects them to the checker, and writes the report."""
