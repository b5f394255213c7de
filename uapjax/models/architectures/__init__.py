"""The built-in architectures, in Flax NNX. All of them take NHWC inputs.

Each architecture declares a `behavior_version`, which is part of the run id. Increment it whenever
a change alters the outputs or gradients; `tests/models/test_behavior_versions.py` pins the outputs.

Do not rename an attribute that contains a layer or a weight. Its name is the key in checkpoints
and in `Classifier.features`, and it determines the leaf order of the weight digest.
"""
