"""FedRACE: HStat-Net and class representations for clients, detection for the server."""

from fedsafe_plugins.defenses.fedrace.hstat import HStatNet
from fedsafe_plugins.defenses.fedrace.plugin import FedRace
from fedsafe_plugins.defenses.fedrace.training import fit_task_net, train_two_step
from fedsafe_plugins.models.classifier.representations import class_representations

__all__ = ["FedRace", "HStatNet", "class_representations", "fit_task_net", "train_two_step"]
