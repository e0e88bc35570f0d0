"""One command that builds, tests and times everything on a Hopper machine.

See docs/internals/hardware.md.
"""
