"""The fields of ground-truth files, by which a report can be sliced. They are read when the first one is needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.readers.table_fields import read_fields_of_sizes
from aircraft_torch.detection.formats.records import ImageInfo, Records
from aircraft_torch.errors import InputError
from aircraft_torch.utils.folders import name_in


@dataclass
class FileFields:
    """Reads the files a second time, so that an evaluation without slices spends nothing on fields.

    Attributes:
        read: gives the records with their `fields`.
        rows: how many objects the files held the first time.
        images: the images that are scored.
        image_index: each one's position among the reader's images. Those that were added later lie past the end.
        images_folder: the folder of images, if there is one.
        sizes: the table of sizes, if there is one.
    """

    read: Callable[[], Records]
    rows: int
    images: Sequence[ImageInfo]
    image_index: NDArray[np.int64]
    images_folder: Path | None
    sizes: Path | None

    def of(self, kind: str) -> Mapping[str, Any]:
        """The fields of the `"images"`, `"objects"` or `"classes"`, as a `DetectionSet` holds them."""
        return _Unread(self, kind)

    @cached_property
    def by_kind(self) -> dict[str, dict[str, Any]]:
        """All fields."""
        advice = "to read the fields together with the boxes, name them in fields="
        try:
            records = self.read()
            of_table = {} if self.sizes is None else read_fields_of_sizes(self.sizes)
        except (InputError, OSError) as error:
            raise InputError(f"the fields of the ground truth cannot be read: {error} ({advice})") from None
        if len(records.image) != self.rows:
            raise InputError(f"{records.path} has changed since it was scored: {advice}")

        of_file = dict(enumerate(records.fields.images))
        images = [
            {**of_file.get(index, {}), **of_table.get(image.name_in_table or "", {})}
            for index, image in zip(self.image_index.tolist(), self.images, strict=True)
        ]
        image_fields = _as_columns(images)
        folders = [self._folder(image) for image in self.images]
        if any(folders) or "folder" not in image_fields:
            image_fields["folder"] = folders
        classes = records.fields.classes
        by_class = _as_columns(list(classes.values()))
        class_fields = {name: dict(zip(classes, values, strict=True)) for name, values in by_class.items()}
        return {"images": image_fields, "objects": _as_columns(records.fields.objects), "classes": class_fields}

    def _folder(self, image: ImageInfo) -> str | None:
        """The subfolder in the image's name, or else that of its file, or else that in the table of sizes."""
        file_name = None
        if (
            image.path is not None
            and self.images_folder is not None
            and Path(image.path).is_relative_to(self.images_folder)
        ):
            file_name = name_in(self.images_folder, Path(image.path))
        names = filter(None, [image.name, file_name, image.name_in_table])
        folders = (name.replace("\\", "/").removeprefix("./").rpartition("/")[0] for name in names)
        return next(filter(None, folders), None)


@dataclass(eq=False)
class _Unread(Mapping[str, Any]):
    """One kind of fields. The files are read when it is first looked into."""

    fields: FileFields
    kind: str

    def __getitem__(self, name: str) -> Any:
        return self.fields.by_kind[self.kind][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields.by_kind[self.kind])

    def __len__(self) -> int:
        return len(self.fields.by_kind[self.kind])


def _as_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """For each key of any row, the values of all rows. A row that lacks the key has None."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
