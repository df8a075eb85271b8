"""All the predictions and objects that can explain an error, including those that are not scored.

An object that the model took for another class was seen, even if that prediction is left out of mAP: because its
class was not chosen, is not in the dataset or was not checked in its image, or because it is past `max_detections`.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.pipeline import match_all
from aircraft_torch.detection.engine.selection import select_rows
from aircraft_torch.detection.instances import AnnotationGaps, DetectionSet, Instances
from aircraft_torch.detection.subsets import ClassSubset
from aircraft_torch.utils.tensors import positions, take, where_true


class WholeSet:
    """The N predictions and G objects of a scored set, before classes were chosen or predictions were dropped.

    Its instances have the set's own labels, and not the engine's class numbers. Nothing is computed until it is read.
    """

    def __init__(self, data: DetectionSet, matches: Matches) -> None:
        self._data = data.all_classes if isinstance(data, ClassSubset) else data
        self._scored = matches
        self._protocol_without_limit = replace(matches.protocol, max_detections=())
        self._is_all_scored = self._data is data and len(matches.pred) == len(data.pred)

    @cached_property
    def _numbered(self) -> DetectionSet:
        """The engine carries the column `row` along, so it tells which predictions were kept."""
        pred = self._data.pred.with_columns(row=positions(self._data.pred.label))
        if "uses_no_place" in pred.columns:  # these must not push a scored prediction past `max_detections`
            pred = pred.select(where_true(~pred.columns["uses_no_place"]))
        return replace(self._data, pred=pred)

    @cached_property
    def matches(self) -> Matches:
        """The matches of all classes. Their objects are those of `gt`."""
        return self._scored if self._is_all_scored else match_all(self._numbered, self._scored.protocol)

    @cached_property
    def pred(self) -> Instances:
        """Every prediction, with its shape as the protocol reads it."""
        return select_rows(replace(self._data, gaps=AnnotationGaps()), self._protocol_without_limit).pred

    @cached_property
    def gt(self) -> Instances:
        """The objects of every class."""
        gt = self.matches.gt
        return replace(gt, label=take(self.matches.class_labels, gt.label))

    @cached_property
    def is_false_positive(self) -> Tensor:
        """`[N]`, over all sizes."""
        return self._for_every_prediction(self.matches.is_false_positive[0], if_dropped=False)

    @cached_property
    def is_unmatched(self) -> Tensor:
        """`[N]`: the predictions that belong to no object. A crowd region is not an object."""
        is_unmatched = ~self._is_matched_to(~self.gt.is_crowd)
        # Where each size level has its own matching, a prediction can lack an object in only one of them.
        return self._for_every_prediction(is_unmatched | self.matches.is_false_positive.any(0), if_dropped=True)

    @cached_property
    def has_any_match(self) -> Tensor:
        """`[N]`: the predictions that match an object or a crowd region, over all sizes."""
        return self._for_every_prediction(self._is_matched_to(torch.ones_like(self.gt.is_crowd)), if_dropped=False)

    @cached_property
    def is_past_max_detections(self) -> Tensor:
        """`[N]`: the predictions that would be scored if there were no `max_detections`."""
        is_past = torch.zeros_like(self.pred.label, dtype=torch.bool)
        if self._is_all_scored or not self._may_pass_limit:
            return is_past
        kept_without_limit = select_rows(self._numbered, self._protocol_without_limit).pred
        is_past.index_fill_(0, kept_without_limit.columns["row"], True)
        return is_past.index_fill_(0, self.matches.pred.columns["row"], False)

    @property
    def _may_pass_limit(self) -> bool:
        """Whether any image has more predictions than `max_detections`. Results are often cut to it already."""
        limits = self._scored.protocol.max_detections
        return bool(limits) and int(torch.bincount(self._data.pred.image, minlength=1).max()) > max(limits)

    def _is_matched_to(self, objects: Tensor) -> Tensor:
        """For each prediction of `matches`: whether it matches one of a `[G]` mask at the first IoU threshold."""
        is_on_object = take(pad(objects, (0, 1)), self.matches.first_attempts.matched_gt[0])
        return self.matches.by_row(is_on_object[None])[0]

    def _for_every_prediction(self, flags: Tensor, if_dropped: bool) -> Tensor:
        """`[N]`, from a flag for each prediction of `matches`."""
        if self._is_all_scored:
            return flags
        return flags.new_full((len(self.pred),), if_dropped).scatter_(0, self.matches.pred.columns["row"], flags)
