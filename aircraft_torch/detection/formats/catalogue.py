"""The images of a detection set, and where each one's size, file and map are to be found."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

from PIL import Image

from aircraft_torch.detection.formats.records import ImageInfo, Records
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike, files_in, name_in
from aircraft_torch.utils.images import read_image, read_sizes, upright_size
from aircraft_torch.utils.names import IMAGE_SUFFIXES, ImageLookup, file_stem, image_key


class Catalogue:
    """The ground truth's images, joined with a folder of images, a table of sizes and a folder of maps.

    Text files say nothing of an image without objects, so for them the folder and the table add images.

    Attributes:
        listed: for the folder and then the table, if given, the positions of the images that it holds.
    """

    def __init__(self, truth: Records, folder: PathLike | None, sizes: PathLike | None, maps: PathLike | None) -> None:
        self.images = truth.images
        self.upright = truth.normalised
        self.listed: list[set[int]] = []
        self._maps = None if maps is None else Path(maps)
        open_ended = truth.kind in ("yolo", "text")
        if sizes is not None:
            rows = [ImageInfo(name, size=size) for name, size in read_sizes(Path(sizes)).items()]
            self.listed.append(self._join(rows, sizes, "", open_ended))
        if folder is not None:
            self.listed.insert(0, self._join_folder(Path(folder), open_ended))
        if self._maps is not None:
            self._find_maps(self._maps, folder)

    def _join_folder(self, folder: Path, add_unknown: bool) -> set[int]:
        files = [ImageInfo(name_in(folder, path), path=path) for path in files_in(folder, IMAGE_SUFFIXES, self._maps)]
        self._join(files, folder, str(folder.resolve()), add_unknown)
        for image in self.images:
            if image.path is None and (folder / str(image)).is_file():  # such as a path that leads out of the folder
                image.path = folder / str(image)
        return {position for position, image in enumerate(self.images) if image.path is not None}

    def _join(self, entries: list[ImageInfo], source: PathLike, folder: str, add_unknown: bool) -> set[int]:
        """Give each image the size or the file of its entry, and return the positions of the images with one."""
        lookup = ImageLookup(map(str, self.images))
        candidates: dict[int, dict[str, ImageInfo]] = defaultdict(dict)
        unknown = []
        for entry in entries:
            position = lookup.find_file(folder, str(entry))
            if position is not None:
                candidates[position][str(entry)] = entry
            elif f"{folder}/{entry}" not in lookup:
                unknown.append(entry)
        for position, by_name in candidates.items():
            image = self.images[position]
            best, *ties = _closest(str(image), list(by_name), folder)
            if ties:
                raise InputError(f"{source}: more than one image is called {str(image)!r}: {best} and {ties[0]}")
            image.size = image.size or by_name[best].size
            image.path = by_name[best].path
            unknown += [entry for name, entry in by_name.items() if name != best and image_key(name) != image_key(best)]
        first_added = len(self.images)
        if add_unknown:
            self.images += unknown
        return {*candidates, *range(first_added, len(self.images))}

    def _find_maps(self, folder: Path, images_folder: PathLike | None) -> None:
        """A map is named like its image, or failing that has an ending such as `_mask`."""
        names = [image.map_name or str(image) for image in self.images]
        lookup = ImageLookup(names)
        root = str(folder.resolve())
        exact: dict[int, list[str]] = defaultdict(list)
        with_ending: dict[int, list[str]] = defaultdict(list)
        for file in files_in(folder, IMAGE_SUFFIXES, images_folder):
            name = name_in(folder, file)
            for stem in _possible_owners(file.stem):
                owner = name.removesuffix(file.name) + stem + file.suffix
                position = lookup.find_file(root, owner)
                if position is not None:
                    (exact if stem == file.stem else with_ending)[position].append(name)
                if position is not None or f"{root}/{owner}" in lookup:
                    break
        for position, (image, name) in enumerate(zip(self.images, names, strict=True)):
            usual = _usual_map_name(name)
            if not usual.is_absolute() and (folder / usual).is_file():
                image.map_paths = (folder / usual,)
            else:
                options = _closest(name, exact[position] or with_ending[position], root)
                image.map_paths = tuple(folder / option for option in options)

    def keep(self, positions: Sequence[int]) -> None:
        """Drop all other images."""
        self.images = [self.images[position] for position in positions]
        self.listed = [{new for new, old in enumerate(positions) if old in listed} for listed in self.listed]

    def size_of(self, index: int) -> tuple[int, int] | None:
        """An image's width and height, from the annotations, the table or its file."""
        image = self.images[index]
        if image.size is None and image.path is not None:
            image.size = upright_size(image.path)
        return image.size

    def read_image(self, index: int) -> Image.Image:
        """An image in RGB, turned as its EXIF tag says only if that is how the boxes see it."""
        image = self.images[index]
        size = self.size_of(index)
        if image.path is None or size is None:
            raise InputError(f"there is no file of image {image}")
        return read_image(image.path, size, self.upright)

    def picture(self, index: int) -> Image.Image | None:
        """`read_image`, or None for an image without a file."""
        return None if self.images[index].path is None else self.read_image(index)

    def map_path(self, index: int, required: bool) -> Path | None:
        """An image's map. None if there are no maps, or if it has none and needs none."""
        if self._maps is None:
            return None
        image = self.images[index]
        if len(image.map_paths) > 1:
            first, second = (name_in(self._maps, path) for path in image.map_paths[:2])
            raise InputError(f"{self._maps}: {first} and {second} could both be the map of {image}")
        if required and not image.map_paths:
            usual = self._maps / _usual_map_name(image.map_name or str(image))
            raise InputError(f"{self._maps} holds no map for image {image}, such as {usual}")
        return image.map_paths[0] if image.map_paths else None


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


def _usual_map_name(image: str) -> PurePosixPath:
    return PurePosixPath(image.replace("\\", "/")).parent / f"{file_stem(image)}.png"


def _possible_owners(stem: str) -> list[str]:
    """The names of the images that a map could belong to, longest first."""
    starts = [stem[:cut] for cut in reversed(range(len(stem))) if stem[cut] in "_-."]
    if stem.endswith("_instanceIds"):  # Cityscapes ends the name of the image in _leftImg8bit
        starts += [f"{start}_leftImg8bit" for start in starts]
    return [stem, *starts]
