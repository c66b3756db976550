"""The exceptions that a check raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradparity._report.report import Report


class ParityError(AssertionError):
    """The distributed set-up does not train like the plain model. `report` has the findings."""

    __module__ = "gradparity"

    def __init__(self, report: "Report") -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[type["ParityError"], tuple["Report"]]:
        return type(self), (self.report,)


class ParityWarning(UserWarning):
    """A pass that must not be taken at face value. `Options(waive=[name])` silences it."""

    __module__ = "gradparity"

    def __init__(self, name: str, text: str, can_be_waived: bool = True) -> None:
        super().__init__(name, text, can_be_waived)
        self.name = name
        self.text = text
        self._can_be_waived = can_be_waived

    def __str__(self) -> str:
        if not self._can_be_waived:
            return f"{self.name}: {self.text}"
        return f"{self.name}: {self.text} If that is meant, pass Options(waive=[{self.name!r}])."


class WorkerError(RuntimeError):
    """A rank raised, died or hung. The message has that rank's traceback, signal or stack."""

    __module__ = "gradparity"


class HealthCheckError(ValueError):
    """The check would prove nothing. `name` is what `Options(waive=...)` takes to run it anyway."""

    __module__ = "gradparity"

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return self.describe(waiver=f"options=Options(waive=[{self.name!r}])")

    def describe(self, waiver: str) -> str:
        return f"This check would prove nothing: {self.reason} To run it anyway, pass {waiver}."


class CannotCheck(HealthCheckError):
    """Unlike other refusals, it cannot be waived: there is no check that could go on."""

    def __init__(self, reason: str, name: str = "nothing_compared") -> None:
        super().__init__(name, reason)

    def __reduce__(self) -> tuple[type["CannotCheck"], tuple[str, str]]:
        return type(self), (self.reason, self.name)

    def describe(self, waiver: str) -> str:
        return f"This cannot be checked: {self.reason}"
