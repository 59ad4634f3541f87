"""Models made of other libraries' own layers. None knows of xlaops.

Each builder imports its own library, since not every one imports beside every JAX.
"""

from bench.models import architectures, classifiers, graph_networks, small_cnns
from bench.models.model import MODELS, Model

__all__ = ["MODELS", "Model", "architectures", "classifiers", "graph_networks", "small_cnns"]
