"""An object's *fill* is the share of its box that it covers. It turns a false positive's box into a pixel count."""

import torch
from torch import Tensor

from aircraft_torch.detection.instances import Instances
from aircraft_torch.utils.sorting import falling, order_by, rising
from aircraft_torch.utils.tensors import take, where_true


def median_fills(gt: Instances, classes: int) -> Tensor:
    """`[C]`: the lower median fill of each class's objects, or of all objects for a class that has none."""
    area = gt.geometry.area()
    rows = where_true(gt.is_required & (area > 0))
    if not rows.shape[0]:
        return area.new_ones(classes)
    fill = take(gt.pixels / area, rows)
    label = take(gt.label, rows)
    order = order_by(rising(label, classes), falling(fill))
    count = torch.bincount(label, minlength=classes)
    middle = (count.cumsum(0) - (count + 1) // 2).clamp_(max=rows.shape[0] - 1)
    return torch.where(count > 0, take(fill, take(order, middle)), fill.median())
