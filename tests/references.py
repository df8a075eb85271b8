"""Slow, independent statements of the rules. Images are dicts of Python lists with xyxy boxes."""

import contextlib
import io
import math
import statistics
from fractions import Fraction

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

COCO_KEYS = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large"]
COCO_KEYS += ["mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"]


def box_area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def iou(pred, true, crowd=False):
    shared = math.prod(max(min(pred[i + 2], true[i + 2]) - max(pred[i], true[i]), 0) for i in (0, 1))
    return shared and shared / (box_area(pred) if crowd else box_area(pred) + box_area(true) - shared)


def rows(image):
    """One dict for each box."""
    columns = {key: values for key, values in image.items() if isinstance(values, list)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def pixel_events(preds, targets, threshold):
    """(kind, label, score, pixels) for each true positive, false positive, miss and object."""
    scenes = [[{"area": box_area(row["boxes"]), **row} for row in rows(target)] for target in targets]
    wanted = [thing for scene in scenes for thing in scene if not thing.get("iscrowd") and not thing.get("difficult")]

    def fills(label=None):
        solid = [thing for thing in wanted if box_area(thing["boxes"]) > 0 and label in (None, thing["labels"])]
        return [thing["area"] / box_area(thing["boxes"]) for thing in solid]

    typical = {
        label: statistics.median_low(fills(label) or fills() or [1]) for pred in preds for label in pred["labels"]
    }
    events, taken = [], set()
    for pred, scene in zip(preds, scenes, strict=True):
        for guess in sorted(rows(pred), key=lambda row: row["scores"], reverse=True):
            best, best_iou, in_crowd = None, 0, False
            for thing in scene:
                overlap = iou(guess["boxes"], thing["boxes"], thing.get("iscrowd"))
                if thing["labels"] == guess["labels"] and overlap > threshold:
                    if thing.get("iscrowd"):
                        in_crowd = True
                    elif overlap >= best_iou:
                        best, best_iou = thing, overlap
            hit = best is not None and id(best) not in taken
            if (best is not None and best.get("difficult")) or (in_crowd and not hit):
                continue
            taken.add(id(best))
            size = guess.get("area", best["area"] if hit else box_area(guess["boxes"]) * typical[guess["labels"]])
            events.append(("tp" if hit else "fp", guess["labels"], guess["scores"], size))
    events += [("fn", thing["labels"], None, thing["area"]) for thing in wanted if id(thing) not in taken]
    return events + [("objects", thing["labels"], None, thing["area"]) for thing in wanted]


def area_under_curve(hits, false_alarms, positives):
    """In exact fractions. Each hit earns the best precision of any cut at or below its score."""
    cuts = {cut: sum(score >= cut for score in hits) for cut in hits}
    precision = {cut: Fraction(tp, tp + sum(score >= cut for score in false_alarms)) for cut, tp in cuts.items()}
    return float(
        sum(max(value for cut, value in precision.items() if cut <= score) for score in hits) / Fraction(positives)
    )


def pixel_level(events, low=0, high=math.inf):
    """The counts, `map` and `mar` of one level."""
    events = [event for event in events if low <= round(event[3]) < high]
    aps, recalls = [], []
    for label in {event[1] for event in events if event[0] == "objects"}:
        tp, fp, fn = ([event[2] for event in events if event[:2] == (kind, label)] for kind in ("tp", "fp", "fn"))
        if tp or fn:
            aps.append(area_under_curve(tp, fp, len(tp) + len(fn)))
            recalls.append(len(tp) / (len(tp) + len(fn)))
    counts = {kind: sum(event[0] == kind for event in events) for kind in ("objects", "tp", "fp", "fn")}
    return {**counts, "map": statistics.fmean(aps or [math.nan]), "mar": statistics.fmean(recalls or [math.nan])}


def run_pycocotools(preds, targets, **parameters):
    """An accumulated `COCOeval`."""

    def annotations(images):
        found = [
            {
                "image_id": image.get("image_id", index),
                "category_id": row["labels"],
                "bbox": [*row["boxes"][:2], row["boxes"][2] - row["boxes"][0], row["boxes"][3] - row["boxes"][1]],
                "score": row.get("scores"),
                "area": box_area(row["boxes"]) if "scores" in row else row.get("area", box_area(row["boxes"])),
                "iscrowd": int(row.get("iscrowd", 0)),
            }
            for index, image in enumerate(images)
            for row in rows(image)
        ]
        return [{**row, "id": number} for number, row in enumerate(found, 1)]

    ids = [target.get("image_id", index) for index, target in enumerate(targets)]
    labels = {label for image in preds + targets for label in image["labels"]} or {0}
    sides = COCO(), COCO()
    with contextlib.redirect_stdout(io.StringIO()):
        for side, images in zip(sides, (targets, preds), strict=True):
            numbered = [{**image, "image_id": id_} for image, id_ in zip(images, ids, strict=True)]
            side.dataset = {
                "images": [{"id": i} for i in ids],
                "categories": [{"id": c} for c in labels],
                "annotations": annotations(numbered),
            }
            side.createIndex()
        run = COCOeval(*sides, "bbox")
        vars(run.params).update(parameters)
        run.evaluate()
        run.accumulate()
        if not parameters:
            run.summarize()
    return run


def coco_numbers(preds, targets):
    """pycocotools' twelve numbers under our keys, with NaN for its -1."""
    return {
        key: math.nan if value == -1 else value
        for key, value in zip(COCO_KEYS, run_pycocotools(preds, targets).stats, strict=True)
    }


def defined_mean(values):
    return values[values > -1].mean() if (values > -1).any() else math.nan


def mean_class_accuracy(scores, target, top_k=1):
    hits = {}
    for row, true in zip(scores, target, strict=True):
        ranked = sorted((c for c, score in enumerate(row) if score > -math.inf), key=lambda c: -row[c])
        hits.setdefault(true, []).append(true in ranked[:top_k])
    return np.mean([np.mean(some) for some in hits.values()])
