"""A cloud for Ray's autoscaler that has the head and never delivers another node. Runs in vLLM's interpreter."""

from ray.autoscaler.node_provider import NodeProvider

TAGS = {"ray-node-type": "head", "ray-user-node-type": "head", "ray-node-status": "up-to-date"}


class Provider(NodeProvider):
    def non_terminated_nodes(self, tag_filters):
        return ["head"] if tag_filters.items() <= TAGS.items() else []

    def node_tags(self, node_id):
        return TAGS

    def internal_ip(self, node_id):
        return "127.0.0.1"

    def is_running(self, node_id):
        return True

    def is_terminated(self, node_id):
        return False
