"""Writes down what crosses the wire, a file for each module that defines messages.

`python -m tests.protocol.recording` rewrites the files in recorded/.
"""

import importlib
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec import inspect as types

import nbdist
from nbdist.group.rules import messages as mesh
from nbdist.group.transport.mesh_delivery import MeshDelivery
from nbdist.net import pairing
from nbdist.protocol import encoding, frames

RECORDED = Path(__file__).with_name("recorded")
COMMAND = "python -m tests.protocol.recording"

_PLAIN = {
    types.AnyType: "any",
    types.NoneType: None,
    types.BoolType: True,
    types.IntType: 7,
    types.FloatType: 0.5,
    types.StrType: "é",
    types.BytesType: b"b",
    types.ByteArrayType: bytearray(b"b"),
    types.MemoryViewType: memoryview(b"b"),
}
_SEQUENCES = {types.ListType: list, types.VarTupleType: tuple, types.FrozenSetType: frozenset}


def tagged_forms():
    """Every struct with a tag, by its module's name. Only modules that mention one are loaded."""
    package, found = Path(nbdist.__file__).parent, {}
    for path in sorted(package.rglob("*.py")):
        if 'tag="' in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            forms = [
                it
                for it in vars(importlib.import_module(name)).values()
                if isinstance(it, type) and issubclass(it, Struct) and it.__module__ == name
                if it.__struct_config__.tag
            ]
            if forms:
                found[name] = sorted(forms, key=encoding.tag_of)
    return found


def sample(form):
    """A value of that type, with every field filled."""
    return _sample(types.type_info(form))


def _sample(kind):
    match kind:
        case types.StructType():
            return kind.cls(**{field.name: _sample(field.type) for field in kind.fields})
        case types.UnionType():
            return _sample(next(it for it in kind.types if not isinstance(it, types.NoneType)))
        case types.LiteralType():
            return min(kind.values)
        case types.TupleType():
            return tuple(map(_sample, kind.item_types))
        case types.DictType():
            return {_sample(kind.key_type): _sample(kind.value_type)}
        case types.CollectionType():
            return _SEQUENCES[type(kind)]([_sample(kind.item_type)])
        case types.BytesType() if kind.min_length:
            return b"b" * kind.min_length
    return _PLAIN[type(kind)]


def _shape(kind):
    """What one sample cannot show: the other choices, and the order of an array's fields."""
    match kind:
        case types.StructType():
            fields = ", ".join(
                f"{it.encode_name}{'' if it.required else '?'}: {_shape(it.type)}"
                for it in kind.fields
            )
            return f"[{fields}]" if kind.array_like else f"{{{fields}}}"
        case types.UnionType():
            return " | ".join(sorted(map(_shape, kind.types)))
        case types.LiteralType():
            return " | ".join(sorted(map(repr, kind.values)))
        case types.TupleType():
            return f"[{', '.join(map(_shape, kind.item_types))}]"
        case types.DictType():
            return f"map({_shape(kind.key_type)}, {_shape(kind.value_type)})"
        case types.CollectionType():
            return f"list({_shape(kind.item_type)})"
        case types.ByteArrayType() | types.MemoryViewType():
            return "bytes"
    return type(kind).__name__.removesuffix("Type").lower()


def on_the_wire(form):
    """A sample, as the product's own encoder sends it."""
    if issubclass(form, encoding.Message):
        return encoding.pack(sample(form), (1,), 2)
    if form.__module__ == mesh.__name__:
        return MeshDelivery().numbered(sample(form))
    if form.__module__ == frames.__name__:
        return frames.encode(3, sample(form))[1]
    return msgspec.msgpack.encode(sample(form))  # A part of a message, or one between ranks.


def _entry(title, form, sent):
    return f"{title} {_shape(types.type_info(form))}\n    {sent.hex()}\n"


def _entries(form):
    tag = encoding.tag_of(form)
    yield _entry(tag, form, on_the_wire(form))
    if issubclass(form, encoding.Request):
        reply = encoding.reply_type(form)
        if issubclass(form, encoding.Job):
            yield _entry(f"{tag} returns", reply, msgspec.msgpack.encode(sample(reply)))
        else:
            sent = encoding.pack_as(encoding.REPLY, sample(reply), (1,), 2)
            yield _entry(f"{tag} is answered with", reply, sent)


def recordings():
    """The text of each file, by its name."""
    texts = {
        module: "".join(entry for form in forms for entry in _entries(form))
        for module, forms in tagged_forms().items()
    }
    introduction = pairing._Introduction
    texts[pairing.__name__] = _entry(
        "introduction", introduction, msgspec.msgpack.encode(sample(introduction))
    )
    texts[encoding.__name__] = _entry(
        encoding.FAILURE, str, encoding.pack_as(encoding.FAILURE, sample(str), (1,), 2)
    )
    texts[frames.__name__] = f"PROTOCOL {frames.PROTOCOL.decode()}\n{texts[frames.__name__]}"
    texts[mesh.__name__] = f"MESH_PROTOCOL {mesh.MESH_PROTOCOL}\n{texts[mesh.__name__]}"
    return {f"{module.removeprefix('nbdist.')}.txt": text for module, text in texts.items()}


if __name__ == "__main__":
    current = recordings()
    RECORDED.mkdir(exist_ok=True)
    for old in RECORDED.glob("*.txt"):
        old.unlink()
    for name, text in current.items():
        (RECORDED / name).write_text(text, encoding="utf-8", newline="\n")
