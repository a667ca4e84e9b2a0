"""A tensor as bytes, to send, store or hash."""

from torch import Tensor, uint8


def bytes_of(tensor: Tensor) -> memoryview:
    """Views a tensor's memory, which is copied only if it is not one run of bytes on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(uint8).numpy().data  # one entry can have any stride
