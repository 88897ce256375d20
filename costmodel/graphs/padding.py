"""Lets a convolution read through the zero padding before it, so that the padded image is never stored."""

from collections.abc import Mapping
from dataclasses import replace

from costmodel.graphs.graph import Buffer, LibraryNode, Node, View


def with_padding_absorbed(node: LibraryNode, writers: Mapping[Buffer, Node]) -> LibraryNode:
    """The call to lower in a node's place, which is not one that PyTorch could make.

    It has only the padding at the start of each axis. That at the end follows from the result's shape, since a formula
    reads zero outside a tensor.
    """
    match node.label, node.arguments:
        case "convolution", [View() as padded, weight, bias, stride, padding, dilation, False, *others]:
            pass
        case _:
            return node
    pad = writers.get(padded.buffer)
    if not isinstance(pad, LibraryNode) or pad.label != "constant_pad_nd" or pad.results[0] != padded:
        return node
    image, margins, *fill = pad.arguments
    sides = len(padded.shape) - 2
    if any(fill) or len(margins) > 2 * sides or len(padding) != sides or any(margin < 0 for margin in margins):
        return node
    total = list(padding)
    for side, margin in enumerate(margins[::2], 1):  # they are listed from the last axis
        total[-side] += margin
    return replace(node, arguments=(image, weight, bias, stride, total, dilation, False, *others))
