"""Passes, fails or excuses what the ranks did. Read `step.py` first."""
