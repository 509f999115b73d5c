"""`python -m jsnorm` is the `jsnorm` command."""

from jsnorm.cli.main import main

main()
