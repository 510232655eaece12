from nbdist.runtime.parts import Parts


def install(parts: Parts) -> None:
    pass
