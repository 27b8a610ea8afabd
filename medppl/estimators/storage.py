"""The file format of saved models: a zip archive of JSON and .npy arrays, without pickle."""

import dataclasses
import hashlib
import io
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian
from medppl.ep.hinge import EPPosterior
from medppl.estimators.calibration import Calibration
from medppl.estimators.columns import Scaler
from medppl.estimators.reservoir import Reservoir
from medppl.estimators.state import State
from medppl.features.basis import Basis
from medppl.features.kernels import Kernel
from medppl.med.batch import Batch
from medppl.med.posterior import MEDPosterior

# The names and fields of RECORDS are the format. Changing one needs a new version and a migration.
FORMAT_VERSION = 1
RECORDS = {
    record.__name__: record
    for record in (
        *(Basis, Batch, EPPosterior, Gaussian, Kernel, MEDPosterior),
        *(Calibration, Reservoir, Scaler, State),
    )
}


def write(
    path: str | os.PathLike[str], kind: str, parameters: dict[str, Any], state: State
) -> None:
    """Write the file beside its target and then rename it, so that a failure loses nothing."""
    arrays: dict[int, tuple[str, np.ndarray]] = {}
    manifest = {
        "format": "medppl",
        "version": FORMAT_VERSION,
        "kind": kind,
        "parameters": {name: _encode(value, arrays) for name, value in parameters.items()},
        "state": _encode(state, arrays),
    }
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("manifest.json", json.dumps(manifest))
                for name, array in arrays.values():
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
                archive.writestr("checksum", _checksum(archive))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[str, dict[str, Any], State]:
    """The classifier's name, its parameters and its state."""
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] != "medppl":
                raise ValueError("another program's manifest")
            if manifest["version"] <= FORMAT_VERSION:
                if archive.read("checksum").decode() != _checksum(archive):
                    raise ValueError("its checksum does not match")
                arrays = {
                    name: np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
                    for name in archive.namelist()
                    if name.endswith(".npy")
                }
                parameters = {k: _decode(v, arrays) for k, v in manifest["parameters"].items()}
                return manifest["kind"], parameters, _decode(manifest["state"], arrays)
        except MemoryError:
            raise
        except Exception as error:  # a damaged archive can fail in a dozen ways
            raise ValueError(f"{path} is damaged, or is not a medppl model: {error}") from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, newer than the version "
        f"{FORMAT_VERSION} that this medppl reads. Upgrade medppl."
    )


def _checksum(archive: zipfile.ZipFile) -> str:
    """A digest of every member's name and CRC. Reading a member checks it against its CRC."""
    members = sorted((m.filename, m.CRC) for m in archive.infolist() if m.filename != "checksum")
    return hashlib.sha256(json.dumps(members).encode()).hexdigest()


def _encode(value: Any, arrays: dict[int, tuple[str, np.ndarray]]) -> Any:
    """JSON for a value. Arrays go to `arrays`, once each however often they are shared."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": _encode(tuple(value), arrays)}
    if isinstance(value, np.ndarray):
        return {"array": arrays.setdefault(id(value), (f"{len(arrays)}.npy", value))[0]}
    if isinstance(value, sparse.csr_array):
        parts = value.data, value.indices, value.indptr
        return {"csr": _encode(parts, arrays), "shape": _encode(value.shape, arrays)}
    if type(value) in RECORDS.values():
        fields = {
            f.name: _encode(getattr(value, f.name), arrays) for f in dataclasses.fields(value)
        }
        return {"record": type(value).__name__, "fields": fields}
    what = "a callable kernel" if callable(value) else repr(value)
    raise ValueError(f"save cannot store {what}, as the file holds only data. Use pickle instead.")


def _decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    match node:
        case list():
            return tuple(_decode(item, arrays) for item in node)
        case {"objects": items}:
            return np.array(items, dtype=object)
        case {"array": name}:
            return arrays[name]
        case {"csr": parts, "shape": shape}:
            return sparse.csr_array(_decode(parts, arrays), tuple(shape))
        case {"record": name, "fields": fields}:
            return RECORDS[name](**{key: _decode(item, arrays) for key, item in fields.items()})
    return node
