"""The encoder, and the one place where text is made fit to travel."""

import msgspec


def escaped(text: str) -> str:
    """Lone surrogates, which UTF-8 cannot carry, become their escapes."""
    return text.encode(errors="backslashreplace").decode()


def encode_escaping(value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(value, builtin_types=(bytes, bytearray, memoryview))
        return msgspec.msgpack.encode(_all_escaped(plain))


def _all_escaped(value: object) -> object:
    match value:
        case str():
            return escaped(value)
        case list() | tuple():
            return list(map(_all_escaped, value))
        case dict():
            return {_all_escaped(key): _all_escaped(item) for key, item in value.items()}
    return value
