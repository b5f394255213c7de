"""Load classifiers by name: built-in architectures, checkpoints, hub models and user factories."""
