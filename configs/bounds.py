"""The range checks that the sections share. A message starts with its key, and the loader adds the section."""


def require_positive(section: object, *names: str) -> None:
    for name in names:
        if (value := getattr(section, name)) is not None and not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")


def require_not_negative(section: object, *names: str) -> None:
    for name in names:
        if (value := getattr(section, name)) is not None and not value >= 0:
            raise ValueError(f"{name} must not be negative, not {value}")
