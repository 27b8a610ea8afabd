"""The container of a saved model: a zip archive of one JSON manifest and .npy arrays."""

import hashlib
import json
import math
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from medppl.storage.drafts import replacing


def write(path: str | os.PathLike[str], manifest: dict[str, Any]) -> None:
    """Write a tree of plain values and arrays. An array that occurs twice is written once."""
    arrays: dict[int, tuple[str, np.ndarray]] = {}

    def encoded(value: np.ndarray | np.generic | sparse.csr_array) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            name, _ = arrays.setdefault(id(value), (f"{len(arrays)}.npy", value))
            return {"array": name}
        return {
            "csr": [value.data, value.indices, value.indptr],
            "shape": list(map(int, value.shape)),
        }

    text = json.dumps({"format": "medppl", **manifest}, default=encoded)
    with replacing(Path(path).resolve()) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("manifest.json", text)
        for name, array in arrays.values():
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        archive.writestr("checksum", _checksum(archive))


def read(file: BinaryIO, newest: int) -> dict[str, Any]:
    """The manifest with its arrays in place; of a version past `newest`, the manifest alone.

    No member is compressed, so memory is bounded by the size of the file.
    """
    size = file.seek(0, os.SEEK_END)
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
    if compressed or sum(max(each.file_size, each.compress_size) for each in members) > size:
        raise ValueError("it unpacks to more than it holds, and medppl compresses nothing")
    text = archive.read("manifest.json")
    manifest = json.loads(text)
    if manifest["format"] != "medppl":
        raise ValueError("it has another program's manifest")
    if manifest["version"] > newest:
        return manifest
    if archive.read("checksum").decode() != _checksum(archive):
        raise ValueError("its checksum does not match")
    arrays = {m.filename: _array(archive, m) for m in members if m.filename.endswith(".npy")}

    def decoded(node: dict[str, Any]) -> Any:
        if node.keys() == {"array"}:
            return arrays[node["array"]]
        if node.keys() == {"csr", "shape"}:
            matrix = sparse.csr_array(tuple(node["csr"]), tuple(node["shape"]))
            matrix.check_format()  # SciPy's compiled code trusts the indices
            return matrix
        return node

    return json.loads(text, object_hook=decoded)


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """A member's array, refused before it is allocated if it declares more than it holds."""
    with archive.open(member) as file:
        npy.read_magic(file)
        shape, _, dtype = npy.read_array_header_1_0(file)
        if file.tell() + math.prod(shape) * max(dtype.itemsize, 1) != member.file_size:
            raise ValueError(f"{member.filename} declares an array of another size than it holds")
    with archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)


def _checksum(archive: zipfile.ZipFile) -> str:
    """A digest of every member's name and CRC. Reading a member checks it against its CRC."""
    members = sorted((m.filename, m.CRC) for m in archive.infolist() if m.filename != "checksum")
    return hashlib.sha256(json.dumps(members).encode()).hexdigest()
