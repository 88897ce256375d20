"""Descriptions of devices that this host does not have, and so cannot ask."""
