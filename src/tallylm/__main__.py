"""`python -m tallylm` is the `tallylm` command."""

from tallylm.cli import main

main()
