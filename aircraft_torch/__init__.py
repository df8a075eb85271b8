"""FGVC-Aircraft for PyTorch: the dataset, its official score, and detection mAP by object size in pixels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `aircraft-torch --help` does not wait for torch.
_HOMES = {
    "FGVCAircraft": "datasets.fgvc_aircraft",
    "SemanticMapDataset": "datasets.semantic_maps",
    "collate_detection": "datasets.collate",
    "check_dataset": "datasets.check",
    "download_dataset": "datasets.download",
    "DatasetError": "errors",
    "InputError": "errors",
    "LimitError": "errors",
    "evaluate_detection_files": "evaluation.files",
    "evaluate_detector": "evaluation.detector",
    "evaluate_triplet_file": "evaluation.triplets",
    "evaluate_triplets": "evaluation.triplets",
    "Source": "formats.source",
    "Hierarchy": "functional.hierarchy",
    "count_pixels": "functional.pixels",
    "HierarchyAccuracy": "metrics.accuracy",
    "MeanClassAccuracy": "metrics.accuracy",
    "PixelLevelMAP": "metrics.detection",
    "ClassificationReport": "reports.classification",
    "DetectionReport": "reports.detection",
    "Predictor": "training.predictor",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from aircraft_torch.datasets.check import check_dataset as check_dataset
    from aircraft_torch.datasets.collate import collate_detection as collate_detection
    from aircraft_torch.datasets.download import download_dataset as download_dataset
    from aircraft_torch.datasets.fgvc_aircraft import FGVCAircraft as FGVCAircraft
    from aircraft_torch.datasets.semantic_maps import SemanticMapDataset as SemanticMapDataset
    from aircraft_torch.errors import DatasetError as DatasetError
    from aircraft_torch.errors import InputError as InputError
    from aircraft_torch.errors import LimitError as LimitError
    from aircraft_torch.evaluation.detector import evaluate_detector as evaluate_detector
    from aircraft_torch.evaluation.files import evaluate_detection_files as evaluate_detection_files
    from aircraft_torch.evaluation.triplets import evaluate_triplet_file as evaluate_triplet_file
    from aircraft_torch.evaluation.triplets import evaluate_triplets as evaluate_triplets
    from aircraft_torch.formats.source import Source as Source
    from aircraft_torch.functional.hierarchy import Hierarchy as Hierarchy
    from aircraft_torch.functional.pixels import count_pixels as count_pixels
    from aircraft_torch.metrics.accuracy import HierarchyAccuracy as HierarchyAccuracy
    from aircraft_torch.metrics.accuracy import MeanClassAccuracy as MeanClassAccuracy
    from aircraft_torch.metrics.detection import PixelLevelMAP as PixelLevelMAP
    from aircraft_torch.reports.classification import ClassificationReport as ClassificationReport
    from aircraft_torch.reports.detection import DetectionReport as DetectionReport
    from aircraft_torch.training.predictor import Predictor as Predictor
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
