"""The machine and the process: sizes, folders, forks and the debug switch.

Every layer may import this.
"""
