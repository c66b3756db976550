"""Starts ranks, carries their messages and watches them."""
