"""The images of a detection set, and where each one's size, photograph and map are to be found."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

from PIL import Image, ImageOps

from aircraft_torch.errors import InputError
from aircraft_torch.formats.files import PathLike, files_in
from aircraft_torch.formats.images import naming_faults, read_sizes, upright_size
from aircraft_torch.formats.names import IMAGE_SUFFIXES, Lookup, file_stem, loose_image_name
from aircraft_torch.formats.records import ImageInfo, Records


class Catalogue:
    """The truth's images, joined with a folder of photographs, a table of sizes and a folder of maps.

    Text files say nothing of an image without objects, so for them the folder and the table add images.
    """

    def __init__(self, truth: Records, folder: PathLike | None, sizes: PathLike | None, maps: PathLike | None) -> None:
        self.images, self._upright = truth.images, truth.normalised
        open_ended = truth.kind in ("yolo", "text")
        if sizes is not None:
            self._join(
                [ImageInfo(name, size=size) for name, size in read_sizes(Path(sizes)).items()], sizes, open_ended
            )
        if folder is not None:
            self._join(
                [ImageInfo(path.name, path=path) for path in files_in(Path(folder), IMAGE_SUFFIXES)], folder, open_ended
            )
            for image in self.images:
                if (Path(folder) / str(image)).is_file():  # a name may hold subfolders
                    image.path = Path(folder) / str(image)
        self._lookup = Lookup(map(str, self.images), loose_image_name)
        self._maps = None if maps is None else _MapFolder(Path(maps), self._lookup)

    def _join(self, more: list[ImageInfo], source: PathLike, add_unknown: bool) -> None:
        ours, theirs = (Lookup(map(str, images), loose_image_name) for images in (self.images, more))
        for image in self.images:
            position = theirs.find(str(image))
            if position is None and str(image) in theirs:
                raise InputError(f"{source}: {theirs.complaint('image', str(image))}")
            if position is not None and ours.find(str(more[position])) is not None:
                image.size, image.path = image.size or more[position].size, more[position].path
        self.images += [image for image in more if add_unknown and str(image) not in ours]

    def find(self, name: str) -> int | None:
        """An image's position by its name. Folders count only where two images are called alike."""
        position = self._lookup.find(name)
        if position is None and name in self._lookup:
            ends = [i for i, image in enumerate(self.images) if _one_ends_the_other(name, str(image))]
            return ends[0] if len(ends) == 1 else None
        return position

    def complaint(self, name: str) -> str:
        """Why `find` gave None."""
        return self._lookup.complaint("image", name)

    def size_of(self, index: int) -> tuple[int, int] | None:
        """An image's width and height, from the annotations, the table or the photograph."""
        image = self.images[index]
        if image.size is None and image.path is not None:
            image.size = upright_size(image.path)
        return image.size

    def read_image(self, index: int) -> Image.Image:
        """An image's photograph in RGB, turned as its EXIF tag says only if that is how the boxes see it."""
        info, size = self.images[index], self.size_of(index)
        if info.path is None or size is None:
            raise InputError(f"there is no photograph of image {info}")
        with naming_faults(info.path), Image.open(info.path) as file:
            turn = file.format in ("JPEG", "MPO") and (self._upright or size != file.size)
            image = (ImageOps.exif_transpose(file) if turn else file).convert("RGB")
        if image.size != size:
            raise InputError(f"{info.path} is {image.width}×{image.height} but is labelled as {size[0]}×{size[1]}")
        return image

    def map_path(self, index: int, required: bool) -> Path | None:
        """An image's map. None if there are no maps, or if it has none and needs none."""
        return None if self._maps is None else self._maps.find(self.images[index], required)


def _as_path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _one_ends_the_other(one: str, other: str) -> bool:
    parts = ([loose_image_name(name), *reversed(_as_path(name).parent.parts)] for name in (one, other))
    return all(ours == theirs for ours, theirs in zip(*parts, strict=False))


class _MapFolder:
    """Finds a map that is named like its image, perhaps with an ending such as `_mask`."""

    def __init__(self, folder: Path, images: Lookup) -> None:
        self._folder, self._images = folder, images
        self._exact: dict[str, list[Path]] = defaultdict(list)
        self._with_ending: dict[str, list[Path]] = defaultdict(list)
        for file in files_in(folder, IMAGE_SUFFIXES):
            self._exact[loose_image_name(file.name)].append(file)
            cuts = [] if file.stem in images else [i for i, char in enumerate(file.stem) if char in "_-."]
            starts = [file.stem[:cut] for cut in reversed(cuts)]
            # Cityscapes ends the image's name in _leftImg8bit, and its map of objects in _instanceIds.
            starts += [f"{start}_leftImg8bit" for start in starts if file.stem.endswith("_instanceIds")]
            for owner in [start for start in starts if start in images][:1]:
                self._with_ending[loose_image_name(owner)].append(file)

    def find(self, image: ImageInfo, required: bool) -> Path | None:
        name = image.map_name or str(image)
        nested = self._folder / _as_path(name).parent / f"{file_stem(name)}.png"
        if not _as_path(name).is_absolute() and nested.is_file():
            return nested
        key = loose_image_name(name)
        namesakes = image.map_name is None and self._images.find(f"/{file_stem(name)}.png") is None
        options = [] if namesakes else self._exact.get(key) or self._with_ending.get(key, [])
        if len(options) > 1:
            raise InputError(
                f"{self._folder}: {options[0].name} and {options[1].name} could both be the map of {image}"
            )
        if required and not options:
            raise InputError(f"{self._folder} holds no map for image {image}, such as {nested}")
        return options[0] if options else None
