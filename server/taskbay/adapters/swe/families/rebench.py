"""SWE-rebench and SWE-rebench-V2, whose rows carry their commands and name a log parser."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from taskbay.adapters.swe.families.base import Lines, Listed, MaybeJsonText, Part, Text, missing_parser
from taskbay.adapters.swe.families.bench import BenchLike
from taskbay.adapters.swe.verifier.suite import Suite


class InstallConfig(Part):
    test_cmd: Lines = Field(min_length=1)
    log_parser: Text
    install: Lines | None = None


class Rebench(BenchLike):
    family = "swe_rebench"
    benchmark = "SWE-rebench"
    runs = "with the row's `test_cmd`, on the files of the test patch"
    namespace = "swerebench"

    docker_image: str | None = None
    install_config: Annotated[InstallConfig, MaybeJsonText]

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, row: dict[str, Any]) -> dict[str, Any]:
        """verl rows hold the config's fields beside the others."""
        return {"install_config": row, **row}

    def image(self) -> str:
        return self.docker_image or super().image()

    def row_obstacle(self) -> str | None:
        return super().row_obstacle() or missing_parser(self.install_config.log_parser)

    def suite(self) -> Suite:
        config = self.install_config
        return self._listed_suite(
            self._on_patched_tests(" ".join(config.test_cmd)),
            install="\n".join(config.install or ()),
            test_patch=self.test_patch,
            parser=config.log_parser,
        )


class RebenchV2(Listed):
    family = "swerebench-v2"
    benchmark = "SWE-rebench-V2"
    runs = "with each of the row's `test_cmd` in turn"

    image_name: Text
    language: str | None = None
    test_patch: Text
    install_config: Annotated[InstallConfig, MaybeJsonText]

    def workdir(self) -> str:
        return f"/{self.repo.rpartition('/')[2]}"

    def facets(self) -> dict[str, str | None]:
        return {"language": self.language}

    def row_obstacle(self) -> str | None:
        return super().row_obstacle() or missing_parser(self.install_config.log_parser)

    def suite(self) -> Suite:
        return self._listed_suite(
            "\n".join(self.install_config.test_cmd),
            test_patch=self.test_patch,
            parser=self.install_config.log_parser,
            uncolour=False,
            timed_names=True,
        )
