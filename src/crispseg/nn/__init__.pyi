from .crf_layer import CRFLayer as CRFLayer
from .factory import NETWORKS as NETWORKS
from .factory import create_network as create_network
from .networks.base import Network as Network
