"""A search for experiments, as `--where` and `--sort` are once parsed."""

from dataclasses import dataclass
from typing import Literal

from xcheck.records.experiment import SCORE_LABELS

# A value of metadata or of an option is read as whatever it is compared with.
FieldType = Literal["text", "number", "either"]
Relation = Literal["=", "!=", "<", "<=", ">", ">=", "in", "like", "is null"]
FIELD_GROUPS = ("meta", "options")
_TEXTS = "id name series tag status task created runtime runtime_version model precision cpu verdict git_commit note"
_NUMBERS = "frames score p50_ms size_bytes distance git_dirty"
FIELD_TYPES: dict[str, FieldType] = {
    **dict.fromkeys(_TEXTS.split(), "text"),
    **dict.fromkeys([*_NUMBERS.split(), *SCORE_LABELS], "number"),
}


@dataclass(frozen=True)
class QueryField:
    name: str  # one of FIELD_TYPES, or one of FIELD_GROUPS with a `key`
    key: str | None = None

    @property
    def type(self) -> FieldType:
        return FIELD_TYPES.get(self.name, "either")


@dataclass(frozen=True)
class Condition:
    field: QueryField
    relation: Relation
    values: tuple[str | float, ...] = ()


@dataclass(frozen=True)
class Negation:
    operand: "Expression"


@dataclass(frozen=True)
class Junction:
    word: Literal["and", "or"]
    operands: tuple["Expression", ...]


Expression = Condition | Negation | Junction


@dataclass(frozen=True)
class SortKey:
    field: QueryField
    is_descending: bool = False


@dataclass(frozen=True)
class Query:
    """Its conditions must all hold. What `sort` leaves equal comes oldest first."""

    conditions: tuple[Expression, ...] = ()
    sort: tuple[SortKey, ...] = ()
    limit: int | None = None
    offset: int = 0
