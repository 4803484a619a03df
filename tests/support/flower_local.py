"""Flower's apps in one process, over a small Grid. Import it with Flower already offline."""

import copy
from contextlib import suppress
from types import SimpleNamespace
from uuid import uuid4

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

with suppress(ImportError):  # Newer releases stamp each message with the running task.
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def context_of(node_id, run_config=None):
    return Context(1, node_id, {"partition-id": node_id}, RecordDict(), run_config or {})


class LocalGrid(Grid):
    """`nodes` maps ids to ClientApps or `(message, context)` functions. None means no reply."""

    run = SimpleNamespace(run_id=1)
    set_run = create_message = None

    def __init__(self, nodes):
        self.nodes = nodes
        self.contexts = {node_id: context_of(node_id) for node_id in nodes}
        self.sent, self.received = [], []
        self.waiting = {}

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def pull_messages(self, message_ids):
        wanted = set(message_ids)
        return [self.waiting.pop(id_) for id_ in list(self.waiting) if id_ in wanted]

    def push_messages(self, messages):
        """Run the nodes. A silent node's id is not returned, so that Flower doesn't wait for it."""
        ids = []
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            node_id = message.metadata.dst_node_id
            message.metadata.__dict__["_message_id"] = id_ = str(uuid4())
            self.sent.append(message)
            try:
                reply = self.nodes[node_id](copy.deepcopy(message), self.contexts[node_id])
            except Exception as error:
                reply = Message(Error(2, repr(error)), reply_to=message)
            if reply is not None:
                self.received.append(copy.deepcopy(reply))
                self.waiting[id_] = reply
                ids.append(id_)
        return ids
