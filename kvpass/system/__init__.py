"""The machine and the process: sizes, control groups, folders, forks, the collector and the debug switch.

Every layer may import this.
"""
