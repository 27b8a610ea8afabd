"""What a stream was given, as plain data and back: its settings, table, classes and rows."""

from medppl.settings.options import Options
from medppl.storage import values
from medppl.storage.values import Data
from medppl.stream.inputs import Inputs
from medppl.stream.memory import LabelledRows, Memory
from medppl.tables.schema import Column, Schema

# All but the last two are parameters of the classifiers, whose names are public.
SETTINGS = (
    *("kernel", "margin", "C", "beta", "gamma", "degree", "prior_sd", "intercept_sd"),
    *("pooled", "smooth", "interactions", "priors", "class_weight", "forgetting"),
    *("n_neighbors", "max_rank", "memory_mb", "standardize", "warmup_rows"),
    *("seed", "rescales_class_weights"),
)


def write_inputs(inputs: Inputs) -> Data:
    return {
        "settings": {name: values.write(getattr(inputs.options, name)) for name in SETTINGS},
        "table": _write_table(inputs.schema),
        "classes": {
            "labels": values.write(inputs.classes),
            "declared": inputs.declared,
            "order": values.write(inputs.class_order),
        },
        "data": _write_memory(inputs.memory),
    }


def read_inputs(model: Data) -> Inputs:
    classes = model["classes"]
    return Inputs(
        schema=_read_table(model["table"]),
        classes=values.read(classes["labels"]),
        declared=classes["declared"],
        options=Options(**{name: values.read(model["settings"][name]) for name in SETTINGS}),
        memory=_read_memory(model["data"]),
        class_order=values.read(classes["order"]),
    )


def _write_table(schema: Schema) -> Data:
    typed = [
        {
            "column": position,
            "kind": column.kind,
            "levels": values.write(column.levels),
            "declared": values.write(column.declared),
        }
        for position, column in schema.typed.items()
    ]
    return {
        "width": schema.width,
        "names": values.write(schema.names),
        "typed": typed,
        "empty": sorted(schema.empty),
    }


def _read_table(data: Data) -> Schema:
    names = values.read(data["names"])
    typed = {}
    for column in data["typed"]:
        position = column["column"]
        typed[position] = Column(
            name=position if names is None else names[position],
            kind=column["kind"],
            levels=values.read(column["levels"]),
            declared=values.read(column["declared"]),
        )
    return Schema(data["width"], names, typed, frozenset(data["empty"]))


def _write_memory(memory: Memory) -> Data:
    kept = memory.kept
    return {
        "labelled": {
            "rows": kept.rows,
            "codes": kept.codes,
            "weights": kept.weights,
            "index": values.write(kept.names),
            "batch": kept.batch,
            "clock": kept.clock,
            "tilt": kept.tilt,
            "optimism": kept.optimism,
            "stands_for": kept.stands_for,
        },
        "unlabelled": {"rows": memory.unlabelled, "keys": memory.keys},
        "totals": {
            "weights": memory.counts,
            "squared_weights": memory.squares,
            "are_counts": memory.has_counts,
            "rows": memory.n_rows,
            "labels": memory.n_labels,
            "batches": memory.n_batches,
        },
    }


def _read_memory(data: Data) -> Memory:
    labelled = data["labelled"]
    totals = data["totals"]
    kept = LabelledRows(
        rows=labelled["rows"],
        codes=labelled["codes"],
        weights=labelled["weights"],
        names=values.read(labelled["index"]),
        batch=labelled["batch"],
        clock=labelled["clock"],
        tilt=labelled["tilt"],
        optimism=labelled["optimism"],
        stands_for=labelled["stands_for"],
    )
    return Memory(
        parts=(kept,),
        unlabelled=data["unlabelled"]["rows"],
        keys=data["unlabelled"]["keys"],
        counts=totals["weights"],
        squares=totals["squared_weights"],
        has_counts=totals["are_counts"],
        n_rows=totals["rows"],
        n_labels=totals["labels"],
        n_batches=totals["batches"],
    )
