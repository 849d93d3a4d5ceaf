"""How any request is read: strictly, and with errors that say what to change."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WrapValidator, model_validator

from flatness.errors import FlatnessError, nearest

NEEDS = {
    **dict.fromkeys(("int_parsing", "int_from_float", "int_type"), "a whole number"),
    **dict.fromkeys(("float_parsing", "float_type", "finite_number"), "a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "true or false"),
    "greater_than": "above {gt:.10g}",
    "greater_than_equal": "{ge:.10g} or more",
    "less_than": "below {lt:.10g}",
    "less_than_equal": "{le:.10g} or less",
}


class Request(BaseModel):
    """Something that a user typed. An unknown field is refused with the nearest name."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        for name in data if isinstance(data, Mapping) else ():
            if name not in cls.model_fields:
                raise ValueError(f"Unknown field {str(name)[:100]!r}. {nearest(str(name), cls.model_fields)}")
        return data

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate `data`, and raise `invalid_request` where it is wrong."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise invalid_request(error.errors()) from None

    @classmethod
    def of(cls, request: "Request") -> Self:
        """This kind's fields of a larger request."""
        return cls.parse({name: value for name, value in request if name in cls.model_fields})

    def changed(self, **changes: object) -> Self:
        """A validated copy with some fields changed."""
        return self.parse({**dict(self), **changes})


def invalid_request(errors: Iterable[Mapping[str, Any]]) -> FlatnessError:
    """Pydantic's list of errors as one line."""
    sentences = []
    for error in list(errors)[:10]:
        place = ".".join(str(part) for part in error["loc"] if part not in ("body", "query") and "[" not in str(part))
        message = _plainly(error)
        if error["type"] == "json_invalid":
            place, message = "", f"The body is not JSON: {error['ctx']['error']}, at character {error['loc'][-1]}"
        sentences.append((f"{place}: " if place else "") + message + ("" if message.endswith((".", "?")) else "."))
    return FlatnessError("invalid_request", " ".join(sentences))


def _plainly(error: Mapping[str, Any]) -> str:
    """Pydantic's own words speak of its types, and quote regular expressions."""
    kind, typed = error["type"], _brief(error.get("input"))
    if kind in NEEDS:
        return f"{typed} is not {NEEDS[kind].format(**error.get('ctx', {}))}"
    if kind in ("too_short", "too_long"):
        return ("Give at least {min_length}" if kind == "too_short" else "Give at most {max_length}").format(
            **error["ctx"]
        )
    if kind == "string_pattern_mismatch":
        return f"{typed} is empty, too long, or has a character that is not allowed here"
    message: str = error["msg"]
    return (
        "It is required"
        if kind == "missing"
        else message.removeprefix("Value error, ").replace("Input should", "It must")
    )


def _brief(value: object) -> str:
    return repr(f"{value[:48]}…" if value[49:] else value) if isinstance(value, str) else repr(value)[:50]


def one_of(choices: Any) -> BeforeValidator:
    """Read one of the names in a `Literal` or a table, in any case and with hyphens or underscores."""
    names = get_args(choices) or tuple(choices)

    def read(value: object) -> str:
        name = str(value).strip().lower().replace("-", "_")
        if name not in names:
            raise ValueError(f"Unknown name {str(value)[:100]!r}. {nearest(name, names)}")
        return name

    return BeforeValidator(read, json_schema_input_type=Literal[names])


def explained(sentence: str) -> WrapValidator:
    """One sentence for a union's failure, in place of a complaint from each of its members."""

    def read(value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"{_brief(value)} is not {sentence}.") from None

    return WrapValidator(read)
