"""How ranks start, talk and end.

`contract` is what the checker sees, and `launcher` starts ranks on this machine; `in_place` does
the same on a process group that exists. `processes` and the fork server's three files never import
torch, so that the pytest plugin can start the fork server while pytest is still collecting.
"""
