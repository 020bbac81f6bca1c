"""From a config to its family's forward pass."""

from kvplane.dataplane.models.checkpoint import ReadTensor
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.layers import Layers
from kvplane.dataplane.models.llama import llama
from kvplane.kernels.interface import Kernels, Operation

FAMILIES = {"llama": llama}


def forward_pass(config: ModelConfig, read: ReadTensor, kernels: Kernels) -> list[Operation]:
    """Load the weights into the back end, and list the operations from token ids to logits."""
    layers = Layers(config, read, kernels)
    FAMILIES[config.model_type](config, layers)
    return layers.operations
