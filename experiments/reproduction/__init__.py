"""The parts of reproduce.py: the process launcher, and the tests of the paper's findings."""
