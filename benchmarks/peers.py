"""Other evaluators, each by its fastest route: flat arrays that are already on the host, and all cores.

Each returns AP and AP50. The optional ones are imported where they are used, so that any of them may be missing.
"""

from importlib.util import find_spec

import numpy as np
import pycocotools.coco
import pycocotools.cocoeval

from aircraft_torch.datasets.cache import available_cores


def caps(shape):
    return [1, 10, max(100, shape.detections)]


def xywh(boxes):
    boxes = boxes.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def result_matrix(preds):
    return np.column_stack([preds["image"], xywh(preds["boxes"]), preds["scores"], preds["labels"]])


def categories(shape):
    return [{"id": label, "name": str(label)} for label in range(shape.classes)]


def images(shape):
    return [{"id": image, "width": shape.canvas, "height": shape.canvas} for image in range(shape.images)]


def coco_dataset(shape, truth):
    columns = truth["image"], truth["labels"], xywh(truth["boxes"]), truth["area"], truth["iscrowd"]
    annotations = [
        {"id": number, "image_id": image, "category_id": label, "bbox": box, "area": area, "iscrowd": crowd}
        for number, (image, label, box, area, crowd) in enumerate(zip(*(c.tolist() for c in columns), strict=True), 1)
    ]
    return {"info": {}, "images": images(shape), "categories": categories(shape), "annotations": annotations}


def finish(evaluator):
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[:2]


def run_hotcoco(shape, preds, truth):
    import hotcoco

    columns = truth["image"], truth["labels"], xywh(truth["boxes"])
    dataset = hotcoco.COCO.from_arrays(
        images(shape), categories(shape), *columns, area=truth["area"].astype(float), iscrowd=truth["iscrowd"]
    )
    evaluator = hotcoco.COCOeval(dataset, dataset.load_res(result_matrix(preds)), "bbox")
    params = evaluator.params
    params.max_dets = caps(shape)
    evaluator.params = params
    return finish(evaluator)


def run_hotcoco_on_files(truth, results):
    import hotcoco

    dataset = hotcoco.COCO(str(truth))
    return finish(hotcoco.COCOeval(dataset, dataset.load_res(str(results)), "bbox"))


def run_ultrafast(shape, preds, truth):
    import ultrafast_pycocotools

    dataset = ultrafast_pycocotools.COCO(coco_dataset(shape, truth), verbose=False)  # it takes no arrays for the truth
    evaluator = ultrafast_pycocotools.COCOeval(dataset, dataset.loadRes(result_matrix(preds)), "bbox")
    evaluator.params.maxDets = caps(shape)
    return finish(evaluator)


def run_vernier(shape, preds, truth):
    from vernier import _core as vernier

    sides = np.full(shape.images, shape.canvas)
    annotations = {"id": 1 + np.arange(len(truth["image"])), "image_id": truth["image"], "category_id": truth["labels"]}
    annotations |= {"bbox": xywh(truth["boxes"]), "area": truth["area"].astype(float), "iscrowd": truth["iscrowd"]}
    dataset = vernier.CocoDataset.from_arrays(
        {"id": np.arange(shape.images), "width": sides, "height": sides}, annotations, categories(shape)
    )
    settings = {"parity_mode": "strict", "max_dets": caps(shape), "use_cats": True, "num_threads": available_cores()}
    return vernier.evaluate_bbox_summary(dataset, result_matrix(preds), **settings).stats[:2]


def run_pycocotools(shape, preds, truth):
    dataset = pycocotools.coco.COCO()
    dataset.dataset = coco_dataset(shape, truth)
    dataset.createIndex()
    evaluator = pycocotools.cocoeval.COCOeval(dataset, dataset.loadRes(result_matrix(preds)), "bbox")
    evaluator.params.maxDets = caps(shape)
    return finish(evaluator)


FAST = {"hotcoco": run_hotcoco, "ultrafast-pycocotools": run_ultrafast, "vernier": run_vernier}


def installed():
    """The fast peers that this environment has."""
    return {name: run for name, run in FAST.items() if find_spec(name.replace("-", "_"))}
