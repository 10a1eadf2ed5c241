"""Reads and writes the files of runs, exports, sweeps and searches."""
