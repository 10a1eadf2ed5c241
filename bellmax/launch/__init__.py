"""The command line. Each command has a module, whose docstring is its usage text."""
