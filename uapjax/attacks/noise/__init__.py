"""`ProjectedNoise`. Start with `descent.py`, which has the algorithm; `attack.py` configures it.

The parts of a step are the loss and its gradient (`objective.py`), the choice of images to
differentiate (`estimators.py`), and the map from parameters to a perturbation (`tiles.py`).
"""
