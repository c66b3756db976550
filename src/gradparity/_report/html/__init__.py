"""The report as HTML, with no script and no external resource."""
