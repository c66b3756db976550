"""Walks the reference through the stages behind the ranks, and has each one judged."""
