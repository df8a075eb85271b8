"""PixelLevelMAP from its reset, through every update, to a number on the host."""

from functools import partial

from torchmetrics.detection import MeanAveragePrecision

from aircraft_torch import PixelLevelMAP
from benchmarks import peers, workloads
from benchmarks.timing import check_agreement, compare, race, show

# Workload: (rounds, {input form: (target on the CPU, target on a GPU)}).
PLAN = {
    "small": (101, {"lists": (1, 1)}),
    "coco": (21, {"lists": (2, 4), "padded": (2, 10)}),
    "sparse": (21, {"lists": (None, None), "padded": (None, None)}),
    "aerial": (7, {"lists": (2, 30)}),
    "coco10x": (5, {"lists": (2, 4), "padded": (2, 10)}),
}


def stream(shape, preds, truth, device, form="lists"):
    size = 16 if form == "lists" else 64
    return list(
        zip(
            *(workloads.batches(side, shape.images, size, device, form == "padded") for side in (preds, truth)),
            strict=True,
        )
    )


def epoch(metric, batches, key="map"):
    metric.reset()
    for preds, target in batches:
        metric.update(preds, target)
    return metric.compute()[key].item()


def our_metric(protocol, shape, device):
    return PixelLevelMAP(protocol, max_detections=peers.caps(shape) if protocol == "coco" else None).to(device)


def run(options):
    for name, (rounds, forms) in PLAN.items():
        yield from run_workload(name, rounds, forms, options)


def run_workload(name, rounds, forms, options):
    device, data = options.device, workloads.load(name, options)
    shape, streams = data[0], {form: stream(*data, device, form) for form in forms}
    index, key = (1, "map_50") if shape.detections > 100 else (0, "map")  # past 100, some peers get the headline wrong
    runners = {peer: lambda evaluate=evaluate: evaluate(*data)[index] for peer, evaluate in peers.FAST.items()}
    for protocol in ("coco", "pixel"):
        runners |= {
            f"{protocol} {form}": partial(epoch, our_metric(protocol, shape, device), streams[form], key)
            for form in forms
        }
    times = race(runners, rounds)
    check_agreement({name: timing for name, timing in times.items() if not name.startswith("pixel")}, 1e-12)

    slow = {}
    if name in ("small", "coco"):  # on the others they take minutes and many gigabytes
        stock = MeanAveragePrecision().to(device)
        slow = race(
            {
                "pycocotools": lambda: peers.run_pycocotools(*data)[0],
                "torchmetrics": lambda: epoch(stock, streams["lists"], key),
            },
            1,
        )
        check_agreement({"ours": times["coco lists"], "pycocotools": slow["pycocotools"]}, 1e-12)
        check_agreement(slow, 1e-3)  # its thresholds are float32
    fastest = min(peers.FAST, key=lambda peer: times[peer].seconds)
    others = {peer: times[peer] for peer in peers.FAST if peer != fastest} | slow
    for form, targets in forms.items():
        coco, pixel = times[f"coco {form}"], times[f"pixel {form}"]
        also = ", ".join(f"{peer} {show(timing.seconds)}" for peer, timing in others.items()) if form == "lists" else ""
        yield compare(f"`{name}`, {form}", coco, fastest, times[fastest], targets[device.type == "cuda"], also)
        yield compare(f'`{name}`, {form}, "pixel"', pixel, 'our "coco"', coco, 1)
