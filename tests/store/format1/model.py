from tests.helpers import make_random_affine_model


def make():
    """Return a model with an `architecture`, so that its digest is independent of JAX."""
    return make_random_affine_model().replace(architecture="affine")
