"""Find each ground-truth image in the table of sizes, the folder of images and the folder of maps."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path, PurePosixPath

from aircraft_torch.detection.formats.records import ImageInfo, Records
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.folders import files_in, name_in
from aircraft_torch.utils.images import read_sizes
from aircraft_torch.utils.names import IMAGE_SUFFIXES, ImageLookup, file_stem, image_key


def add_split_images(records: Records, files: Mapping[str, str], use_files: bool) -> None:
    """Add the background images of a YOLO split, and set `path` unless another folder of images was given."""
    if any(file.endswith(".txt") for file in files.values()):  # the images are not on this disk
        return
    labelled = set(map(str, records.images))
    records.images += [ImageInfo(name) for name in files if name not in labelled]
    records.conventions = records.conventions._replace(omits_empty_images=False)
    for image in records.images:
        image.path = files.get(str(image)) if use_files else None


def find_sizes(records: Records, table: Path) -> None:
    """Set `size` and `name_in_table` for the images that a table lists."""
    entries = [ImageInfo(name, size=size, name_in_table=name) for name, size in read_sizes(table).items()]
    _join(records, entries, table, "")


def find_images(records: Records, folder: Path, maps_folder: PathLike | None) -> None:
    """Set `path` for the images that a folder holds."""
    files = files_in(folder, IMAGE_SUFFIXES, maps_folder)
    entries = [ImageInfo(name, path=path) for name, path in zip(files.names, files.paths(), strict=True)]
    _join(records, entries, folder, str(folder.resolve()))
    for image in records.images:
        if image.path is None and (folder / str(image)).is_file():  # such as a path that leads out of the folder
            image.path = (folder / str(image)).as_posix()


def _join(records: Records, entries: list[ImageInfo], source: Path, root: str) -> None:
    """Complete each image from its entry. If the format omits empty images, the other entries become images."""
    lookup = ImageLookup(map(str, records.images))
    candidates: dict[int, dict[str, ImageInfo]] = defaultdict(dict)
    unknown = []
    for entry in entries:
        position = lookup.find_file(root, str(entry))
        if position is not None:
            candidates[position][str(entry)] = entry
        elif f"{root}/{entry}" not in lookup:
            unknown.append(entry)
    for position, by_name in candidates.items():
        image = records.images[position]
        best, *ties = _closest(str(image), list(by_name), root)
        if ties:
            raise InputError(f"{source}: more than one image is called {str(image)!r}: {best} and {ties[0]}")
        image.size = image.size or by_name[best].size
        image.path = by_name[best].path or image.path
        image.name_in_table = image.name_in_table or by_name[best].name_in_table
        unknown += [entry for name, entry in by_name.items() if name != best and image_key(name) != image_key(best)]
    if records.conventions.omits_empty_images:
        records.images += unknown


def find_maps(images: list[ImageInfo], folder: Path, images_folder: PathLike | None) -> None:
    """Set `map_paths`. A map has the name of its image, or else that name with an ending such as `_mask`."""
    names = [image.map_name or str(image) for image in images]
    lookup = ImageLookup(names)
    root = str(folder.resolve())
    exact: dict[int, list[str]] = defaultdict(list)
    with_ending: dict[int, list[str]] = defaultdict(list)
    for file in files_in(folder, IMAGE_SUFFIXES, images_folder):
        name = name_in(folder, file)
        for stem in _possible_image_names(file.stem):
            image_name = name.removesuffix(file.name) + stem + file.suffix
            position = lookup.find_file(root, image_name)
            if position is not None:
                (exact if stem == file.stem else with_ending)[position].append(name)
            if position is not None or f"{root}/{image_name}" in lookup:
                break
    for position, image in enumerate(images):
        usual = usual_map_name(image)
        if not usual.is_absolute() and (folder / usual).is_file():
            image.map_paths = (folder / usual,)
        else:
            options = _closest(names[position], exact[position] or with_ending[position], root)
            image.map_paths = tuple(folder / option for option in options)


def usual_map_name(image: ImageInfo) -> PurePosixPath:
    """The image's own path, as a PNG."""
    name = image.map_name or str(image)
    return PurePosixPath(name.replace("\\", "/")).parent / f"{file_stem(name)}.png"


def _closest(image: str, names: list[str], folder: str) -> list[str]:
    """Of the files in a folder that could belong to an image, those whose path agrees best with the image's."""
    if len(names) < 2:
        return names
    image_folders = image_key(image)[1:]

    def agreement(name: str) -> tuple[bool, bool, int]:
        pairs = zip(image_folders, image_key(f"{folder}/{name}")[1:], strict=False)
        shared = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
        return name == image, image_key(name)[1:] == image_folders, len(shared)

    best = max(map(agreement, names))
    return [name for name in names if agreement(name) == best]


def _possible_image_names(stem: str) -> list[str]:
    """The names of the images that a map could belong to, longest first."""
    starts = [stem[:cut] for cut in reversed(range(len(stem))) if stem[cut] in "_-."]
    if stem.endswith("_instanceIds"):  # Cityscapes ends the name of the image in _leftImg8bit
        starts += [f"{start}_leftImg8bit" for start in starts]
    return [stem, *starts]
