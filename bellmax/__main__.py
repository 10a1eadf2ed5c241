"""`python -m bellmax`."""

from bellmax.launch.main import main

main()
