from uapjax.core.preprocessing import Preprocessing
from uapjax.models.architectures.small import StridedNet, initialize_network
from uapjax.models.architectures.wrapping import wrap_builtin_model


def make():
    """Return an untrained built-in network, whose digests do not depend on the JAX version."""
    network = initialize_network(lambda rngs: StridedNet(rngs, 2))
    return wrap_builtin_model(network, (28, 28, 1), Preprocessing(squash=True), "strided")
