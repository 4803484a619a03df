"""Telling a classifier from other models by its state."""

from fedsafe_hooks import ConfigError, Layout, State
from fedsafe_plugins.models.classifier.head import Head, find_head

# A wider last layer is a vocabulary. Reading all of it from every client would take too long.
MAX_CLASSES = 2048


def find_classifier(layout: Layout, transposed: bool | None = None) -> Head | None:
    """The last layer, if it is judged and its outputs appear to be classes.

    A single output may be a regression's, so it isn't taken for two classes.
    """
    try:
        head = find_head(layout.global_state, None, transposed)
    except ConfigError:
        return None
    fits = head.weight in layout.columns and 1 < head.outputs <= MAX_CLASSES
    return head if fits and not _decodes(layout.global_state, head) else None


def _decodes(state: State, head: Head) -> bool:
    """An autoencoder's output is as wide as its input, or convolutions follow its linear layers."""
    matrices = [key for key, tensor in state.items() if tensor.dim() > 1]
    first, later = state[matrices[0]], matrices[matrices.index(head.weight) + 1 :]
    width = first.shape[0 if head.transposed else 1]
    mirrors = first.dim() == 2 and matrices[0] != head.weight and width == head.outputs
    # Only torch's names are sure to be in the order of the layers' definition.
    return mirrors or any(state[key].dim() > 2 and key.endswith(".weight") for key in later)
