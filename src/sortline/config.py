"""The base class and value types for the sections of params.yaml."""

from typing import Annotated, Any, Literal, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

UnitInterval = Annotated[float, Field(ge=0, le=1)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
PositiveInt = Annotated[int, Field(ge=1)]
NameList = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class ParamsSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_values(cls, raw_values: Any) -> Any:
        """Replace an empty list or section with its default, and lowercase `Literal` choices."""
        if not isinstance(raw_values, dict):
            return {} if raw_values is None else raw_values
        normalized = {}
        for key, value in raw_values.items():
            annotation = cls.model_fields[key].annotation if key in cls.model_fields else None
            if get_origin(annotation) is Literal and isinstance(value, str):
                value = value.strip().lower()
            if value not in (None, "") or get_origin(annotation) not in (list, dict):
                normalized[key] = None if value == "" else value
        return normalized
