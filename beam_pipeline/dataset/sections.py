"""Holds what the models of `stats.json` and `attached.json` share."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
)


def _check_inside_folder(path: str) -> str:
    segments = path.split("/")
    if "\0" in path or "://" in path or "" in segments or ".." in segments:
        raise ValueError(f"{path!r} is not a path inside the data set's folder")
    return path


# A path that cannot lead out of the data set's folder.
RelativePath = Annotated[str, AfterValidator(_check_inside_folder)]


class Section(BaseModel):
    """The base class of a JSON object in one of those files."""

    model_config = ConfigDict(defer_build=True)

    def __getitem__(self, key: str) -> Any:
        """Returns a field as plain JSON data, as in `stats["counts"]["written"]`."""
        return self.model_dump(mode="json", include={key})[key]
