"""The entry point of `python -m uapjax`."""

from uapjax.cli import main

main()
