"""Checks the arguments, joins the parts and raises."""
