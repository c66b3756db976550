"""The report, as text, HTML and JSON."""
