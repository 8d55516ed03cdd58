"""Distributes a trace along one axis of a mesh, given where its weights are placed."""
