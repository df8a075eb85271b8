"""Give the truth's classes numbers, and match the predictions' classes to them without guessing."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.records import Records
from aircraft_torch.errors import InputError
from aircraft_torch.utils.names import Lookup, loose_name

ASK_FOR_NUMBERING = (
    "pass --prediction-names with their class list, or --prediction-first-class 0 or 1 if they count along the "
    "truth's list from there, or 'same' if they are the truth's own numbers"
)

Labels = NDArray[np.int64]


class Classes:
    """The truth's classes.

    Attributes:
        names: number -> name. Classes without numbers of their own are numbered by name.
        label: each row's number.
        declared: whether the classes come from a list, and not just from the objects.
        named: whether the file calls classes by name, and not by number.
    """

    def __init__(self, truth: Records, first_class: object) -> None:
        self._truth, self._first = truth, first_class if isinstance(first_class, int) else 0
        self.declared, self.named = truth.categories is not None, not truth.numbered
        if truth.categories is not None:
            self.names = truth.categories
        elif self.named:
            spellings = {loose_name(str(key)): str(key) for key in reversed(truth.classes)}
            self.names = dict(enumerate(spellings[key] for key in sorted(spellings)))
        else:
            self.names = {number: str(number) for number in sorted(map(int, truth.classes))}
        self.label = _labels(truth, self.names)

    @property
    def listed(self) -> dict[int, str]:
        """The classes as other formats list them."""
        return {number: name for number, name in self.names.items() if number != self._truth.placeholder}

    def match(self, predicted: Records, first_class: object, same_convention: bool) -> tuple[Labels, dict[int, str]]:
        """Each prediction's class number, and `names` with any classes that only the predictions have."""
        if not predicted.numbered or (predicted.categories is not None and first_class != "same"):
            return self._by_name(predicted)
        if predicted.classes and self.named and not self.declared:
            raise InputError(f"{predicted.path} numbers its classes and the truth names them: pass --prediction-names")
        if predicted.classes and first_class is None and (self.named or not same_convention):
            raise InputError(f"{predicted.path}: how its classes are numbered cannot be known: {ASK_FOR_NUMBERING}")
        if isinstance(first_class, int) and self.declared:
            counted = dict(enumerate(self.listed.values(), first_class))
            return np.array(list(self.listed), np.int64)[_labels(predicted, counted) - first_class], self.names
        shift = self._first - first_class if isinstance(first_class, int) else 0
        numbers = [int(key) + shift for key in predicted.classes]
        names = self.names if self.declared else {number: str(number) for number in numbers} | self.names
        return _labels(replace(predicted, classes=numbers), names), names

    def _by_name(self, predicted: Records) -> tuple[Labels, dict[int, str]]:
        if predicted.categories is not None:
            own = predicted.categories
            predicted = replace(predicted, classes=[own[number] for number in _class_numbers(predicted, own)])
        if self.declared:
            return _labels(predicted, self.listed), self.names
        if self._truth.classes and not self.named:
            raise InputError(
                f"{self._truth.path} numbers its classes and the predictions name theirs: pass --truth-names"
            )
        known = {loose_name(name) for name in self.names.values()}
        new = {loose_name(str(name)): str(name) for name in predicted.classes if loose_name(str(name)) not in known}
        names = self.names | dict(enumerate(new.values(), len(self.names)))
        return _labels(predicted, names), names


def _labels(records: Records, names: dict[int, str]) -> Labels:
    return np.array(_class_numbers(records, names), np.int64)[records.label]


def _class_numbers(records: Records, names: dict[int, str]) -> list[int]:
    """Each of a file's classes as a key of `names`, whether the file gives numbers or names."""
    keys, lookup, numbers = list(names), Lookup(names.values()), []
    for code, key in enumerate(records.classes):
        if isinstance(key, int):
            number, cause = key, f"class {key} is not in the class list"
        else:
            position = lookup.find(str(key))
            number, cause = (-1, lookup.complaint("class", str(key))) if position is None else (keys[position], "")
        if number not in names or not 0 <= number < 2**63:
            span = f" ({min(names)} to {max(names)})" if names and isinstance(key, int) else ""
            cause = cause + span if number not in names else f"the class number {number} is out of range"
            raise InputError(f"{records.first_with(records.label, code)}: {cause}")
        numbers.append(number)
    return numbers
