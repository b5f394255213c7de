"""The analyses of the paper, for any classifier, data and attack."""

from uapjax.analysis.baselines import at_l2_norm as at_l2_norm
from uapjax.analysis.baselines import baseline_directions as baseline_directions
from uapjax.analysis.baselines import rates_by_norm as rates_by_norm
from uapjax.analysis.diversity import cosine_matrix as cosine_matrix
from uapjax.analysis.labels import Edge as Edge
from uapjax.analysis.labels import label_graph as label_graph
from uapjax.analysis.normals import boundary_normals as boundary_normals
from uapjax.analysis.normals import random_unit_rows as random_unit_rows
from uapjax.analysis.robustness import adversarial_training as adversarial_training
from uapjax.analysis.robustness import finetune_rounds as finetune_rounds
from uapjax.analysis.subspace import Spectrum as Spectrum
from uapjax.analysis.subspace import sample_subspace as sample_subspace
from uapjax.analysis.subspace import spectrum as spectrum
from uapjax.analysis.transfer import transfer_matrix as transfer_matrix
